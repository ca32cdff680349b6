"""Keeps a dry run from changing the user's files, and from sending made-up values over the network.

`guard` installs the rest. Where Linux allows `namespaces`, `mounts` has the kernel divert changes to files.
Elsewhere `redirection`, `libraries` and `shared_memory` patch Python and some libraries to write into an
`overlay` of our own, and any change that gets past them is refused. `network` refuses connections that would
leave the run, and `trackers` keeps the usual clients from trying. `refusals` has the errors and their events.
"""

from jaxplace._dry_run.guards.refusals import RefusedConnection, RefusedError, RefusedWrite, refusal_behind

__all__ = ["RefusedConnection", "RefusedError", "RefusedWrite", "refusal_behind"]
