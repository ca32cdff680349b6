"""Makes this process a member of the local `jax.distributed` job that `jaxplace run --processes` started."""

from typing import Any

from jaxplace._patching import when_imported


def inherit(membership: dict[str, Any]) -> None:
    def configure(_: object) -> None:
        from jaxplace._jax import backends, distributed

        backends.before_start(distributed.prepare_local_job(**membership))

    when_imported("jax", configure)
