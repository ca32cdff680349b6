"""Adds jaxplace to pytest. It imports no JAX and changes nothing unless a run or a test asks for it."""

import argparse
import contextlib
import os
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

import jaxplace

if TYPE_CHECKING:
    from jaxplace import Trace

_OPTIONS_WITH_VALUES = {
    "as": "make the stand-in pass for this hardware, as h100x8; implies --jaxplace-simulate",
    "devices": "how many stand-in accelerators there are; implies --jaxplace-simulate",
    "memory": "each stand-in's memory, as 16GiB; implies --jaxplace-simulate",
}
_SIMULATED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("jaxplace")
    summary = "give JAX a stand-in accelerator on the CPU"
    group.addoption("--jaxplace-simulate", action="store_true", help=summary)
    parser.addini("jaxplace_simulate", summary, type="bool", default=False)
    for name, summary in _OPTIONS_WITH_VALUES.items():
        group.addoption(f"--jaxplace-{name}", help=summary)
        parser.addini(f"jaxplace_{name}", summary)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Set up the stand-in before any conftest.py, which may make arrays as it is imported."""
    _simulate_if_asked(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "jaxplace_budget(syncs=, compiles=, to_host=, to_device=, between_devices=, memory=, ignore_below=): "
        "fail the test at the line that goes over; see jaxplace.budget",
    )
    if _SIMULATED not in config.stash:  # When a conftest.py loads the plugin, the earlier hook has passed.
        _simulate_if_asked(config, config.option)


def _simulate_if_asked(config: pytest.Config, options: argparse.Namespace) -> None:
    """Set up the stand-in, for this process and its children, if a flag or a setting asks for it."""
    hardware = options.jaxplace_as or config.getini("jaxplace_as")
    devices = options.jaxplace_devices or config.getini("jaxplace_devices")
    memory = options.jaxplace_memory or config.getini("jaxplace_memory")
    asked = bool(
        options.jaxplace_simulate or config.getini("jaxplace_simulate") or hardware or devices or memory
    )
    config.stash[_SIMULATED] = asked
    if not asked:
        return
    from jaxplace._simulate import simulator

    try:
        count = devices or None  # If it is no number, the simulator's error says so.
        if devices.isdecimal():
            count = int(devices)
        if "jax" in sys.modules:  # Otherwise leave a conftest.py free to set JAX's environment variables.
            simulator.simulate(count, memory or None, hardware=hardware or None)
        simulator.forget_platforms(os.environ)
        simulator.impose(simulator.describe(count, memory or None, "gpu", hardware or None))
    except ValueError as error:
        raise pytest.UsageError(f"--jaxplace-simulate: {error}") from None


def pytest_report_header(config: pytest.Config) -> list[str]:
    return ["jaxplace: the accelerator is simulated"] if config.stash.get(_SIMULATED, False) else []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Run a test under its `jaxplace_budget` marker, and fail it if one of its checks failed."""
    __tracebackhide__ = True
    marker = item.get_closest_marker("jaxplace_budget")
    budget = jaxplace.budget(*marker.args, **marker.kwargs) if marker else contextlib.nullcontext()
    with _collecting_checks(), budget:
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown() -> Generator[None, None, None]:
    """Report a check that failed in a fixture's teardown as an error of this test."""
    __tracebackhide__ = True
    with _collecting_checks():
        return (yield)


@contextlib.contextmanager
def _collecting_checks() -> Iterator[None]:
    """Fail the test that made a failed check, and not whichever test makes the next checked call."""
    __tracebackhide__ = True
    try:
        yield
    except BaseException as error:
        try:
            _flush()
        except jaxplace.CheckError as failed:
            if not isinstance(error, Exception):  # A skip must not hide it.
                raise
            error.add_note(f"A check had also failed: {failed}")
        raise
    _flush()


def _flush() -> None:
    """Raise the first failed check of any thread, if the test used checks at all."""
    __tracebackhide__ = True
    if checks := sys.modules.get("jaxplace._checks"):  # Only a test that uses checks has imported them.
        checks.flush_all_threads()


@pytest.fixture
def jaxplace_trace() -> Iterator["Trace"]:
    """Give the trace of a `jaxplace.watch()` that is open for the length of the test."""
    with jaxplace.watch() as trace:
        yield trace
