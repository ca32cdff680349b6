"""Keeps a dry run from changing the user's files, and from sending made-up values over the network.

`guard` installs three layers of protection for files. `mounts` has the kernel divert changes, where Linux
allows it. Elsewhere `redirection` and `libraries` patch Python and some libraries to write into an `overlay`
of our own. Any change that gets past both is refused. `network` refuses new connections.
"""
