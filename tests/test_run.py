"""`jaxplace run` against plain `python`."""

import os
import re
import signal
import sys
import time

import pytest

from jaxplace._trace import folder
from jaxplace._trace.totals import totals

from support import command, python, run_and_report, start_python

STALLS = """
import jax, jax.numpy as jnp
step, x = jax.jit(lambda x: x + 1), jnp.zeros(())
for _ in range(20):
    x = step(x)
    assert x > 0
"""
INTROSPECT = """
import os, sys
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sys.stdin.read())
print(sorted(name for name in os.environ if name.startswith(("JAX", "PYTHON"))), "jax" in sys.modules)
"""


@pytest.mark.parametrize(
    ("ending", "how"),
    [
        ("", ["pkg/tool.py", "--simulate", "-m", "--", "a b"]),
        ("sys.exit(7)", ["-m", "pkg.tool", "--output", "-h"]),
        ("sys.exit('a message')", ["pkg/tool.py"]),
        ("def fail(): raise KeyError(1)\nfail()", ["pkg/tool.py"]),
        ("1 +", ["pkg/tool.py"]),
        ("os._exit(3)", ["pkg/tool.py"]),
        ("raise KeyboardInterrupt", ["pkg/tool.py"]),
    ],
)
def test_it_behaves_like_python(script, tmp_path, ending, how):
    script(INTROSPECT + ending, "pkg/tool.py")
    plain = python(*how, cwd=tmp_path, stdin="input", check=False)
    ours = command("run", *how, cwd=tmp_path, stdin="input", check=False)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr.startswith(plain.stderr + "\njaxplace: ")


def test_jax_reads_the_variables_that_the_program_sets_and_its_tracebacks_are_unchanged(script):
    program = script("""
        import os
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax
        print(jax.numpy.ones(1).dtype)
        jax.jit(lambda x: x @ x)(jax.numpy.ones((2, 3)))
    """)
    plain, (ours, _) = python(program, check=False), run_and_report(program, "--simulate", check=False)
    assert ours.stdout == "float64\n"
    assert ours.stderr.startswith(plain.stderr + "\njaxplace: ")


def test_the_report_and_strict(script, tmp_path):
    program = script(STALLS)
    result = command("run", "--simulate", "--strict", program, cwd=tmp_path, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    order = r"1 finding on a simulated gpu.*program.py:5  sync-in-loop\s+assert x > 0.*20 steps.*Fix:.*Totals"
    assert re.search(order, result.stderr, re.DOTALL)
    assert command("report", "jaxplace-trace", cwd=tmp_path).stdout == result.stderr.lstrip()


def test_with_no_accelerator_it_names_the_flag_and_strict_does_not_pass(script):
    result, _ = run_and_report(script(STALLS), "--strict", env={"JAX_PLATFORMS": "cpu"}, check=False)
    assert re.search("nothing to see.*--simulate", result.stderr)
    assert "no findings" not in result.stderr
    assert result.returncode == 2


@pytest.mark.parametrize(
    ("start", "says", "status"),
    [
        ("jax.numpy.ones(1); {}[1]", "The program raised KeyError at program.py:2", 1),
        ("jax.numpy.ones(1); raise SystemExit(3)", "The program exited with status 3", 3),
        ("jax.config.update('jax_platform_name', 'cpu')", "Nothing was checked", 2),
        ("jax.config.update('jax_platforms', 'cpu')", "Nothing was checked", 2),
        ("x = jax.device_put(jax.numpy.ones(()), jax.devices(jax.default_backend())[0])", "Little was", 2),
    ],
)
def test_a_run_that_was_not_checked_leads_with_that_and_is_not_strictly_clean(script, start, says, status):
    program = script(f"import jax; x = 0.0\n{start}\nstep = jax.jit(lambda x: x + 1)\nstep(step(x))")
    result, report = run_and_report(program, "--simulate", "--strict", check=False)
    assert re.search("^jaxplace: .*", result.stderr, re.MULTILINE)[0].startswith(f"jaxplace: {says}")
    assert (result.returncode, report["findings"], len(report["doubts"])) == (status, [], 1)


@pytest.mark.parametrize(("upload", "steps"), [("jax.device_put(np.ones(3))", 20), ("", 1)])
def test_strict_does_not_pass_work_that_a_scope_kept_off_the_accelerator(script, upload, steps):
    program = script(f"""
        import jax, numpy as np
        {upload}
        with jax.default_device(jax.devices(jax.default_backend())[0]):
            for index in range({steps}):
                print(float(jax.numpy.ones(4).sum()))
    """)
    result, _ = run_and_report(program, "--simulate", "--strict", check=False)
    assert (result.returncode, "Nothing was checked" in result.stderr) == (2, True)


def start_waiting(script, tmp_path, ending="time.sleep(200)"):
    program = script(f"{STALLS}import os, signal, time\nprint(os.getpid(), flush=True)\n{ending}")
    process = start_python(
        "-m", "jaxplace", "run", "--simulate", program, cwd=tmp_path, start_new_session=True
    )
    return process, int(process.stdout.readline())


@pytest.fixture
def interruptible():
    """A shell starts a background job with SIGINT ignored, which our programs would inherit."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["Ctrl-C", "to the command alone"])
def test_an_interrupt_arrives_once_and_the_report_follows(script, tmp_path, send):
    ending = "try: time.sleep(200)\nfinally: time.sleep(0.5); print('cleaned up')"
    process, _ = start_waiting(script, tmp_path, ending)
    time.sleep(0.2)
    send(process.pid, signal.SIGINT)
    stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (-signal.SIGINT, "cleaned up\n")
    assert re.search(r"KeyboardInterrupt.*sync-in-loop", stderr, re.DOTALL)
    assert "incomplete" not in stderr


@pytest.mark.usefixtures("interruptible")
def test_on_a_terminal_the_program_reads_it_and_ctrl_c_arrives_once(script, tmp_path):
    program = script("""
        import time
        try: print(input().upper(), flush=True); time.sleep(200)
        finally: time.sleep(0.5); print("cleaned up")
    """)
    ours, theirs = os.openpty()
    on_terminal = "import os, sys; os.login_tty(int(sys.argv[1])); os.execv(sys.executable, sys.argv[2:])"
    arguments = [theirs, sys.executable, "-m", "jaxplace", "run", program]
    with start_python("-c", on_terminal, *arguments, pass_fds=[theirs], cwd=tmp_path) as process:
        shown = b""
        for typed, awaited in [(b"hello\n", b"HELLO"), (b"\x03", b"jaxplace: ")]:
            os.write(ours, typed)
            while awaited not in shown:
                shown += os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert (process.returncode, b"cleaned up" in shown) == (-signal.SIGINT, True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends the program with the command")
@pytest.mark.parametrize("victim", ["program", "command"])
def test_after_sigkill_the_trace_opens_and_is_marked_incomplete(script, tmp_path, victim):
    process, pid = start_waiting(script, tmp_path)
    while totals(folder.load(tmp_path / "jaxplace-trace")).syncs < 20:
        time.sleep(0.05)
    os.kill(pid if victim == "program" else process.pid, signal.SIGKILL)
    _, stderr = process.communicate()  # Returns only once the program, which holds the pipes, has gone too.
    shown = stderr if victim == "program" else command("report", tmp_path / "jaxplace-trace").stdout
    assert re.search(r"incomplete.*sync-in-loop", shown, re.DOTALL)


def test_a_full_disk_does_not_break_the_program(script, monkeypatch):
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # Its own data would not fit either.
    limit = "import resource, signal\nsignal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
    limit += "resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))\n"
    result, report = run_and_report(script(f"{limit}{STALLS}print(x)"), "--simulate")
    assert (result.stdout, report["complete"]) == ("20.0\n", False)
    assert "Traceback" not in result.stderr
    assert result.stderr.startswith("\njaxplace: The trace is incomplete")


def test_a_forked_worker_has_its_own_record(script):
    program = script("""
        import multiprocessing, jax
        child = multiprocessing.get_context("fork").Process(target=lambda: float(jax.numpy.ones(())))
        child.start(), child.join()
    """)
    _, report = run_and_report(program, "--simulate")
    assert [finding["rule"] for finding in report["findings"]] == ["worker-opened-accelerator"]
    assert (report["totals"]["syncs"], report["complete"]) == (1, True)


def test_bad_input_gets_a_message_and_no_traceback(tmp_path):
    """test_bad_input.py has the other mistakes, in process."""
    result = command("run", cwd=tmp_path, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("jaxplace: error: Nothing to run")


@pytest.mark.integration
def test_explain_and_doctor():
    assert "Use the `jax.numpy` function" in command("explain", "Round_Trip").stdout
    doctor = command("doctor", env={"XLA_FLAGS": ""}).stdout
    assert re.search(r"jax \d.*XLA_FLAGS=.*cpu:0.*ok +warm calls.*ok +checks", doctor, re.DOTALL)


def test_doctor_names_a_hook_that_is_broken():
    program = """
from jaxplace._jax.hooks import calls
calls._our_hook = type("Ignored", (type(calls._our_hook),), {"set_global": lambda *_: None})("ignored", None)
from jaxplace._cli import trials
trials._in_process = lambda: ["cpu"]
lines, passed = trials.run(simulated=True)
print(*lines, sep="\\n")
raise SystemExit(not passed)
"""
    result = python("-c", program, check=False)
    assert result.returncode == 1
    assert "FAILED  warm calls: expected 4096, got 0" in result.stdout
