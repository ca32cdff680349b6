"""`make gpu`: runs the same programs on this machine's accelerator and on the stand-in, and writes both down.

It works from a checkout, with only JAX, NumPy and pytest installed, and skips by name what needs more.
"""

import argparse
import ast
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT, PROGRAMS = HERE.parent.parent, HERE / "programs"
_paths = [ROOT / "src", *([] if importlib.util.find_spec("wrapt") else [HERE / "substitutes"])]
sys.path[:0] = [*map(str, _paths), str(HERE.parent)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, _paths), os.environ.get("PYTHONPATH")]))
# Several processes share the GPU. The autotuner's scratch memory would hide a program's own peak.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip()

from jaxplace._findings import find  # noqa: E402
from jaxplace._hardware import allocator  # noqa: E402
from jaxplace._hardware.chips import PRESETS, parse  # noqa: E402
from jaxplace._runtime import children  # noqa: E402
from jaxplace._search import judging, trial  # noqa: E402
from jaxplace._simulate import simulator  # noqa: E402
from jaxplace._trace import folder  # noqa: E402
from jaxplace._trace.totals import totals  # noqa: E402
from jaxplace._watch import session  # noqa: E402

import support  # noqa: E402

DESCRIBE = "import jax; print(jax.__version__, jax.local_device_count(), jax.devices()[0].device_kind)"
TESTS = ["arrays", "checks", "test_budget.py", "test_on.py", "test_places.py", "test_watch.py"]
AUTOTUNED = {"XLA_FLAGS": os.environ["XLA_FLAGS"].removesuffix("--xla_gpu_autotune_level=0")}
PREALLOCATED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
NEEDS = {"digits": ["flax", "grain", "optax", "sklearn"]}


class Skipped(Exception):
    pass


class Machine:
    """The accelerator if `hardware` is None, and otherwise a stand-in that passes for it."""

    def __init__(self, hardware, preset, deadline):
        self.hardware = hardware
        self.preset = preset  # The name of the hardware, real or not.
        self.deadline = deadline

    def run(self, program, *arguments, watched=True, env=None):
        """Returns the program's output and its recording."""
        with tempfile.TemporaryDirectory() as output:
            parts = [session.part(session.Order(output, "run"))] if watched else []
            if self.hardware:
                settings = simulator.describe(None, None, "gpu", self.hardware)
                parts.insert(0, simulator.part(settings, settings))
            result = subprocess.run(
                [sys.executable, program, *arguments],
                env=children.environment(os.environ | (env or {}), parts),
                capture_output=True,
                text=True,
                timeout=max(1, self.deadline - time.monotonic()),
            )
            return result, folder.load(output, "run")

    def printed(self, name, *arguments, env=None):
        result, _ = self.run(PROGRAMS / name, *arguments, watched=False, env=env)
        result.check_returncode()
        return json.loads(result.stdout.splitlines()[-1])


def require(*modules):
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise Skipped(f"needs {', '.join(missing)}")


def blamed(recording):
    return sorted(f"{f.rule} at {Path(f.file).name}:{f.line}" for f in find(recording))


def example(machine, name, *arguments):
    path = ROOT / "examples" / name
    imports = (node for node in ast.parse(path.read_text()).body if isinstance(node, ast.Import))
    require(*(need for node in imports for need in NEEDS.get(node.names[0].name, [node.names[0].name])))
    result, recording = machine.run(path, *arguments)
    result.check_returncode()
    counted = {key: value for key, value in totals(recording).items() if "seconds" not in key}
    return {"findings": blamed(recording), **counted}


def memory(machine, *arguments):
    """On the stand-in, the device's figure is what `fit` predicts."""
    require(*["optax"] * ("adam" in arguments))
    program = PROGRAMS / "offloading.py"
    if machine.hardware:
        hardware = parse(machine.hardware)
        subject = trial.Subject([sys.executable, str(program), *arguments])
        dry = trial.run(subject, hardware, trial.Options())
        verdict = judging.judge(hardware, dry, guarded=True)
        return {"ledger": verdict.peak_bytes, "device": verdict.peak_bytes, "compiler": verdict.compiler}
    result, recording = machine.run(program, *arguments)
    result.check_returncode()
    peak = json.loads(result.stdout)["peak_bytes_in_use"]
    return {"ledger": totals(recording).peak_accelerator_bytes, "device": peak, "compiler": "its own"}


def estimated(machine, name, env=None):
    if not gpu_of(machine):
        raise Skipped("needs a GPU")
    return machine.printed("estimates.py", name, env=env)


def outside_the_pool(machine):
    """On the stand-in, these are the figures by which `fit` lowers the limit."""
    if not (hardware := gpu_of(machine)):
        raise Skipped("needs a GPU")
    counts = range(hardware.devices, 1, -1)[:3]
    if not machine.hardware:
        return machine.printed("estimates.py", "outside", json.dumps(list(counts)), env=PREALLOCATED)
    return {"context": {"device": allocator.CONTEXT_BYTES}} | {
        f"NCCL with {groups}": {"device": allocator.nccl_bytes(hardware.chip, groups)}
        for groups in range(1, len(counts) + 1)
    }


def gpu_of(machine):
    hardware = parse(machine.preset)
    return hardware if hardware.chip.platform == "gpu" else None


def fill(machine, how):
    result, recording = machine.run(PROGRAMS / "fill.py", how, env={"XLA_CLIENT_MEM_FRACTION": "0.05"})
    return {"failed": result.returncode != 0, "findings": blamed(recording)}


EXPERIMENTS = {
    "catalogue": (Machine.printed, "catalogue.py"),
    **{f"out of memory by {how}": (fill, how) for how in ("output", "temporary", "upload")},
    "a worker opens the accelerator": (Machine.printed, "workers.py"),
    "time over a bare step's": (Machine.printed, "checks.py"),
    **{
        f"peak bytes, {case}": (memory, *case.split())
        for case in (
            "scanned nothing",
            "scanned activations",
            "scanned parameters",
            "adam nothing",
            "adam moments",
        )
    },
    **{
        f"estimate of the workspace of {name}": (estimated, name)
        for name in ("fft", "prime-fft", "eigh", "batched-eigh", "svd", "qr", "lu")
    },
    "estimate of autotuned plans": (estimated, "autotuned", AUTOTUNED),
    "estimate of the allocator's limit": (estimated, "limit", PREALLOCATED),
    "estimate of what is outside the pool": (outside_the_pool,),
    "train_plain.py": (example, "train_plain.py"),
    "train_placed.py": (example, "train_placed.py"),
    "decoder.py": (example, "decoder.py", "--steps", "20", "--context", "128"),
}


def outcome(experiment, machine):
    function, *arguments = experiment
    try:
        return function(machine, *arguments)
    except Skipped as reason:
        return {"skipped": str(reason)}
    except subprocess.TimeoutExpired:
        return {"skipped": "out of time"}
    except subprocess.CalledProcessError as error:
        return {"error": error.stderr[-1000:]}


def differences(real, simulated, path=""):
    """Sizes may differ by a tenth. Times and compilers are not expected to agree."""
    if isinstance(real, dict) and isinstance(simulated, dict):
        keys = dict.fromkeys([*real, *simulated])
        compared = (key for key in keys if key not in ("compiler", "check", "assert", "skipped"))
        return [
            text
            for key in compared
            for text in differences(real.get(key), simulated.get(key), f"{path}: {key}")
        ]
    is_size = path.endswith(("ledger", "device", "peak_accelerator_bytes")) and real and simulated
    if (abs(real - simulated) <= 0.1 * real if is_size else real == simulated) and not path.endswith("error"):
        return []
    return [f"{path}: {real!r} on the accelerator, {simulated!r} on the stand-in"]


def run_tests(deadline):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-rfEs",
        "--tb=line",
        "-W",
        "ignore::pytest.PytestConfigWarning",
    ]
    command += ["--skip-missing", f"--stop-after={deadline - time.monotonic()}"]
    result = subprocess.run(
        [*command, *(f"tests/{name}" for name in TESTS)], cwd=ROOT, capture_output=True, text=True
    )
    return {"passed": result.returncode == 0, "output": (result.stdout + result.stderr).splitlines()[-100:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build/hardware.json")
    parser.add_argument("--only", default="", help="the experiments whose names have this, or `tests`")
    parser.add_argument("--rehearse", action="store_true", help="have the stand-in play the accelerator too")
    options, deadline = parser.parse_args(), time.monotonic() + 540
    if options.rehearse:
        report, hardware = {"accelerator": "none: a rehearsal, with a stand-in on both sides"}, "t4"
    elif support.real_accelerator():
        version, count, kind = subprocess.check_output([sys.executable, "-c", DESCRIBE], text=True).split(
            maxsplit=2
        )
        preset = next((chip.name for chip in PRESETS.values() if chip.kind == kind.strip()), "h100")
        report, hardware = {"accelerator": f"{count} x {kind.strip()}", "jax": version}, f"{preset}x{count}"
    else:
        return (
            "JAX finds no GPU or TPU here, so nothing was run. `make gpu ARGS=--rehearse` tries the stand-in."
        )
    accelerator = Machine(None, hardware, deadline)
    stand_in = Machine(hardware, hardware, deadline)
    report |= {"stand-in": hardware, "differences": [], "experiments": {}}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name in (name for name in EXPERIMENTS if options.only in name):
        real = outcome(EXPERIMENTS[name], stand_in if options.rehearse else accelerator)
        simulated = real if options.rehearse else outcome(EXPERIMENTS[name], stand_in)
        report["experiments"][name] = {"accelerator": real, "stand-in": simulated}
        skipped = real.get("skipped") or simulated.get("skipped")
        found = [] if skipped else differences(real, simulated, name)
        report["differences"] += found
        print(*found or [f"{name}: {f'skipped, {skipped}' if skipped else 'agree'}"], sep="\n", flush=True)
        options.output.write_text(json.dumps(report, indent=2))  # So that a run that is cut short leaves it.
    if options.only in "tests":
        report["tests"] = run_tests(deadline)
        print(report["tests"]["output"][-1])
    options.output.write_text(json.dumps(report, indent=2))
    print(f"Wrote {options.output}.")
    return int(bool(report["differences"]) or not report.get("tests", {"passed": True})["passed"])


if __name__ == "__main__":
    sys.exit(main())
