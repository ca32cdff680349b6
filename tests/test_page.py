"""The page gives the verdict of `fit`, and the same figures as the text."""

import collections
import dataclasses
import html.parser
import io
import json
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from search.models import training

from jaxplace._cli import main
from jaxplace._config import hardware
from jaxplace._model import causes, events
from jaxplace._model.causes import Cause
from jaxplace._model.findings import Finding
from jaxplace._model.fixes import Fix, Patch
from jaxplace._model.memory import Holder, Memory, Named
from jaxplace._model.programs import Argument, Collective, Program, Temporary
from jaxplace._model.recording import FileChange, Process, Recording, Tally, Trial
from jaxplace._model.sites import Site
from jaxplace._model.verdict import Remark, ShortLoop, Verdict
from jaxplace._report import html as page
from jaxplace._report import reasons, text, times, verdicts
from jaxplace._sizes import format_size, parse_size
from jaxplace._trace import answers, folder

from support import command

SIZE = r"\d+(?:\.\d)? [KMGT]?i?B"
sizes = st.integers(0, 40).flatmap(lambda bits: st.integers(1, 2**bits))
sites = st.builds(Site, st.just("train.py"), st.integers(1, 4))
paths = st.sampled_from(["params['a']['w']", "params['a']['b']", "opt.mu['a']", "batch", "cache[0]", ""])


@st.composite
def recordings(draw):
    named = draw(st.lists(st.builds(Named, paths, sites, sizes), min_size=1, max_size=8))
    named.append(Named("", draw(sites), draw(sizes), temporaries=True))
    program = Program(
        "step",
        draw(sites),
        arguments=tuple(Argument(h.name, (8,), "float32", nbytes=h.nbytes) for h in named if h.name),
        largest_temporaries=tuple(draw(st.lists(st.builds(Temporary, sites, sizes, st.just("f32[8]"))))),
        collectives=tuple(draw(st.lists(st.builds(Collective, st.just("all-gather"), sites, sizes, sizes)))),
    )
    memory = Memory(
        peak=sum(holder.nbytes for holder in named),
        holders=[Holder(*holder[1:]) for holder in named],
        named=named,
        peak_program=1,
    )
    tallies = [
        Tally(events.Call(program.site, "step", "gpu:0", True, 1), draw(st.integers(1, 50))),
        Tally(events.Read(draw(sites), "gpu:0", "host"), 3, draw(sizes), syncs=3),
    ]
    process = Process(accelerators=["gpu:0"], complete=True, programs={1: program}, memory={"gpu:0": memory})
    process.tallies = dict(enumerate(tallies))
    return Recording([process])


class Shown(html.parser.HTMLParser):
    """The page's text, with each leaf of the peak's tree under its whole path."""

    def __init__(self, content):
        super().__init__()
        self.leaves = []
        self.text = ""
        self._leaf = None
        self.feed(content)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        if dict(attributes).get("class") == "node leaf":
            self._leaf = dict(attributes).get("title")

    def handle_data(self, data):
        self.text += data
        if self._leaf is not None and re.fullmatch(SIZE, data):
            self.leaves.append(f"{data} {self._leaf}")
            self._leaf = None


@settings(max_examples=40, deadline=None)
@given(recordings())
def test_every_figure_of_the_text_is_on_the_page(recording):
    shown = Shown(page.render(recording))
    rows = text.render(recording).partition("Totals\n")[2].splitlines()
    peak = next(index for index, row in enumerate(rows) if row.startswith("  peak memory"))
    for row in rows[: peak + 1]:
        assert row[16:] in shown.text
    is_named = any(holder.name for holder in recording.processes[0].memory["gpu:0"].named)
    for row in rows[peak + 1 :] if is_named else ():
        figure, _, copies = " ".join(row.split()).removesuffix(")").partition(" (")
        assert figure in shown.leaves or figure in shown.text
        assert copies in shown.text
    assert ("between devices" in shown.text.partition("Transfers and waits")[0].lower()) == any(
        "between devices" in row for row in rows
    )


KINDS = [value for name, value in vars(causes).items() if name.isupper() and isinstance(value, str)]
shapes = st.sampled_from(["", "f32[8,2048]"])


@st.composite
def whole_verdicts(draw):
    cause = st.builds(Cause, st.sampled_from(KINDS), sites, sizes, paths, shapes, st.integers(0, 3))
    found = draw(st.lists(cause, min_size=1, max_size=12))
    peak = sum(each.nbytes for each in found) + draw(st.just(0) | sizes)
    limit = draw(sizes)
    return Verdict(hardware("h100"), "cuda", peak <= limit, "", peak, limit, causes=found)


seconds = st.none() | st.floats(1e-4, 1e6)
DIFF = "--- a/train.py\n+++ b/train.py\n@@ -1 +1 @@\n-old\n+new\n"


@st.composite
def verdicts_with_fixes(draw):
    """Draw the verdict of a plain `fit`, of `--diff` or of `--fix`."""
    verdict = draw(whole_verdicts())
    flag = draw(st.sampled_from(["", "--diff", "--fix"]))
    fixes = []
    for number in range(draw(st.integers(0, 4))):
        fix = Fix(f"kind-{number}", "train.py", number + 1, f"Do thing {number}.", safe=draw(st.booleans()))
        fix = fix._replace(diff=DIFF) if draw(st.booleans()) else fix._replace(code=f"write({number})")
        if flag and draw(st.booleans()):
            chosen = bool(fix.diff) and draw(st.booleans())
            fix = fix._replace(tried=True, peak_bytes=draw(sizes), step_seconds=draw(seconds))
            fix = fix._replace(chosen=chosen, applied=chosen and flag == "--fix")
        fixes.append(fix)
    peak = draw(sizes)
    patch = Patch(
        diff=DIFF if any(fix.chosen for fix in fixes) else "",
        fits=peak <= verdict.limit_bytes,
        peak_bytes=peak,
        step_seconds=draw(seconds),
        run_seconds=draw(seconds),
        run_cost=draw(seconds),
        trials=draw(st.integers(0, 10)),
        near=draw(st.booleans()),
        original_peak_bytes=draw(sizes),
        original_step_seconds=draw(seconds),
        cheapest=draw(st.sampled_from(["", "b200x2"])),
    )
    return dataclasses.replace(verdict, fixes=fixes, patch=patch if flag else None, advice=["Rent more."])


def printed(verdict):
    output = io.StringIO()
    text.print_blocks(verdicts.blocks([verdict]), output)
    return output.getvalue()


def stored(verdict):
    with tempfile.TemporaryDirectory() as name:
        answers.save(Path(name), verdicts.as_json([verdict]), [Path(name)])
        return answers.load(Path(name))


def table_of_causes(report):
    return report.partition("At the peak\n")[2].partition("\n\n")[0].splitlines()


@settings(max_examples=40)
@given(whole_verdicts(), recordings())
def test_the_page_and_both_texts_of_a_fit_agree_on_its_verdict_and_causes(verdict, recording):
    report, results = printed(verdict), stored(verdict)
    shown = Shown(page.render(recording, results)).text
    again = text.render(recording, results[0])
    headline = report.splitlines()[0]
    assert again.startswith(headline)
    assert all(part in shown for part in headline.rpartition(": ")[2].split(" a device, "))
    rest_of_page = shown.partition("Why it needs")[2]
    for row in table_of_causes(report):
        assert row.strip() in again
        size, *cells = row.strip().split("  ")
        parts = [f"{size} {cells[0]}", " ".join(cells[1:])]
        for part in parts:  # In the same order, too.
            assert part in rest_of_page
            rest_of_page = rest_of_page[rest_of_page.index(part) + len(part) :]


FIGURE = re.compile(
    rf"{SIZE}|[\d.,]+ (?:days|h|min|s|ms|us)\b|\$[\d,]+(?:\.\d+)?|\d+ more dry run"
    r"|(?:probably )?(?:fits|does not fit)|kind-\d|train.py:\d|Do thing \d|write\(\d\)|b200x2|Rent more"
)


@settings(max_examples=60)
@given(verdicts_with_fixes())
def test_the_page_and_the_text_of_a_fit_agree_on_its_fixes(verdict):
    def figures(content):
        return collections.Counter(FIGURE.findall(" ".join(content.split())))

    report = printed(verdict).partition("At the peak\n")[2].partition("\n\n")[2].partition("Assumptions")[0]
    shown = Shown(page.render(Recording([]), stored(verdict))).text
    assert figures(report).keys() <= figures(shown).keys()
    shown = shown.partition("on that hardware.")[2].partition("Why it needs")[0]
    shown = re.sub(r"Tried after .*?:", "Tried:", shown)
    assert re.findall(r"kind-\d", report) == re.findall(r"kind-\d", shown)
    for fix, section in zip(re.findall(r"kind-(\d)", shown), re.split(r"kind-\d", shown)[1:], strict=True):
        fix = verdict.fixes[int(fix)]
        assert ("Not tried." in section) != fix.tried
        assert not fix.tried or f"the peak is {format_size(fix.peak_bytes)}" in section


@settings(max_examples=40)
@given(whole_verdicts())
def test_the_table_of_causes_adds_up_to_the_peak(verdict):
    totals = [parse_size(row[:12]) for row in table_of_causes(printed(verdict)) if row[:12].strip()]
    assert sum(totals) == pytest.approx(verdict.peak_bytes, rel=0.05)  # "1.0 GiB" is within 5%.
    (result,) = json.loads(verdicts.as_json([verdict]))["results"]
    assert [(each["cause"], each["file"], each["line"], each["bytes"]) for each in result["causes"]] == [
        (each.cause, *each.site.location, each.nbytes) for each in verdict.causes
    ]


def test_the_table_of_causes_names_the_largest_lines_and_sums_the_small_ones():
    found = [
        Cause(causes.SAVED_FOR_GRADIENT, Site("model.py", 4), 6 * 2**30, "Block/mlp", "bf16[8,512]", 32),
        Cause(causes.PARAMETERS, Site("train.py", 9), 2 * 2**30, "params", "f32[512]"),
        Cause(causes.SAVED_FOR_GRADIENT, Site("model.py", 7), 2**30, shape="f32[8]"),
        Cause(causes.SAVED_FOR_GRADIENT, Site("model.py", 8), 2**27),
        Cause(causes.BATCH, Site("train.py", 12), 2**20),
    ]
    peak = sum(each.nbytes for each in found) + 2**20
    assert table_of_causes(printed(Verdict(hardware("l4"), "cuda", True, "", peak, peak, causes=found))) == [
        "     7.1 GiB  saved for the gradient",
        "                 6.0 GiB  model.py:4  Block/mlp, 32 arrays up to bf16[8,512]",
        "                 1.0 GiB  model.py:7  f32[8]",
        "     2.0 GiB  parameters  train.py:9  params, f32[512]",
        "     2.0 MiB  the rest",
    ]


def test_the_text_tells_a_cut_loop_once_and_each_assumption_once():
    remarks = [Remark("train.py", line, "Made up.") for line in (3, 4)]
    loop = ShortLoop("train.py", 2, 1000, 10, 0)
    verdict = Verdict(
        hardware("l4"), "cuda", True, "", 1, 2, condition="if so", loops=[loop], assumptions=remarks
    )
    assert printed(verdict).partition("compiler)\n")[2] == "  train.py:3, train.py:4  Made up.\n"
    growing = dataclasses.replace(verdict, loops=[loop._replace(growth_bytes=2**30)])
    assert "They would keep 1.0 GiB" in " ".join(printed(growing).split())


def test_what_was_not_sized_does_not_repeat_the_reason():
    unsized = [Remark("train.py", 3, "A thread died."), Remark("train.py", 4, "Never called.")]
    verdict = Verdict(hardware("l4"), "cuda", None, "A thread died. No such file.", 1, 2, unsized=unsized)
    assert [printed(verdict).count(remark.message) for remark in unsized] == [1, 1]


def test_a_dry_run_has_no_times_of_its_own_and_no_notices_about_caches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [f"{tmp_path}/cache/a.npy", "/out/b.npy", "/home/me/.keras/keras.json", "/var/cache/fonts"]
    trial = Trial(Recording([training(1)]), [FileChange("write", path, "", 0) for path in paths])
    verdict = reasons.explained(Verdict(hardware("l4"), "cuda", True, "", 1, 2), trial)
    stall = Finding("sync-in-loop", "train.py", 3, "It waits.", "", "Do not.", seconds=0.25)
    verdict = dataclasses.replace(verdict, findings=[stall])
    assert re.findall(r"(\S+) was not written", printed(verdict)) == ["cache/a.npy", "/out/b.npy"]
    for report in (printed(verdict), text.render(trial.recording, stored(verdict)[0])):
        assert "It waits." in report
        assert not re.search(r"stand-in|\d ms", report)


@pytest.mark.parametrize("was_given", [False, True])
def test_the_text_advises_only_flags_that_were_not_given(was_given):
    fix = Fix("chunk", "train.py", 1, "Do it.", DIFF)
    patch = Patch("", False, 9, None, None, None, 1, False, 9, None, unsafe_allowed=was_given)
    verdict = Verdict(hardware("l4"), "cuda", False, "", 9, 2, fixes=[fix], patch=patch)
    output = io.StringIO()
    text.print_blocks(verdicts.blocks([verdict], is_choice=was_given), output)
    advised = set(re.findall(r"--[\w-]+", output.getvalue()))
    assert advised == (set() if was_given else {"--cheapest", "--unsafe-fixes"})


def result(name, fits, peak):
    return {"hardware": name, "compiler": "cuda", "fits": fits, "peak_bytes": peak, "limit_bytes": 2**30}


def test_a_verdict_lasts_only_as_long_as_its_trace_and_a_damaged_one_is_named(tmp_path, capsys):
    import jaxplace

    with jaxplace.watch(output=tmp_path):
        pass
    answers.save(tmp_path, json.dumps({"results": [result("l4x1", True, 5)]}), [tmp_path])
    assert [found.hardware for found in answers.load(tmp_path)] == ["l4x1"]
    saved = (tmp_path / answers.NAME).read_text()
    for damaged in ("", saved.replace("true", '"yes"'), saved.replace('"."', '"../other"')):
        (tmp_path / answers.NAME).write_text(damaged)
        assert main(["report", str(tmp_path)]) == 2
        assert "Run `jaxplace fit` again" in capsys.readouterr().err
    folder.prepare(tmp_path)
    assert answers.load(tmp_path) == []


@pytest.mark.integration
def test_the_page_of_a_fit_has_the_figures_that_the_command_printed(script, tmp_path):
    program = script("""
        import sys, jax, jax.numpy as jnp
        step = jax.jit(lambda x, w: jnp.tanh(x @ w))
        x, w = jnp.ones((int(sys.argv[1]) * 2**18, 4096), "bfloat16"), jnp.ones((4096, 4096), "bfloat16")
        for _ in range(1000):
            x = step(x, w)
    """)
    flags = ["--as", "h100,l4", "--output", "answer"]
    report = command("fit", *flags, program, 6, cwd=tmp_path, check=False).stdout
    shown = Shown(command("report", "answer", "--format", "html", cwd=tmp_path).stdout).text
    assert re.search(f"l4x1: ({SIZE}) of", report)[1] in shown
    assert "fits 1 H100 GPU" in shown
    fitting = answers.load(tmp_path / "answer")[0]
    assert f"Predicted time {times.duration(fitting.run_seconds)}" in shown
    assert f"Predicted cost {times.dollars(fitting.run_cost)}" in shown
    assert "This is l4x1" in command("report", "answer", cwd=tmp_path).stdout
