"""Users' text stays text, in a terminal and in a real browser."""

import io
import json
import os
import shutil
import sys

import pytest

import jaxplace
from jaxplace._report import html, perfetto, text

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


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=[*quiet, "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]
        )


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
