"""The cache of compilers' plans, and the compiler's process."""

import os
import signal
import time
from pathlib import Path

import jax
import pytest

from jaxplace._compile import cache, compilers, hlo, sizing
from jaxplace._compile.calls import Plan, Target
from jaxplace._hardware.chips import parse
from jaxplace._jax.lowering import LoweredProgram

from support import fit, start_python

PLAN = Plan("cuda", {"temp_size_in_bytes": 7}, "HloModule step", {"output_shardings": None})
NAME = cache.key([b"module"])
TARGET = Target(parse("h100"), 2**36)


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    """Uses the cache as a dry run does, and returns that run's scratch folder."""
    monkeypatch.setenv("JAXPLACE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_folders", [])
    cache.inherit(cache.part(tmp_path).value)
    return tmp_path


def call_of(function, options=None):
    computation = LoweredProgram.of_call(
        jax.jit(function), [jax.ShapeDtypeStruct((64,), "float32")], {}, "cpu"
    )
    return sizing.capture(computation, "cpu", computation.module, options)


def entry_of(plan):
    module = hlo.read(plan.text)
    return module.computations[module.entry]


def test_only_the_command_writes_to_the_users_cache(dry_run):
    cache.store(NAME, PLAN)
    (dry_run / "plans/notes.txt").write_text("left by the program")
    assert not cache.folder().exists()
    cache.collect(dry_run)
    (dry_run / "plans" / NAME).unlink()
    assert os.listdir(cache.folder()) == [NAME]
    assert cache.load(NAME) == PLAN


@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: data[:20] + b"\0" + data[21:]])
def test_a_damaged_entry_is_a_miss(dry_run, damage):
    cache.store(NAME, PLAN)
    entry = dry_run / "plans" / NAME
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load(NAME) is None


def test_the_entries_that_were_used_longest_ago_go_first(tmp_path):
    names = [cache.key([bytes(age)]) for age in range(3)]
    for age, name in enumerate([*names, "the user's"]):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (0, 1000 - age))
    cache.trim(tmp_path, 250)
    assert set(os.listdir(tmp_path)) == {*names[:2], "the user's"}


def test_a_plan_is_kept_for_its_module_and_options_and_follows_its_lines(dry_run):
    calls = [
        call_of(lambda x: x + 1),
        call_of(lambda x: x + 1),  # The same but for its line.
        *(call_of(abs, options) for options in (None, None, {"xla_cpu_enable_fast_math": True})),
    ]
    plans = [sizing.size(call, TARGET, "cpu", jax.devices("cpu")[:1]) for call in calls]
    assert len(list(dry_run.glob("plans/*.plan"))) == 3
    assert len(list(dry_run.glob("plans/*.used"))) == 2
    first, second = (max(i.site.line for i in entry_of(plan).instructions.values()) for plan in plans[:2])
    assert second == first + 1
    assert plans[2] == plans[3]
    assert calls[0].inputs[0][:2] == ((64,), "float32")


def test_a_compile_that_hangs_is_ended(monkeypatch):
    monkeypatch.setenv("JAXPLACE_COMPILE_TIMEOUT", "0.2")
    compiler = compilers.Compiler(TARGET.hardware, "cpu")
    process = compiler.start()
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(compilers.CompilerHung, match="JAXPLACE_COMPILE_TIMEOUT"):
        compiler.compile(call_of(abs), TARGET)
    assert process.returncode == -signal.SIGKILL


KILLED = """
import os, time
from jaxplace._compile import compilers
from jaxplace._hardware.chips import parse
process = compilers.of(parse("h100"), "cpu").start()
if os.fork():
    print(process.pid, flush=True)
os.read(0, 1)  # The fork keeps the compiler's pipes open.
"""


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs Linux")
def test_the_compiler_dies_with_a_parent_that_is_killed():
    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    with start_python("-c", KILLED) as parent:
        pid = int(parent.stdout.readline())
        assert is_running(pid)
        parent.kill()
        while is_running(pid):
            time.sleep(0.05)


COUNTS_COMPILES = """
import jax, jax.numpy as jnp
from jax._src.interpreters import mlir
from jaxplace._compile import compilers, sizing
seen = []
def counting(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (seen.append(name), original(*args, **kwargs))[1])
counting(sizing, "compile_here"), counting(compilers.Compiler, "compile"), counting(mlir, "LoweringResult")
step = jax.jit(lambda x: jax.lax.optimization_barrier(x @ x.T) @ x)
x = jax.device_put(jax.numpy.zeros((8192, 128)))
seen.clear()
for _ in range(3):
    step(x)
print("lowered", seen.count("LoweringResult"), "compiled", len(seen) - seen.count("LoweringResult"))
"""


@pytest.mark.integration
def test_a_second_fit_compiles_nothing_and_follows_moved_lines(tmp_path):
    env = {"JAXPLACE_CACHE_DIR": str(tmp_path / "cache")}
    for padding, compiles in (("", 1), ("", 0), ("pass\n", 0)):
        path = tmp_path / "größe.py"
        path.write_text(padding + COUNTS_COMPILES.lstrip())
        process, result = fit(path, env=env)
        assert f"lowered 1 compiled {compiles}" in process.stderr
        assert result["skipped_changes"] == []
        step = max(result["programs"], key=lambda program: program["temporary_bytes"])
        assert step["largest_temporaries"][0]["line"] == 9 + bool(padding)
