"""`diff`, baselines, windows of steps, and `report --live`."""

import dataclasses
import gc
import json
import re
import shutil
import time

import pytest
from markdown_it import MarkdownIt

import jaxplace
from jaxplace._cli import main
from jaxplace._report import changes
from jaxplace._trace import comparison, folder, summary

from support import ROOT, command, start_python

MIB = 2**20
LOOP = """
import jax, jax.numpy as jnp, numpy as np
step = jax.jit(lambda state, batch: (state + batch.sum(), batch[0]), donate_argnums=0)
state = jnp.zeros(SIZE)
for index in range(1, STEPS + 1):
    state, loss = step(state, np.full(1024, index, np.float32))
    if index % 25 == 0:
        [np.asarray(state[:2048] + offset) for offset in range(3)]
    pass
"""
STALL = "    float(loss)  # <b>@team</b> `x` | [a](b)"


@pytest.fixture
def record(tmp_path):
    def record(name, steps, size=2**20, last_line="    pass", above=""):
        source = above + LOOP.replace("    pass", last_line)
        (path := tmp_path / name / "src/train.py").parent.mkdir(parents=True)
        (tmp_path / name / "pyproject.toml").touch()
        path.write_text(source)
        gc.collect()  # The last run's arrays would count.
        with jaxplace.watch(output=tmp_path / name / "trace"):
            exec(compile(source, path, "exec"), {"STEPS": steps, "SIZE": size})
        return tmp_path / name / "trace"

    return record


@pytest.fixture
def cli(capsys):
    return lambda *arguments: (main(list(map(str, arguments))), "".join(capsys.readouterr()))


@pytest.mark.parametrize("last_line", ["    pass", STALL])
def test_runs_of_other_lengths_from_other_folders_agree(record, cli, last_line):
    runs = [record(f"n{n}", n, 2**14, last_line=last_line, above="\n" * (n % 7)) for n in (12, 60, 2500)]
    assert [cli("diff", old, new)[0] for old in runs for new in runs] == [0] * 9


def test_a_regression_names_its_lines_and_its_fix_is_none(record, cli):
    before, after = record("before", 30), record("after", 90, size=2**23, last_line=STALL)
    status, shown = cli("diff", before, after, "--format", "json")
    report = json.loads(shown)
    assert (status, report["regression"]) == (1, True)
    assert [(f["rule"], f["file"], f["line"]) for f in report["new_findings"]] == [
        ("sync-in-loop", "src/train.py", 9)
    ]
    worse = {f["name"]: f["lines"][0]["line"] for f in report["figures"] if f["verdict"] == "worse"}
    assert (worse.pop("syncs"), list(worse)) == (9, ["peak_accelerator_bytes"])
    assert re.search(r"needs (28|32).0 MiB more on each device", cli("diff", before, after)[1])
    status, shown = cli("diff", after, before)
    assert (status, "fixed  src/train.py:9  sync-in-loop" in shown) == (0, True)
    larger = record("larger", 30, size=2**23)
    assert [cli("diff", before, larger, "--tolerance", percent)[0] for percent in ("5", "900%")] == [1, 0]


@pytest.mark.parametrize(
    ("burst", "figure"),
    [
        ("index % 12 or [float(loss + n) for n in range(60)]", "syncs"),
        ("index == 20 and np.asarray(state)", "to_host_bytes"),
    ],
)
def test_a_regression_earns_no_margin_by_coming_in_bursts(record, cli, burst, figure):
    old = record("old", 30)
    for steps in (30, 45):
        new = record(f"n{steps}", steps, last_line=f"    {burst}")
        status, shown = cli("diff", old, new, "--format", "json")
        verdicts = {found["name"]: found["verdict"] for found in json.loads(shown)["figures"]}
        assert (status, verdicts[figure]) == (1, "worse")


def test_a_line_that_the_old_run_was_too_short_to_reach_is_named_and_not_judged(record, cli):
    status, shown = cli("diff", record("old", 12), record("new", 30))
    assert (status, "the old run ended before the step that runs it" in shown) == (0, True)


def test_a_known_leak_hides_no_other_rise(record, cli):
    leak = "    kept.append(state + 1)"
    old = record("old", 30, last_line=leak, above="kept = []")
    assert cli("diff", old, record("longer", 60, last_line=leak, above="kept = []"))[0] == 0
    table = "import jax.numpy as jnp\nkept, table = [], jnp.ones(2**22)"
    for steps in (20, 60):
        status, shown = cli("diff", old, record(f"n{steps}", steps, last_line=leak, above=table))
        assert (status, "1 known finding" in shown, "needs 16.0 MiB more" in shown) == (1, True, True), shown


@pytest.mark.parametrize(
    "renamed",
    [
        {"path": "pkg/fit.py"},
        {"function": "run"},
        {"path": "pkg/fit.py", "function": "run"},
        {"code": "log(float(train_step(x)))"},
    ],
)
def test_a_renamed_finding_is_the_same_one_and_a_copy_is_new(renamed):
    def run(*findings):
        figures = dict.fromkeys([summary.PEAK, *summary.RATES], 0)
        return summary.Summary("gpu", ["sync-in-loop"], 30, figures, list(findings), [])

    known = summary.Entry("train.py", "main", "log(float(step(x)))", rule="sync-in-loop")
    others = [dataclasses.replace(known, code=code) for code in ("print(step(y))", "print(train_step(y))")]
    moved = dataclasses.replace(known, **renamed)
    assert comparison.compare(run(known, others[0]), run(moved, others[1])).status == 0
    assert comparison.compare(run(known), run(known, moved)).new == [moved]


def test_markdown_keeps_a_users_text_as_text():
    text = "`` <img src=x> @team [a](b) https://example.com | **b**\n# c"
    entry = summary.Entry(text, text, text, rule=text, message=text)
    figure = comparison.Figure("syncs", 0, 1, "step", "worse", [comparison.Share(entry, 1)])
    shown = changes.as_markdown(comparison.Comparison(text, [entry], [entry], [], [figure], [text], [text]))
    tokens = [child for token in MarkdownIt("js-default").parse(shown) for child in token.children or ()]
    assert {token.type for token in tokens if "team" in token.content} == {"code_inline"}


def test_a_baseline_is_stable_and_opens_however_it_was_saved(record, cli, tmp_path):
    record("warm-up", 30)  # Only the first run in a process compiles the eager operations.
    trace, file = record("old", 30, last_line=STALL), tmp_path / "baseline.json"
    written = cli("report", trace, "--format", "baseline")[1]
    assert (
        cli("report", record("moved", 30, last_line=STALL, above="\n"), "--format", "baseline")[1] == written
    )
    assert str(tmp_path) not in written
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        file.write_bytes(written.replace("\n", "\r\n").encode(encoding))
        status, shown = cli("diff", file, trace)
        assert (status, "1 known finding" in shown) == (0, True)
    for damaged, says in [
        (written[:200], "cut short"),
        ("", "not JSON"),
        ("[]", "not a jaxplace baseline"),
        (written.replace('"version": 1', '"version": 2'), "Upgrade jaxplace"),
        (written.replace('"steps": 28', '"steps": "many"'), "damaged"),
        (written.replace('"syncs"', '"sinks"'), "lacks syncs"),
    ]:
        file.write_text(damaged)
        status, shown = cli("diff", file, trace)
        assert (status, says in shown) == (2, True), shown


def test_the_stored_baseline_of_version_1_opens(record, cli):
    _, shown = cli("diff", ROOT / "tests/traces/baseline-1.json", record("now", 30, last_line=STALL))
    assert "1 known finding" in shown
    assert "syncs a step" in shown
    assert "new finding" not in shown


def test_run_fails_only_on_what_the_baseline_lacks(record, cli, tmp_path):
    file, program = tmp_path / "baseline.json", tmp_path / "old/src/train.py"
    cli("report", record("old", 30, last_line=STALL), "--format", "baseline", "--output", file)
    source = "SIZE, STEPS = 2**20, 40" + program.read_text()
    for extra, status in (("", 0), ("    jax.block_until_ready(step(state + 1, np.ones(1024)))\n", 1)):
        program.write_text(source + extra)
        result = command("run", "--devices", 4, "--baseline", file, program, cwd=tmp_path, check=False)
        assert result.returncode == status, result.stderr


def test_a_version_1_trace_is_matched_and_a_crash_cannot_be_vouched_for(cli, tmp_path):
    old = ROOT / "tests/traces/version-1"
    report = json.loads(cli("diff", old, shutil.copytree(old, tmp_path / "copy"), "--format", "json")[1])
    assert (report["new_findings"], bool(report["known_findings"])) == ([], True)
    crashed = ROOT / "tests/traces/version-2"
    assert cli("diff", crashed, crashed)[0] == cli("report", crashed, "--format", "baseline")[0] == 2
    assert "never checked for that" in cli("diff", old, crashed)[1]
    one = summary.Entry("train.py", "main", "float( loss )", rule="sync-in-loop")
    two = summary.Entry("src/train.py", "main", "float(loss)", 1, "sync-in-loop")
    assert list(comparison._match([one], [two])) == [(one, two)]


def test_start_up_is_told_from_the_steady_state_and_a_window_is_exact(record, cli):
    trace = record("run", 20, last_line="    index > 10 and float(loss)")

    def report(*flags):
        return json.loads(cli("report", trace, "--format", "json", *flags)[1])

    whole, early, late = report(), report("--steps", "3:10"), report("--steps", "12:")
    assert (whole["start_up"]["compiles"] > 0, whole["steady_state"]["per_step"]["compiles"]) == (True, 0)
    assert whole["steady_state"]["per_step"]["to_device_bytes"] == 4096
    assert [(r["totals"]["steps"], r["totals"]["syncs"], len(r["findings"])) for r in (early, late)] == [
        (8, 0, 0),
        (9, 10, 1),
    ]
    assert 4 * MIB <= early["totals"]["peak_accelerator_bytes"] <= whole["totals"]["peak_accelerator_bytes"]
    assert "only 20 steps" in cli("report", trace, "--steps", "21:")[1]


def test_a_long_runs_window_widens_to_the_samples_and_says_so(record, cli):
    report = json.loads(
        cli("report", record("run", 3000, size=2**12), "--format", "json", "--steps", "102:199")[1]
    )
    assert report["notes"] == ["This is steps 101 to 200, the nearest that were sampled."]
    assert (report["totals"]["steps"], report["totals"]["syncs"]) == (100, 12)


def test_live_waits_past_an_old_trace_and_follows_the_next_run_to_its_end(tmp_path):
    import jax

    with jaxplace.watch(output=tmp_path / "trace"):
        jax.numpy.zeros(())
    with start_python("-m", "jaxplace", "report", "--live", tmp_path / "trace") as live:
        assert re.search("waiting for a trace.*has ended", live.stdout.readline())
        with jaxplace.watch(output=tmp_path / "trace"):
            step, x = jax.jit(lambda x: x + 1), jax.numpy.zeros(())
            for _ in range(20):
                float(x := step(x))
            assert any("sync-in-loop" in line for line in iter(live.stdout.readline, ""))
            time.sleep(0.1)
            assert live.poll() is None
            assert any(map(folder.is_running, folder.load(tmp_path / "trace").processes))
        assert "incomplete" not in live.stdout.read()
        assert live.wait(20) == 0
