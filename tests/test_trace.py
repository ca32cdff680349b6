"""The stored format: what must keep opening, damage, and bounds."""

import json
import re
import shutil
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxplace
from jaxplace._model import events as model
from jaxplace._model.events import Event, Read
from jaxplace._model.recording import Process, Recording
from jaxplace._model.sites import Site
from jaxplace._report import data, html, perfetto, text
from jaxplace._trace import folder, records
from jaxplace._trace.totals import totals
from jaxplace._watch.recorder import Recorder

SAMPLE = Path(__file__).parent / "traces/version-1"
MAIN = max(SAMPLE.glob("*.jsonl"), key=lambda path: path.stat().st_size, default=None)


def render_all(recording):
    return [module.render(recording) for module in (text, data, html, perfetto)]


def test_the_sample_of_version_1_opens_whole():
    """Never change the sample or these figures: every release must open what version 1 wrote."""
    report = json.loads(render_all(folder.load(SAMPLE))[1])
    expected = json.loads((SAMPLE.parent / "version-1.json").read_text())
    assert [[f["rule"], f["file"], f["line"], f["count"]] for f in report["findings"]] == expected["findings"]
    assert expected["totals"].items() <= report["totals"].items()
    assert report["complete"]
    assert {tally.event.kind for _, tally in folder.load(SAMPLE).tallies(Event)} | {"held"} == set(
        expected["kinds"]
    )


@pytest.mark.parametrize("format", ["txt", "json"])
def test_version_1_gives_the_report_that_its_own_release_gave(format):
    released = (SAMPLE.parent / f"version-1-report.{format}").read_text()
    if format == "txt":
        assert text.render(folder.load(SAMPLE)) == released
    else:
        assert within(json.loads(released), json.loads(data.render(folder.load(SAMPLE))))


def within(old, new):
    """Whether `new` is `old` with only keys added."""
    if isinstance(old, dict):
        return all(within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


# A finding's words are not in the trace. These promised more than a run can know.
REWORDED = {
    "the old is never used again": "this run never used the old again",
    "`donate_argnums=0`.": "`donate_argnums=0`. That deletes the old arrays, so code that keeps them must "
    "keep `jax.tree.map(jnp.copy, ...)`.",
}


def test_the_sample_of_version_2_opens_whole():
    """Never change the sample or its report."""
    recording = folder.load(SAMPLE.parent / "version-2")
    released = (SAMPLE.parent / "version-2-report.json").read_text()
    for old, new in REWORDED.items():
        released = released.replace(old, new)
    assert within(json.loads(released), json.loads(data.render(recording)))
    process = recording.processes[0]
    assert [argument.path for argument in next(iter(process.programs.values())).arguments]
    assert process.steps


def test_a_zero_filled_file_blocks_neither_a_report_nor_a_run(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    lost = tmp_path / MAIN.name
    lost.write_bytes(bytes(lost.stat().st_size))
    report = text.render(folder.load(tmp_path))
    assert report.startswith("jaxplace: The trace is incomplete")
    assert "sync-in-loop" in report
    with jaxplace.watch(output=tmp_path):
        jnp.ones(1)
    assert folder.load(tmp_path).complete


def test_unrelated_runs_that_overlap_in_a_folder_are_not_one_run(tmp_path):
    with jaxplace.watch(output=tmp_path):
        float(jnp.ones(()))
        with jaxplace.watch(output=tmp_path):
            float(jnp.ones(()))
    recording = folder.load(tmp_path)
    assert (len(recording.processes), totals(recording).syncs) == (1, 1)
    (earlier,) = re.findall(r"unrelated run.*`jaxplace report (.*)`", text.render(recording))
    assert totals(folder.load(earlier)).syncs == 2


def test_a_file_that_is_cut_anywhere_opens_as_incomplete(tmp_path):
    content = MAIN.read_bytes()
    ends = [index + 1 for index, byte in enumerate(content[:-1]) if byte == ord("\n")]
    for length in [0, 10, *ends[:3], *ends[-3:], *range(60, len(content) - 1, len(content) // 12)]:
        (tmp_path / MAIN.name).write_bytes(content[:length])
        assert "incomplete" in render_all(folder.load(tmp_path))[0]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=6),
    max_leaves=8,
)


@settings(max_examples=100)
@given(st.data())
def test_a_damaged_record_never_crashes_a_report(draw):
    version = draw.draw(st.sampled_from([1, 2]))
    main = max((SAMPLE.parent / f"version-{version}").iterdir(), key=lambda path: path.stat().st_size)
    lines = [json.loads(line) for line in main.read_bytes().splitlines()[1:] if line]
    record = lines[draw.draw(st.integers(0, len(lines) - 1))]
    if "event" in record and draw.draw(st.booleans()):
        record = record["event"]
    record[draw.draw(st.sampled_from(sorted(record)))] = draw.draw(JSON)
    recording = Recording([records.decode(records.encode(lines).splitlines(), "file", version)])
    assert all(render_all(recording))


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b'{"format":"jaxplace-trace","version":3}\n', "version 3.*Upgrade jaxplace"),
        (b'{"traceEvents": []}', "not a jaxplace trace"),
        (b"\x80\x04cos\nsystem\n", "not a jaxplace trace"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_by_name_and_kept(tmp_path, content, says):
    path = tmp_path / f"theirs{folder.SUFFIX}"
    path.write_bytes(content)
    for action in (folder.load, folder.prepare):
        with pytest.raises(jaxplace.TraceError, match=f"theirs.*{says}"):
            action(tmp_path)
    assert path.read_bytes() == content


def test_a_new_run_replaces_the_trace_and_nothing_else_and_holds_no_values(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "report.html").write_text("mine")
    secret = jnp.full(4, 987654321)
    with jaxplace.watch(output=tmp_path) as trace:
        secret.tolist()
    (stored,) = tmp_path.glob("*.jsonl")
    assert "987654321" not in stored.read_text()
    assert totals(folder.load(tmp_path)) == trace.totals
    assert (trace.totals.syncs, (tmp_path / "report.html").read_text()) == (1, "mine")


def test_ranks_of_one_job_add_up_and_a_rerun_replaces_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    for rank in "010":
        monkeypatch.setenv("SLURM_PROCID", rank)
        with jaxplace.watch(output=tmp_path):
            pass
    assert [process.rank for process in folder.load(tmp_path).processes] == [0, 1]


def test_ten_times_the_events_take_no_more_room_and_counts_stay_exact(tmp_path):
    events = 20_000

    def record(count):
        (output := tmp_path / str(count)).mkdir()
        keys = [Read(Site("a.py", line), "gpu:0", "host") for line in range(10)]
        tracemalloc.start()
        recorder = Recorder(Process(), output)
        for index in range(count):
            recorder.add(keys[index % 10], 1e9 + index, 1, 4, 1e-6, 1)
            if index % (events // 20) == 0:
                recorder.write()
        recorder.write()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert totals(folder.load(output)).syncs == count
        return peak, sum(path.stat().st_size for path in output.iterdir())

    (few_memory, _), (many_memory, many_disk) = record(events), record(10 * events)
    # The sample of spans swings between half full and full, so the peak depends on when a rewrite falls.
    assert many_memory < 2 * few_memory < 4 * 2**20
    assert many_disk < 2**20


def test_a_recorder_with_too_many_lines_keeps_exact_totals(monkeypatch):
    monkeypatch.setattr("jaxplace._watch.recorder._MOST_TALLIES", 4)
    taking = Recorder(Process(), None)
    for site in (Site("train.py", line) for line in range(1, 11)):
        taking.add(model.Read(site, "gpu:0", "host"), 0.0, 1, 4, syncs=1)
        for event in (model.Call(site, "f", "gpu:0"), model.Compile(site, "f"), model.Visit(site)):
            taking.add(event, 0.0, 1)
    sums = totals(Recording([taking.process]))
    assert (sums.syncs, sums.accelerator_computations, sums.compiles, len(taking.process.tallies)) == (
        10,
        10,
        10,
        7,
    )
    assert "too many different lines" in taking.process.problems[0]
