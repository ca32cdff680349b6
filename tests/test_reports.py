"""Users' text stays text, in a terminal and in a real browser."""

import io
import itertools
import json
import re
import shutil
import sys

import pytest

import jaxplace
from jaxplace._cli import main
from jaxplace._report import html, perfetto, text
from jaxplace._trace import answers, folder
from jaxplace._trace.totals import totals

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np
step, x = jax.jit(lambda x: x + 1), jnp.zeros(2**18)
jax.device_put(np.ones(2**20))
for _ in range(20):
    x = step(x)
    assert x[0] > 0, "</pre><script>document.title='hacked'</script> [bold]f32[8] \x1b[2J"
"""
NAME = "<script>document.title='hacked'<img src=x onerror=alert(1)>[red].py"


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / NAME
    path.write_text(PROGRAM)
    with jaxplace.watch() as trace:
        exec(compile(PROGRAM, path, "exec"), {})
    return trace


def test_the_terminal_shows_markup_and_escapes_as_text(trace):
    shown = str(trace)
    assert f"{NAME}:7  sync-in-loop" in shown
    assert r"[bold]f32[8] \x1b[2J" in shown
    assert "\x1b" not in shown


def test_a_long_list_is_cut_to_a_screen_and_any_encoding_will_do(tmp_path):
    path = tmp_path / "größe.py"
    path.write_text("import jax\nfor _ in range(9):\n" + "    float(jax.numpy.ones(()) + 1)\n" * 30)
    with jaxplace.watch() as trace:
        exec(compile(path.read_text(), path, "exec"), {})
    screen = io.TextIOWrapper(io.BytesIO(), "ascii")
    text.show(trace._recording, screen, folder="out")
    screen.seek(0)
    shown = screen.read()
    assert len(shown.splitlines()) <= 50
    assert "`jaxplace report out` shows all 30 in full" in shown
    assert str(trace).count("Fix:") == 30


def test_perfetto_has_each_wait_and_the_memory(trace):
    events = json.loads(perfetto.render(trace._recording))["traceEvents"]
    reads = [event for event in events if event.get("cat") == "read"]
    assert len(reads) == 20
    assert all(event["ph"] == "X" and event["ts"] >= 0 and event["dur"] >= 0 for event in reads)
    assert {"MainThread"} == {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    levels = [event["args"]["bytes"] for event in events if event["ph"] == "C" and "cpu" not in event["name"]]
    assert max(levels) == trace.totals.peak_accelerator_bytes


def test_a_notebook_shows_the_report_and_blames_the_cell(tmp_path, monkeypatch):
    shell_module = pytest.importorskip("IPython.core.interactiveshell")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell replaces it.
    shell = shell_module.InteractiveShell.instance()
    try:
        cell = "import jaxplace, jax\nwith jaxplace.watch() as t:\n"
        cell += "  for _ in range(9):\n    float(jax.numpy.ones(()) + 1)"
        shell.run_cell(cell, store_history=True).raise_error()
        bundle, _ = shell.display_formatter.format(shell.user_ns["t"])
    finally:
        shell.history_manager.end_session()
        shell_module.InteractiveShell.clear_instance()
    assert "Cell In[1]:4  sync-in-loop\n    float(jax.numpy.ones(()) + 1)" in bundle["text/plain"]
    assert bundle["text/html"].startswith("<iframe")
    assert "Cell In[1]:4" in bundle["text/html"]


def luminance(colour):
    parts = [int(part) / 255 for part in colour.removeprefix("rgb(").removesuffix(")").split(",")]
    linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_html_in_a_browser(trace, browser, tmp_path, scheme):
    path = tmp_path / "report.html"
    path.write_text(html.render(trace._recording))
    page, requests, errors = browser.new_page(color_scheme=scheme), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(path.as_uri())
    assert (requests, errors, page.title()) == ([path.as_uri()], [], "jaxplace report")
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert NAME in page.inner_text(".finding h3")
    assert "</pre><script>document.title='hacked'</script>" in page.inner_text(".finding pre")
    assert page.locator("#timeline .to_host").first.is_visible()
    assert page.locator(".memory .peak").first.is_visible()

    def style(selector, name):
        return luminance(page.eval_on_selector(selector, f"element => getComputedStyle(element).{name}"))

    paper = style("body", "backgroundColor")
    assert (paper > 0.5) == (scheme == "light")
    for ink in (style(selector, "color") for selector in ("body", ".dim", ".bad", ".good")):
        assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 4.5

    def uploads():
        return [int(cell.get_attribute("data-sort")) for cell in page.locator("#lines td:nth-child(4)").all()]

    assert uploads() != sorted(uploads(), reverse=True)
    page.click("text=To accelerator")
    assert uploads() == sorted(uploads(), reverse=True)
    page.click("text=To accelerator")
    assert uploads() == sorted(uploads())

    page.set_content(trace._repr_html_())
    assert NAME in page.frame_locator("iframe").locator(".finding h3").inner_text()


SHARDED = """
import jax, jax.numpy as jnp, numpy as np
mesh = jax.sharding.Mesh(np.array(DEVICES).reshape(2, 2), ("data", "model"))
made = lambda *spec: jnp.ones((1024, 1024), device=jax.NamedSharding(mesh, jax.P(*spec)))
hostile = {"<img src=x onerror=alert(1)>": made("model")}
wide = {"wide": made("data", "model"), "zeta": made("data", "model")}
state = {"params": {**hostile, "bias": made(), **wide}}
step = jax.jit(lambda state: (state, sum(x.sum() for x in jax.tree.leaves(state))), donate_argnums=0)
for _ in range(20):
    state, loss = step(state)
    float(loss)
"""


def test_the_page_can_be_explored(browser, four_devices, tmp_path):
    (path := tmp_path / "project/train.py").parent.mkdir()
    path.write_text(SHARDED)
    with jaxplace.watch() as trace:
        exec(compile(SHARDED, path, "exec"), {"DEVICES": four_devices})
    page, content = (
        browser.new_page(viewport={"width": 360, "height": 700}, color_scheme="null"),
        html.render(trace._recording),
    )
    page.set_content(content)
    assert (str(tmp_path) in content, page.locator("img").count()) == (False, 0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert ("for _ in range(20):" in page.inner_text(".finding pre"), page.inner_text("mark").strip()) == (
        True,
        "float(loss)",
    )
    meshes = {
        f.locator("b").inner_text(): f.locator("i").all_inner_texts() for f in page.locator("figure").all()
    }
    assert meshes["state['params']['<img src=x onerror=alert(1)>']"] == ["0", "1", "0", "1"]
    assert (meshes["state['params']['bias']"], meshes["state['params']['wide']"]) == (
        ["all"] * 4,
        list("0123"),
    )
    page.locator("#peak summary", has_text="state['params']").press("Enter")
    assert page.locator("#peak .leaf", has_text="['bias']").inner_text().startswith("4.0 MiB")
    assert "P('data', 'model')" in page.locator("#peak .leaf", has_text="['wide']").inner_text()
    page.click("text=and 1 more")
    assert page.locator("figure div", has_text="['zeta']").is_visible()
    assert "all-reduce" in page.inner_text("#programs")

    plot = page.locator(".plot").first
    assert plot.locator(".step").count() == 20

    def zoom():
        return round(plot.locator(".zoomed").bounding_box()["width"] / plot.bounding_box()["width"])

    page.click("text=Zoom in")
    plot.press("+")
    assert zoom() == 4
    left = plot.locator(".zoomed").bounding_box()["x"]
    plot.press("ArrowRight")
    assert plot.locator(".zoomed").bounding_box()["x"] < left
    plot.press("0")
    width = plot.bounding_box()["width"]
    plot.drag_to(plot, source_position={"x": 0.2 * width, "y": 9}, target_position={"x": 0.4 * width, "y": 9})
    assert zoom() == 5
    page.fill("[aria-controls=lines]", "FLOAT(")
    assert page.locator("#lines tbody tr:visible").count() == 1

    for theme, is_light in (("false", False), ("true", True)):
        page.set_content(f'<body data-jp-theme-light="{theme}">{trace._repr_html_()}')
        paper = (
            page.frame_locator("iframe").locator("body").evaluate("e => getComputedStyle(e).backgroundColor")
        )
        assert (luminance(paper) > 0.5) == is_light


def test_a_long_run_is_drawn_from_a_sample_of_its_steps(browser):
    import jax

    step, x = jax.jit(lambda x: x + 1), jax.numpy.zeros(())
    with jaxplace.watch() as trace:
        for _ in range(3000):
            x = step(x)
    page = open_page(browser, html.render(trace._recording), 1280)
    assert 64 <= page.locator(".plot").first.locator(".step").count() <= 128


@pytest.mark.integration
def test_the_cell_magic_in_a_real_kernel(tmp_path, monkeypatch):
    from jupyter_client import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, outputs = KernelManager(ip="127.0.0.1"), []
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()

    def run(cell):
        outputs.clear()
        return client.execute_interactive(
            cell, output_hook=lambda m: outputs.append(m["content"]), timeout=60
        )

    try:
        client.start_channels()
        client.wait_for_ready(60)
        run("%load_ext jaxplace\nimport jax")
        run("%%jaxplace\n\nfor i in range(9):\n    float(jax.numpy.ones(()) + 1)\ni + 1")
        report, value = (output["data"] for output in outputs if "data" in output)
        assert "Cell In[2]:4  sync-in-loop\n    float(" in report["text/plain"]
        assert (report["text/html"][:7], value["text/plain"]) == ("<iframe", "9")
        assert run("%%jaxplace\ni / 0")["content"]["ename"] == "ZeroDivisionError"
        assert any("raised ZeroDivisionError" in str(output.get("data")) for output in outputs)
        run("jax.numpy.ones((2**18, 2**18), 'not a type')")
        run("%%jaxplace --as t4\nx = jax.numpy.ones((3 * i, 2**14, 2**14))")
        text = re.sub(r"\x1b\[[\d;]*m", "", "".join(output.get("text", "") for output in outputs))
        assert "does not fit t4x1: 24.0 GiB" in text
        assert "runs out at Cell In[5]:2  x = " in text
        assert "left out: In[3], In[4]." in text
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


STALLING = """
import time, jax, jax.numpy as jnp
step, x = jax.jit(lambda x: x + 1), jnp.zeros(2**18)
x.block_until_ready()
time.sleep(0.5)  # As a compilation would, this squeezes the loop.
for _ in range(200):
    float((x := step(x))[0])
"""


@pytest.fixture(scope="module")
def stalling(tmp_path_factory):
    path = tmp_path_factory.mktemp("stalling")
    with jaxplace.watch(output=path):
        exec(STALLING, {})
    return path


def open_page(browser, content, width):
    page = browser.new_page(viewport={"width": width, "height": 700})
    page.set_content(content)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.parametrize("width", [375, 1280])
def test_the_page_of_a_fit_has_its_fixes_as_diffs_and_then_its_causes(browser, stalling, tmp_path, width):
    added = "+step = jit(f, donate_argnums=0)  # <img src=x onerror=alert(1)> " + "x" * 200
    diff = f"--- a/train.py\n+++ b/train.py\n@@ -3,2 +3,2 @@\n import jax\n-step = jit(f)\n{added}\n"
    result = {
        "hardware": "a100-40x8",
        "compiler": "cuda",
        "fits": False,
        "peak_bytes": 50 * 2**30,
        "limit_bytes": 30 * 2**30,
        "fixes": [{"fix": "donate", "file": "train.py", "line": 4, "message": "Donate it.", "diff": diff}],
        "causes": [{"cause": "logits", "file": "train.py", "line": n, "bytes": 10 * 2**30} for n in range(5)],
    }
    trace = shutil.copytree(stalling, tmp_path / "a100-40x8")
    answers.save(tmp_path, json.dumps({"results": [result]}), [trace])
    assert main(["report", str(tmp_path), "--format", "html", "--output", str(tmp_path / "page.html")]) == 0
    page = open_page(browser, (tmp_path / "page.html").read_text(), width)
    tops = [page.locator(part).bounding_box()["y"] for part in ("#verdict", "#fixes", "#causes")]
    assert tops == sorted(tops)
    assert page.locator(".fix .added").all_inner_texts() == [f"{added}\n"]
    colours = page.eval_on_selector_all(
        ".fix .diff span", "rows => rows.map(row => getComputedStyle(row).backgroundColor)"
    )
    assert len(set(colours)) == 3
    assert page.locator("#causes .leaf:visible").count() == 3
    page.click("text=in 2 more")
    assert page.locator("#causes .leaf:visible").count() == 5


def test_the_timeline_has_every_wait(browser, stalling):
    recording = folder.load(stalling)
    page = open_page(browser, html.render(recording), 375)
    assert page.locator("#timeline .wait").count() == totals(recording).syncs == 201


@pytest.mark.parametrize("width", [375, 900])
def test_the_timeline_can_be_zoomed_from_anywhere(browser, stalling, width):
    page = open_page(browser, html.render(folder.load(stalling)), width)
    lane = page.locator(".lane").first

    def zoom():
        return lane.locator(".zoomed").bounding_box()["width"] / lane.bounding_box()["width"]

    def numbered():
        return set(page.locator(".steps .step:not(:empty)").all_inner_texts())

    def assert_labels_are_whole_and_apart():
        for group in (".steps .step:not(:empty)", "#timeline .axis span:visible"):
            boxes = [label.bounding_box() for label in page.locator(group).all()]
            assert all(a["x"] + a["width"] <= b["x"] for a, b in itertools.pairwise(boxes))
            assert all(box["x"] + box["width"] <= width for box in boxes)
        assert page.evaluate("all('.row > span').every(name => name.scrollWidth <= name.clientWidth)")

    before = numbered()
    page.keyboard.press("+")
    assert round(zoom()) == 2
    page.keyboard.press("s")
    page.keyboard.press("+")
    assert zoom() > 2
    assert len(numbered() - before) >= 3
    assert_labels_are_whole_and_apart()
    page.keyboard.press("0")
    lane.scroll_into_view_if_needed()
    box = lane.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 3 / 4, box["y"] - 80)
    assert page.locator(".selection").bounding_box()["width"] == pytest.approx(box["width"] / 4, abs=2)
    page.mouse.up()
    assert (round(zoom()), page.locator(".selection").count()) == (4, 0)


def test_a_dry_runs_memory_is_drawn_by_step_and_an_overflow_is_red(browser, stalling):
    recording = folder.load(stalling)
    recording.processes[0].dry = True
    recording.processes[0].capacity = totals(recording).peak_accelerator_bytes // 2
    page = open_page(browser, html.render(recording), 375)
    plot = page.locator(".plot").first
    first, last = (
        step.bounding_box()["x"] for step in (plot.locator(".step").first, plot.locator(".step").last)
    )
    assert last - first > 0.6 * plot.bounding_box()["width"]
    assert page.locator("#peak > p i").get_attribute("class") == "bad"
