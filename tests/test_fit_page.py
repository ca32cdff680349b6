"""The page of `fit`, in a real browser, as whoever pays would read it. The dry runs are written by hand."""

import dataclasses
import itertools
import json
import re
import subprocess
import types

import pytest
from search.models import GIB, SITE, Machine, crash, training

from jaxplace import _fixes
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._hardware.chips import parse
from jaxplace._model import causes, events
from jaxplace._model.findings import Edit, Finding
from jaxplace._model.programs import Change as TallyChange
from jaxplace._model.programs import Step
from jaxplace._model.recording import Recording, Tally
from jaxplace._model.sites import Site
from jaxplace._report import choices, html, verdicts
from jaxplace._search import offers, question
from jaxplace._sizes import parse_size
from jaxplace._source.editor import Change
from jaxplace._source.project import Project
from jaxplace._trace import answers

LAPTOP = 1366, 650
PHONE = 375, 650
HOUR = 3.6  # Seconds a step, for 1,000 steps.


@pytest.fixture(scope="module")
def tab(browser):
    page = browser.new_page()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    return page


@pytest.fixture
def opened(tab, tmp_path, monkeypatch):
    """Stores a machine's answer as `fit --output` does, and opens its page."""
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "1")  # Then the limits are the same with any JAX.

    def open_page(machine, size=LAPTOP, **changes):
        rows = machine.rows
        found = [dataclasses.replace(row.verdict, **changes) for row in rows]
        ran = {tmp_path / str(i): row for i, row in enumerate(rows) if not row.verdict.projected_from}
        answers.save(tmp_path, verdicts.as_json(found), list(ran), machine.question.is_choice)
        stored = answers.load(tmp_path)
        recording = ran[tmp_path / answers.chosen(stored).trace].trial.recording
        (path := tmp_path / "page.html").write_bytes(html.render(recording, stored).encode())
        tab.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
        tab.goto(path.as_uri())
        assert tab.evaluate("document.documentElement.scrollWidth") <= size[0]
        return tab

    return open_page


def in_view(page):
    """Return the text that can be read without scrolling."""
    return page.evaluate("""() => {
      const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
      const range = new Range(), found = [];
      while (walker.nextNode()) {
        range.selectNode(walker.currentNode);
        const box = range.getBoundingClientRect();
        if (box.height && box.bottom <= innerHeight && box.right <= innerWidth)
          found.push(walker.currentNode.data);
      }
      return found.join(" ").replace(/\\s+/g, " ");
    }""")


def figures(page, part="#verdict"):
    cards = page.locator(f"{part} > .figures > div").all()
    return {card.locator("dt").inner_text(): card.locator("dd").all_inner_texts() for card in cards}


def table(page):
    headings = page.locator("#choices th").all_inner_texts()
    rows = page.locator("#choices tbody tr").all_inner_texts()
    return [dict(zip(headings[1:], row.replace("\n", "").split("\t")[1:], strict=True)) for row in rows]


def asked(model, hardware, *arguments, **fields):
    machine = Machine(model)
    machine.answer(hardware, "train.py", *arguments, **fields)
    return machine


def on_each(gib=50, **options):
    """Return a program that takes 100 hours on an H100, 50 on a B200 and 400 on anything else."""
    hours = {"h100": 100, "b200": 50}
    return lambda job: training(gib, HOUR * hours.get(job.candidate.hardware.chip.name, 400), **options)


@pytest.mark.parametrize("size", [LAPTOP, PHONE])
def test_the_choice_is_in_view_with_its_time_cost_steps_and_condition(opened, size):
    machine = asked(on_each(), "l4x8,b200x8,a100-80x8,h100x8")
    condition = "if the other 990 steps are like these 10"
    page = opened(machine, size, condition=condition)
    low, high = machine.rows[-1].verdict.forecast.run_spread
    assert page.inner_text("h1").lower() == "fits 8 h100 gpus"
    assert low < 1 < high
    cost_range = f"${round(3200 * low, -2):,.0f} to ${round(3200 * high, -2):,.0f}"
    seen = in_view(page)
    for words in ("the cheapest that fits", condition, "4.2 days", "$3,200", cost_range, "1,000 steps"):
        assert words in seen
    assert "These are predictions" in seen
    assert seen.index("$3,200") == seen.index("$")
    assert page.inner_text(".part") == "The rest of this page is about 8 H100 GPUs."
    assert [(row["hardware"], row["cost"]) for row in table(page)] == [
        ("8 H100 GPUs", "$3,200"),
        ("8 B200 GPUs", "$4,800"),
        ("8 A100 80 GB GPUs", "$4,800"),
        ("8 L4 GPUs", ""),
    ]
    assert "H100" in page.inner_text("#choices tr.chosen")


def plotted(page):
    """Read each point's time and height off the chart, by the places and labels of its grid lines."""

    def per_pixel(selector, axis):
        line = page.locator(selector).last
        origin = page.locator(".scatter").bounding_box()
        zero = origin["x"] if axis == "x" else origin["y"] + origin["height"]
        return zero, float(re.sub(r"[^\d.]", "", line.text_content())) / (line.bounding_box()[axis] - zero)

    (left, across), (bottom, up) = per_pixel(".scatter .time", "x"), per_pixel(".scatter .level", "y")
    boxes = {int(point.inner_text()): point.bounding_box() for point in page.locator(".scatter .point").all()}
    centres = [(b["x"] + b["width"] / 2, b["y"] + b["height"] / 2) for _, b in sorted(boxes.items())]
    return [pytest.approx(((x - left) * across, (y - bottom) * up), rel=0.06) for x, y in centres]


def test_hardware_is_drawn_as_cost_against_time_in_the_first_screen(opened):
    page = opened(asked(on_each(), "l4x8,b200x8,a100-80x8,h100x8"))
    assert plotted(page) == [(100 / 24, 3200), (50 / 24, 4800), (400 / 24, 4800)]
    assert page.inner_text(".scatter .chosen") == page.inner_text("#choices tr.chosen .point") == "1"
    box = page.locator(".scatter").bounding_box()
    assert box["y"] + box["height"] <= LAPTOP[1]


def by_batch(job):
    batch = int(job.candidate.command[2])
    return training(batch, HOUR * (16 + batch), batch=(batch, 8))


def test_variants_are_compared_for_equal_work(opened):
    page = opened(asked(by_batch, "h100", "{batch}", varied={"batch": ["16", "64", "128"]}))
    assert page.inner_text("h1").lower() == "fits 1 h100 gpu with batch=64"
    assert figures(page)["Predicted cost"][0] == "$320"
    assert "The table's work is 25% of this run's." in in_view(page)
    assert [(row["batch"], row["cost"]) for row in table(page)] == [
        ("64", "$80"),
        ("16", "$130"),
        ("128", ""),
    ]
    assert plotted(page) == [(20, 80), (32, 128)]


def test_the_page_of_largest_has_the_number_and_its_trials(opened):
    machine = asked(by_batch, "h100", "{}", numbers=range(16, 257, 16))
    page = opened(machine)
    assert page.inner_text("h1").lower() == "fits 1 h100 gpu at 64"
    assert "The largest that fits is 64." in in_view(page)
    trials = machine.rows[0].verdict.search.trials
    assert [(int(row["number"]), row["verdict"] == "fits") for row in table(page)] == [
        (number, number <= 64) for number in sorted(trials)
    ]
    assert "64" in page.inner_text("#choices tr.chosen").split()
    assert len(plotted(page)) == sum(number <= 64 for number in trials) > 1


def test_with_no_price_no_cost_is_shown_and_the_chart_has_device_hours(opened):
    page = opened(asked(on_each(), "h200x4,gh200x2"))
    assert page.inner_text("h1").lower() == "fits 2 gh200 gpus"
    assert "fewest device-hours" in in_view(page)
    assert figures(page)["Cost"] == ["not known", "This chip has no list price. Give yours with --price."]
    assert "$" not in page.inner_text("body")
    assert plotted(page) == [(400 / 24, 800), (400 / 24, 1600)]
    assert "cheapest that fits and has a price" in in_view(opened(asked(on_each(), "h200x4,h100x8")))


@pytest.mark.parametrize("size", [LAPTOP, PHONE])
def test_where_nothing_fits_the_nearest_leads_and_has_no_cost(opened, size):
    page = opened(asked(on_each(gib=100), "l4,h100,l40s"), size)
    assert page.inner_text("h1").lower() == "does not fit 1 h100 gpu"
    assert "None of the 3 choices below fits. This one comes nearest." in in_view(page)
    assert "21.4 GiB too much" in in_view(page)
    assert "$" not in page.inner_text("body")
    assert page.locator(".scatter, #verdict .good").count() == 0


def test_the_page_of_cheapest_keeps_the_chips_that_were_ruled_out(opened):
    page = opened(asked(on_each(), "l4,h100", is_cheapest=True))
    assert {row["hardware"]: row["verdict"] for row in table(page)} == {
        "1 H100 GPU": "fits",
        "1 L4 GPU": "should not fit",
    }


def test_could_not_tell_is_followed_by_its_remedy_and_by_no_account_of_a_peak(opened):
    held = [causes.Cause(causes.PARAMETERS, SITE, 2**23)]
    machine = asked(lambda job: crash(), "h100")
    changes = {"reason": "<b>No file.</b>", "declarations": ["x.npy=DTYPE[SHAPE]"]}
    page = opened(machine, peak_bytes=2**23, causes=held, **changes)
    assert page.inner_text("h1").lower() == "could not tell for 1 h100 gpu"
    assert all(
        words in in_view(page) for words in ("<b>No file.</b>", "--data 'x.npy=DTYPE[SHAPE]'", "Replace")
    )
    assert "8.0 MiB" not in page.inner_text("body")
    page = opened(machine, peak_bytes=GIB, causes=[held[0]._replace(nbytes=GIB)])
    assert "What it held, as far as it ran" in page.inner_text("body")
    assert "Why it needs" not in page.inner_text("body")


def test_a_run_of_unknown_or_doubtful_length_says_so_beside_its_cost(opened):
    machine = asked(on_each(), "h100")

    def with_forecast(fits=True, **changes):
        forecast = dataclasses.replace(machine.rows[0].verdict.forecast, **changes)
        return figures(opened(machine, fits=fits, forecast=forecast))

    endless = with_forecast(run=None, steps=None)
    assert (endless["Predicted cost of 1,000 steps"][0], endless["Length of the run"][0]) == (
        "$400",
        "not known",
    )
    assert with_forecast(None, run=None, so_far=7200.0)["Predicted cost of the part that ran"][0] == "$8.00"
    assert with_forecast(is_floor=True)["Predicted cost"][0] == "over $400"
    assert "follows the size of the data" in with_forecast(data_loop=SITE)["Length of the run"][1]


def test_idle_devices_are_in_view_with_the_cost(opened):
    idle = Finding("idle-devices", "train.py", 5, "It uses 1 of 8.", "", "Shard it.")
    assert "It uses 1 of 8." in in_view(opened(asked(on_each(), "h100x8"), findings=[idle]))


def test_lines_inside_a_jitted_function_are_blamed_for_what_they_hold(opened):
    held = [causes.Cause(causes.LOGITS, Site("model.py", 9), 40 * GIB), causes.Cause(causes.BATCH, SITE, GIB)]
    page = opened(asked(on_each(), "h100"), causes=held)
    page.click("#lines th >> text=Calls")
    assert "train.py:5" in page.inner_text("#lines tbody tr")
    page.click("#lines th >> text=At peak")
    assert re.match(r"model\.py:9\s.*\s40\.0 GiB", page.inner_text("#lines tbody tr"), re.DOTALL)
    assert not {"Waited", "Compiling"} & set(page.locator("th").all_inner_texts())


def test_the_memory_chart_has_a_scale_and_no_dips_between_steps(opened):
    def model(job):
        process = training(40)
        process.steps = [
            Step(0, number, float(number), 0, (TallyChange(0, 1, 0, 0, 0.0),)) for number in range(1, 21)
        ]
        # Some of the samples land between two steps. After the loop the level really falls.
        levels = [
            (step + part, gib)
            for step in range(1, 20)
            for part, gib in ((0.1, 40), (0.6, 10))[: step % 3 + 1]
        ]
        process.memory["gpu:0"].series = [(t, gib * GIB) for t, gib in [(0, 10), *levels, (21, 20), (22, 20)]]
        return process

    page = opened(asked(model, "h100"))
    heights = page.eval_on_selector(
        ".plot path",
        """path => [10, ...Array.from({length: 60}, (_, i) => 21.5 + i), 98].map(x =>
          [...Array(100).keys()].filter(y => path.isPointInFill(new DOMPoint(x, y + 0.5))).length)""",
    )
    plot = page.locator(".plot").bounding_box()
    line = page.locator(".plot .level").last
    share = (plot["y"] + plot["height"] - line.bounding_box()["y"]) / plot["height"]
    gib = [round(height / 100 / share * parse_size(line.text_content()) / GIB, -1) for height in heights]
    assert [level for level, _ in itertools.groupby(gib)] == [10, 40, 20]


# It has a byte-order mark, markup, a tab, the project's own path, and no newline at its end.
LINES = ["\ufeffpass  # </pre>&amp;", "#\t ", "pass", "", "# {root}/data", *[""] * 7, "pass"]


@pytest.fixture
def patched(tmp_path, monkeypatch):
    """Returns a machine that has searched for a patch: `small` saves 10 GiB, and `large` 100."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "1")
    path = tmp_path / "train.py"

    def search(end="\n", applies=False, is_safe=True, hardware="h100", tries=True):
        path.write_bytes(end.join(LINES).format(root=tmp_path).encode())

        def proposal(name, line, gib, **options):
            change = Change(str(path), (Edit((line, 0), (line, 4), f"'{name}'"),))
            return Proposal(name, str(path), line, gib * GIB, (Variant(f"Do {name}.", (change,)),), **options)

        def model(job):
            source = dict(job.candidate.sources).get(str(path), b"")
            process = training(150 - 10 * (b"small" in source) - 100 * (b"large" in source), HOUR * 100)
            process.tallies[9] = Tally(events.Visit(Site(str(path), 1, path="train.py")), 1)
            return process

        found = [
            proposal("small", 3, 10, safe=True, costs_no_time=True),
            proposal("large", 13, 100, safe=is_safe),
        ]
        monkeypatch.setattr(_fixes, "_MODULES", [types.SimpleNamespace(propose=lambda case: found)])
        project = Project(str(path))
        project.main()
        machine = Machine(model)
        machine.answer(hardware, str(path))
        if tries:
            machine.rows, _ = question.patch(
                machine.runs, machine.question, machine.rows, project, [], False, applies
            )
        machine.rows = [offers.untried(row, project) for row in machine.rows]
        return machine

    return search


def test_the_fix_that_makes_it_fit_comes_first_and_the_verdict_names_its_lines(opened, patched):
    machine = patched()
    assert [fix.fix for fix in machine.rows[0].verdict.fixes] == ["small", "large"]
    page = opened(machine)
    assert page.inner_text("h1").lower() == "does not fit 1 h100 gpu"
    assert page.inner_text("#patched h2") == "With the patch: fits 1 H100 GPU"
    assert all(words in in_view(page) for words in ("large at train.py:13", "small at train.py:3", "$400"))
    assert page.locator(".fix h3").all_inner_texts() == ["large train.py:13 makes it fit", "small train.py:3"]
    assert page.inner_text(".trial").startswith("Tried after small: the peak is 40.0 GiB")


def test_a_fix_that_would_make_it_fit_comes_first_also_if_it_is_unsafe_or_untried(opened, patched):
    page = opened(patched(is_safe=False))
    assert "It would fit with large at train.py:13, which may change results" in page.inner_text("#verdict")
    assert page.inner_text(".fix h3") == "large train.py:13 makes it fit may change results not in the patch"
    page = opened(patched(tries=False))
    assert "has not been tried: large at train.py:13, small at train.py:3." in page.inner_text("#verdict")
    assert page.inner_text(".fix h3") == "large train.py:13"


@pytest.mark.parametrize("size", [LAPTOP, PHONE])
def test_after_fix_the_page_is_about_the_patched_program(opened, patched, size):
    page = opened(patched(applies=True), size)
    assert page.inner_text("h1").lower() == "fits 1 h100 gpu"
    assert all(words in in_view(page) for words in ("have been written", "train.py:13", "$400", "40.0 GiB"))
    assert page.inner_text(".fix h3") == "large train.py:13 makes it fit"
    assert "the peak was 150.0 GiB" in page.inner_text("#patch")


def test_a_patch_for_other_hardware_than_the_choice_names_that_hardware(opened, patched):
    page = opened(patched(hardware="h100,b200"))
    assert page.inner_text("h1").lower() == "fits 1 b200 gpu"
    assert page.inner_text("#patched h2") == "With the patch: fits 1 H100 GPU"
    assert page.inner_text("#fixes h2") == "Fixes for 1 H100 GPU"


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("how", ["button", "selection"])
def test_the_patch_copied_from_the_page_passes_git_apply(opened, patched, tmp_path, how, end):
    page = opened(patched(end))
    if how == "button":
        page.click("text=Copy the patch")
        page.wait_for_selector("text=Copied")
    else:
        page.click("text=Show it")
        page.locator("#patch pre").select_text()
        page.keyboard.press("ControlOrMeta+c")
    copied = page.evaluate("navigator.clipboard.readText()")
    before = (tmp_path / "train.py").read_bytes()
    subprocess.run(["git", "apply"], input=copied.encode(), cwd=tmp_path, check=True)
    lines = before.split(end.encode())
    lines[2], lines[12] = b"'small'", b"'large'"
    assert (tmp_path / "train.py").read_bytes() == end.encode().join(lines)


def test_a_verdict_that_version_0_3_stored_leads_with_its_cheapest(tab, tmp_path):
    def result(name, cost):
        sizes = {"peak_bytes": 5, "limit_bytes": 9, "largest": 8, "trials": [{"number": 8, "peak_bytes": 5}]}
        times = {"run_seconds": 36_000.0, "run_cost": cost, "price": cost / 80, "time_range": [0.5, 2]}
        return {"hardware": name, "compiler": "cuda", "fits": True, "trace": name, **sizes, **times}

    (tmp_path / answers.NAME).write_text(
        json.dumps({"results": [result("b200x8", 540), result("h100x8", 280)]})
    )
    tab.set_content(html.render(Recording([]), answers.load(tmp_path)))
    assert tab.inner_text("h1").lower() == "fits h100x8 at 8"
    assert figures(tab)["Predicted cost"] == ["$280", "$140 to $560, at $3.50 a device-hour"]
    assert plotted(tab) == [(10, 280), (10, 540)]


def test_hardware_is_described_in_its_makers_words():
    names = ["h100x8", "a100-40-pcie", "rtxpro6000x2", "rtx4090", "h100-nvlx4", "v5p-16"]
    assert [choices.in_words(parse(name)) for name in names] == [
        "8 H100 GPUs",
        "1 A100 40 GB PCIe GPU",
        "2 RTX PRO 6000 GPUs",
        "1 RTX 4090 GPU",
        "4 H100 NVL GPUs",
        "8 TPU v5p chips",
    ]
