"""What each of the program's processes does for `fit` before any of the program's code runs."""

import builtins

from jaxplace._cost.trips import GivenTrips
from jaxplace._dry_run import clock
from jaxplace._dry_run.data import absent, declared, files, functions
from jaxplace._dry_run.loops import producers
from jaxplace._dry_run.program import loading, rewriting, runtime
from jaxplace._dry_run.settings import Settings
from jaxplace._model.declarations import Declaration
from jaxplace._runtime import patches


def inherit(fields: list[object]) -> None:
    """Give the program its clock, rewrite it as it is loaded, and follow its calls once it imports JAX."""
    settings = Settings._make(fields)

    def follow(jax: object) -> None:
        from jaxplace._dry_run import monitor
        from jaxplace._watch import programs

        programs.given_trips += map(GivenTrips._make, settings.trips)
        monitor.start(settings)

    setattr(builtins, rewriting.RUNTIME, runtime)
    clock.install()
    patches.when_imported("jax", follow)
    producers.install()
    absent.install()
    if declarations := [Declaration(*each) for each in settings.data]:
        declared.announce(declarations)
        files.install(declarations)
        functions.install(declarations)
    loading.install(settings.libraries, settings.edited)
