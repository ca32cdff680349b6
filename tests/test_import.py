import pytest

import jaxplace

from support import python, run_and_report

CHANGES = """
import asyncio, concurrent.futures, multiprocessing.spawn, os, subprocess, sys, threading
def state():
    return (threading.Thread.start, concurrent.futures.ThreadPoolExecutor.submit, asyncio.Handle._run,
            subprocess.Popen.__init__, multiprocessing.spawn.get_preparation_data, list(sys.meta_path))
before = state()
{}
print("jax" in sys.modules, state() != before)
"""


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import jaxplace, jaxplace._pytest_plugin; jaxplace.PlaceError; dir(jaxplace)", "False False"),
        ("import jaxplace._report.html, jaxplace._report.text, jaxplace._cli.run", "False False"),
        ("import jaxplace\nwith jaxplace.on('cpu'): pass", "True True"),  # The test can fail.
    ],
)
def test_importing_loads_no_jax_and_patches_nothing(code, expected):
    assert python("-c", CHANGES.format(code)).stdout.strip() == expected


@pytest.mark.integration
@pytest.mark.parametrize("first", ["_place.on", "_arrays.put_get", "_watch.budget", "_pipeline", "asserts"])
def test_any_module_can_be_what_first_imports_jax(first, script):
    """As when a worker unpickles something of ours, with everything waiting for JAX to be imported."""
    program = script(f"import jaxplace.{first}, jax; print(jax.numpy.ones(1, device='cpu'))")
    result, report = run_and_report(program, "--memory", "1MiB", "--repair")
    assert (result.stdout, report["problems"]) == ("[1.]\n", [])


def test_every_export_exists_and_has_a_docstring():
    assert all(getattr(jaxplace, name).__doc__ for name in jaxplace.__all__)
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        _ = jaxplace.nothing
