"""Explains a crash from a choice of platforms that left out the CPU."""

from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule, crashes
from jaxplace._model.events import Crash
from jaxplace._model.recording import Recording


def detect(recording: Recording) -> Iterator[Evidence]:
    for crash in crashes(recording, Crash.NO_CPU):
        message = f'This needs the CPU backend, but JAX\'s platforms were set to "{crash.detail}" alone.'
        yield Evidence(crash.site, message, remedy=_remedy(crash.detail))


def _remedy(platforms: str) -> str:
    return (
        f'Add the CPU where the platform is chosen, as in `numpyro.set_platform("{platforms},cpu")` or '
        f"`JAX_PLATFORMS={platforms},cpu`. The first in the list stays the default."
    )


RULE = Rule(
    name="missing-cpu-backend",
    summary="The program died because its choice of platform left out the CPU.",
    why='`jax_platforms` lists every backend that JAX may open, and `numpyro.set_platform("cuda")` sets it. '
    'Without "cpu" in the list, callbacks, `jax.debug.print` and `jax.devices("cpu")` all fail.',
    remedy=_remedy("cuda"),
    bad='jax.config.update("jax_platforms", "cuda")\njax.debug.print("{}", jnp.ones(2))',
    good='jax.config.update("jax_platforms", "cuda,cpu")\njax.debug.print("{}", jnp.ones(2))',
    detect=detect,
    rank=1,
)
