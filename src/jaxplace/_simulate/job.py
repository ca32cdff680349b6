"""Makes this process a member of the local `jax.distributed` job that `jaxplace run --processes` started."""

from jaxplace._runtime import children


def part(index: int, processes: int, coordinators: list[str]) -> children.Part:
    return children.Part(__name__, (index, processes, coordinators), needs_jax=True)


def inherit(membership: tuple[int, int, list[str]]) -> None:
    from jaxplace._jax import backends, distributed

    backends.before_start(distributed.prepare_local_job(*membership))
