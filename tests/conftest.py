import contextlib
import functools
import gc
import os
import shutil
import tempfile
import textwrap

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test processes share a real GPU.

import support

if not support.real_accelerator():
    from jaxplace._runtime import plugins

    plugins.hide_libtpu()
    support.compile_quickly()

import jax
import pytest

import jaxplace

pytest_plugins = ["scarce"]

with contextlib.suppress(ModuleNotFoundError):  # As on a machine for `make gpu`.
    import hypothesis

    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    hypothesis.settings.load_profile("seeded")

support.start_quickly()
jax.config.update("jax_num_cpu_devices", 4)
if not support.real_accelerator():
    jaxplace.simulate(devices=4)


def pytest_sessionstart():
    gc.set_threshold(50_000)


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Spare the garbage collector JAX's modules, and all that earlier tests have left in its caches."""
    gc.collect()
    gc.freeze()


def pytest_report_header():
    accelerator = "real" if support.real_accelerator() else "simulated (no GPU or TPU here)"
    return f"jax {jax.__version__}, accelerator: {accelerator}"


@pytest.fixture(scope="session", autouse=True)
def _cache_of_plans():
    """Keep `fit` out of the user's own cache."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXPLACE_CACHE_DIR", folder)
        yield


@pytest.fixture(scope="session")
def host():
    return jax.local_devices(backend="cpu")[0]


@pytest.fixture(scope="session")
def accelerator():
    return jax.local_devices()[0]


@pytest.fixture(scope="session")
def four_devices():
    """Four accelerators, or four of the host's devices on a machine with fewer real GPUs."""
    found = jax.local_devices()
    return found[:4] if len(found) >= 4 else jax.local_devices(backend="cpu")


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        # Chromium would load pages of its own for each window, which take as long as all of ours.
        "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,SpareRendererForSitePerProcess",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=[*quiet, "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def script(tmp_path):
    """Writes a program into the test's folder and returns its path."""

    def write(source, name="program.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        return path

    return write


@pytest.fixture(scope="session", autouse=True)
def _absl_flags():
    """Grain reads absl's flags when it starts workers."""
    with contextlib.suppress(ModuleNotFoundError):
        from absl import flags

        flags.FLAGS.mark_as_parsed()


@pytest.fixture
def transfer_guard(monkeypatch):
    """Runs jaxplace's explicit calls, but not a test's own set-up, under `jax.transfer_guard("disallow")`."""

    def guarded(function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            with jax.transfer_guard("disallow"):
                return function(*args, **kwargs)

        call.__code__ = call.__code__.replace(
            co_filename=function.__code__.co_filename
        )  # Not the user's line.
        return call

    for name in ("put", "get", "plan", "where", "assert_on", "flush"):
        monkeypatch.setattr(jaxplace, name, guarded(getattr(jaxplace, name)))
