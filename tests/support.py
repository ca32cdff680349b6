"""What the tests share. Placement is judged here by JAX's own word, never by jaxplace's."""

import compileall
import functools
import importlib
import importlib.metadata
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@functools.cache
def real_accelerator():
    """Whether this machine has a GPU or TPU that JAX can use, found out without opening it here."""
    # Going by the device files first: libtpu, started where there is no TPU, would look for a cloud.
    if not any(
        any(Path("/dev").glob(name)) for name in ("nvidia[0-9]*", "kfd", "accel[0-9]*", "vfio/[0-9]*")
    ):
        return False
    probe = "import jax, sys; sys.exit(jax.default_backend() == 'cpu')"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def has_cuda_compiler():
    """Whether XLA's GPU compiler is installed, among the other packages or where `make demo` puts it."""
    folders = [*sys.path, os.path.join(sys.prefix, "jaxplace-cuda")]
    return any(importlib.metadata.distributions(name="jax-cuda13-plugin", path=folders))


def compile_quickly():
    """Turn off the optimisation of machine code, here and in children. It leaves XLA's plans as they are.

    The tests compile thousands of tiny programs, and run each about once.
    """
    if any(importlib.metadata.distributions(name="libtpu")):
        return  # It has an XLA of its own, which aborts on a flag that it does not know.
    flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip()


def start_quickly():
    """Give every child interpreter jaxplace's bytecode, and have it run `startup/sitecustomize.py`."""
    # A dry run writes no bytecode, so each would compile the modules that only dry runs import.
    compileall.compile_dir(ROOT / "src", quiet=2)
    folders = [str(ROOT / "tests/startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def flax_nnx():
    """Flax's NNX uses private names of JAX's, so a JAX that is newer than it may lack one."""
    try:
        return importlib.import_module("flax.nnx")
    except ImportError as error:
        if not str(error.name).startswith("jax._src."):
            raise
        pytest.skip(f"Flax's NNX cannot be imported with this JAX: {error}")


def side(array):
    """Where all of `array` lives: on the "host" or the "accelerator", as a string."""
    import jax

    host = jax.local_devices(backend="cpu")[0].client
    (found,) = {"host" if device.client is host else "accelerator" for device in array.devices()}
    return found


class _Unpatched(subprocess.Popen):
    __init__ = inspect.unwrap(subprocess.Popen.__init__)


def start_python(*args, env=None, **options):
    """Start a fresh interpreter that inherits no simulator, scope or platform from the tests."""
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("JAXPLACE_", "JAX_PLATFORMS"))}
    clean |= {k: v for k, v in os.environ.items() if k == "JAXPLACE_CACHE_DIR"}
    clean["JAXPLACE_EFFORT"] = "0.1"  # A tenth of the usual work before a loop is cut short.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, *map(str, args)]
    return _Unpatched(command, env=clean | (env or {}), text=True, **pipes | options)


def python(*args, cwd=None, env=None, stdin=None, check=True, timeout=200):
    """Run a fresh interpreter to its end."""
    with start_python(*args, cwd=cwd, env=env) as process:
        try:
            stdout, stderr = process.communicate(stdin, timeout)
        finally:
            process.kill()
    assert not check or process.returncode == 0, f"exit {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def command(*args, **options):
    """Run the `jaxplace` command."""
    return python("-m", "jaxplace", *args, **options)


def run_and_report(program, *flags, check=True, **options):
    """Run `program` under `jaxplace run`. Returns the finished process and the JSON report."""
    from jaxplace._report import data
    from jaxplace._trace import folder

    trace = Path(program).parent / "trace"
    result = command("run", "--output", trace, *flags, program, check=check, **options)
    return result, json.loads(data.render(folder.load(trace)))


def fit(program, *arguments, flags=(), hardware="h100", **options):
    """Run `jaxplace fit` in the program's folder. Returns the finished process and the first result."""
    options = {"cwd": Path(program).parent} | options
    result = command(
        "fit", "--as", hardware, "--format", "json", *flags, program, *arguments, check=False, **options
    )
    assert result.stdout, result.stderr
    return result, json.loads(result.stdout)["results"][0]


def marked_lines(*paths):
    """The (file name, line, rule) of each `# finding: rule` comment."""
    return {
        (Path(path).name, number, rule)
        for path in paths
        for number, text in enumerate(Path(path).read_text().splitlines(), start=1)
        for rule in re.findall(r"# finding: ([\w-]+)", text)
    }


def blamed_lines(report):
    return {(Path(finding["file"]).name, finding["line"], finding["rule"]) for finding in report["findings"]}


def this_line():
    return inspect.currentframe().f_back.f_lineno


def behind_a_decorator(function):
    return lambda: function()


def as_an_object(function):
    return type("Callable", (), {"__call__": staticmethod(function)})()


DISGUISES = [behind_a_decorator, as_an_object, functools.partial]
