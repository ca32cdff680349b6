"""A mistake on the command line, in the settings or in a call gets a message with its cause."""

import jax
import numpy as np
import pytest

import jaxplace
from jaxplace._cli import main
from jaxplace._findings import RULES

from support import ROOT, python

TRACES = ROOT / "tests/traces"


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as refusal:  # argparse's.
            status = refusal.code
        return status, " ".join("".join(capfd.readouterr()).split())

    return run


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["diff", "a", "b", "--tolerance", "much"], "is not a percentage"),
        (["diff", "absent", TRACES / "version-2"], "absent does not exist"),
        (["report", TRACES / "version-2", "--steps", "9:3"], "is not a range of steps"),
        (["report", TRACES / "version-1", "--steps", "1:3"], "This trace has no steps"),
        (["report", TRACES / "version-2", "--live", "--format", "json"], "Leave out --format"),
        (["report", TRACES / "version-2", "--output", "a.jaxplace.jsonl"], "named like part of a trace"),
        (["report", "."], "is not a jaxplace trace"),
        (["report", "missing"], "does not exist"),
        (["explain", "sync-in-lop"], "Did you mean sync-in-loop"),
    ],
)
def test_a_command(arguments, says, cli):
    status, shown = cli(*arguments)
    assert (status, says in shown) == (2, True), shown


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("run", "Nothing to run"),
        ("run python program.py", "Leave out `python`"),
        ("run --memory lots program.py", "not a size"),
        ("run --devices 0 program.py", "1 or more"),
        ("run --output . program.py", "not a jaxplace trace, so it was left alone"),
        ("run --output program.py program.py", "is a file"),
        ("run --baseline absent.json program.py", "is not there, so it is no baseline"),
        ("fit --as h101 program.py", "Did you mean h100"),
        ("fit --as h100 --largest 9..1 program.py", "not a range"),
        ("fit --as h100 --timeout soon program.py", "not a number of seconds"),
        ("fit --as h100 --largest 1..9 program.py", "needs {}"),
        ("fit --as h100 --vary batch program.py {batch}", "not a name and its values"),
        ("fit --as h100 --vary batch=1,2 program.py {Batch}", "needs {batch}"),
        ("fit --as h100 --vary a=1 --vary a=2 program.py {a}", "same name twice"),
        (
            "fit --as h100 " + "".join(f"--vary {name}=1,2,3,4,5 " for name in "abcd") + "program.py",
            "625 combinations",
        ),
        ("fit program.py", "Name the hardware"),
    ],
)
def test_a_command_that_is_refused_runs_nothing(arguments, says, cli, script):
    program = script("print('the program ran')")
    status, shown = cli(*arguments.split())
    assert (status, says in shown, "the program ran" in shown) == (2, True, False), shown
    assert program.read_text() == "print('the program ran')"


def test_a_baseline_past_the_limit_is_not_read(cli, tmp_path):
    (tmp_path / "huge.json").write_bytes(b" " * (16 * 2**20 + 1))
    assert "is over 16 MiB" in cli("diff", "huge.json", TRACES / "version-2")[1]


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        ('hardware.mine = { like = "h100", memory = 94 }', "needs a unit"),
        ('hardware.mine = { like = "h100", memory = "lots" }', "'lots' is not a size"),
        ("hardware = 3", "must be a table"),
    ],
)
def test_hardware_in_the_settings(setting, says, cli, tmp_path):
    (tmp_path / "pyproject.toml").write_text(f"[tool.jaxplace]\n{setting}")
    status, shown = cli("hardware")
    assert (status, says in shown) == (2, True), shown


def test_a_command_with_nothing_to_work_on_says_what_there_is(cli):
    assert "found no Python files" in cli("lint")[1]
    status, shown = cli("explain")
    assert (status, [name for name in RULES if name not in shown]) == (0, [])


def open_axis():
    mesh = jax.sharding.Mesh(jax.local_devices()[:1], "x")
    jaxplace.put(np.ones(4), jax.NamedSharding(mesh, jax.P(jax.P.UNCONSTRAINED)))


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda: jaxplace.enable_checks("no"), TypeError, "True or False"),
        (lambda: jaxplace.simulate(dry=True), jaxplace.PlaceError, "needs hardware to compile for"),
        (lambda: jaxplace.simulate(2, hardware="h100x8"), jaxplace.PlaceError, "has 8 devices, not 2"),
        (open_axis, jaxplace.PlaceError, "leaves axis 0 open"),
    ],
)
def test_a_call(call, error, says):
    with pytest.raises(error, match=says):
        call()


def test_a_process_simulates_one_hardware_and_the_switch_for_checks_has_two_values():
    program = "import jaxplace; [jaxplace.simulate(hardware=name) for name in ('t4', 'T4', 'l4')]"
    assert "the stand-in is t4x1 already" in python("-c", program, check=False).stderr
    asks = python("-c", "import jaxplace; jaxplace.check", env={"JAXPLACE_CHECKS": "maybe"}, check=False)
    assert "Set it to 0 to turn checks off" in asks.stderr
