import argparse
import doctest
import importlib
import inspect
import json
import re
import runpy
import shutil
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplace
from jaxplace import _cli
from jaxplace._hardware.chips import PRESETS, describe, parse
from jaxplace._model.verdict import Search, Verdict
from jaxplace._report import verdicts
from jaxplace.numpy import _overrides

from manual import PAGES, assert_shows, blocks, follow, sessions
from support import ROOT, command, fit, python

FUNCTIONS = {
    **{name: f for name in jaxplace.__all__ if inspect.isfunction(f := getattr(jaxplace, name))},
    **{"on": jaxplace.on, "budget": jaxplace.budget, "Pipeline.close": jaxplace.Pipeline.close},
    **{f"asserts.{name}": getattr(jaxplace.asserts, name) for name in jaxplace.asserts.__all__},
    **{f"numpy.{n}": getattr(jaxplace.numpy, n) for n in (*_overrides.CREATION, *_overrides.CONVERSION)},
    **{f"numpy.fft.{name}": getattr(jaxplace.numpy.fft, name) for name in _overrides.FFT},
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(kind == "python" for kind, *_ in blocks(page))]
)
def test_the_examples_run_and_print_what_is_shown(page, script, tmp_path, monkeypatch, capsys):
    source = "\n".join(text for language, text, _ in blocks(page) if language == "python")
    if jax.local_device_count() < 4:
        pytest.skip("the manual assumes four accelerators")
    monkeypatch.chdir(tmp_path)
    if "def test_" in source:
        script(source, "train.py")
        printed = python("-m", "pytest", "-qs", "--jaxplace-devices", 4, "train.py").stdout
    elif "__main__" in source:  # Its workers import it.
        printed = command("run", "--devices", 4, script(source, "train.py")).stdout
    else:
        runpy.run_path(str(script(source, "train.py")))
        printed = capsys.readouterr().out
    for language, shown, follows_code in blocks(page):
        if language == "text" and follows_code:
            assert_shows(shown, printed.replace(f"{tmp_path}/", ""))


def test_every_output_that_is_shown_has_a_test():
    """The README's and the tutorial's are followed below, and the linter's page has a test of its own."""
    outputs = {
        page
        for page in PAGES
        for language, text, _ in blocks(page)
        if language == "console" and any(shown for _, shown in sessions(text))
    }
    assert outputs == {"README.md", "examples/finetune/README.md", "docs/lint.md", "docs/data.md"}


def test_a_wrong_output_is_noticed():
    assert_shows("fits: 9.6 GiB\n...\ndone", "it fits:  7.1 GiB and so on, done", exact=False)
    for shown, exact in (("fits: 9.6 GiB", True), ("does not fit", False), ("done ... fits", False)):
        with pytest.raises(AssertionError):
            assert_shows(shown, "it fits: 7.1 GiB and so on, done", exact)


def test_the_linters_page(script, tmp_path):
    script(
        "import jax\n\n\ndef load():\n" + '    with jax.default_device(jax.devices("cpu")[0]):\n        pass',
        "train.py",
    )
    assert [process.returncode for _, process in follow("docs/lint.md", tmp_path)] == [1]


@pytest.mark.integration
def test_the_readme(tmp_path):
    """Its search for fixes is the tutorial's, and is checked there."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    steps = follow("README.md", tmp_path, skip="--fix")
    assert [process.returncode for _, process in steps] == [0, 0]


@pytest.mark.compilers
@pytest.mark.timeout(600)
def test_the_tutorials_program_is_made_to_fit_with_one_layer(tmp_path):
    folder = shutil.copytree(ROOT / "examples/finetune", tmp_path / "finetune")
    flags = ["--fix", "--unsafe-fixes"]
    _, result = fit(folder / "train.py", "--layers", "1", flags=flags, hardware="l4x8", timeout=None)
    assert result["patch"]["original_peak_bytes"] > result["limit_bytes"] > result["most_bytes"]
    assert {fix["fix"] for fix in result["fixes"] if fix["applied"]} >= {"fused-attention", "donate", "shard"}
    assert {fix["fix"] for fix in result["fixes"] if fix["applied"] and not fix["safe"]} == {
        "fused-attention"
    }


@pytest.mark.tutorial
@pytest.mark.timeout(3600)
def test_the_tutorial(tmp_path, monkeypatch):
    # The tests set this, and a reader does not. It lowers the limit, and with it changes the edits.
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    page = "examples/finetune/README.md"
    folder = shutil.copytree(ROOT / "examples/finetune", tmp_path / "finetune")
    before = {line for path in folder.glob("*.py") for line in path.read_text().splitlines()}
    steps = list(follow(page, folder))
    assert [process.returncode for _, process in steps] == [1, 0, 0, 0, 0, 0]
    for shown, process in steps[:3]:
        ours, theirs = (float(re.search(r"x8: ([\d.]+) GiB", text)[1]) for text in (shown, process.stdout))
        assert ours == pytest.approx(theirs, rel=0.1)  # Each release of XLA plans a little differently.
    fitting, faster = (int(re.search(r"costs \$(\d+)", process.stdout)[1]) for _, process in steps[1:3])
    assert faster <= fitting / 2

    after = {line for path in folder.glob("*.py") for line in path.read_text().splitlines()}
    diff = "\n".join(text for language, text, _ in blocks(page) if language == "diff")
    assert set(re.findall(r"^-(.*)", diff, re.MULTILINE)) == before - after
    assert set(re.findall(r"^\+(.*)", diff, re.MULTILINE)) <= after - before

    consoles = (text for language, text, _ in blocks("README.md") if language == "console")
    (in_readme,) = (shown for text in consoles for arguments, shown in sessions(text) if "--fix" in arguments)
    assert_shows(in_readme, steps[1][1].stdout, exact=False)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_public_function_has_an_example_that_works(name, script):
    text = inspect.getdoc(FUNCTIONS[name])
    assert ">>> " in text
    if name in ("cpu_only", "simulate"):  # These come before the first array.
        python("-m", "doctest", script(f">>> import jax, jaxplace\n\n{text}", "example.txt"))
        return
    names = {"jax": jax, "jnp": jnp, "np": np, "jaxplace": jaxplace}
    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed == 0
    jaxplace.flush()


def test_the_reference_is_current_and_has_every_public_name():
    assert PAGES["docs/findings.md"].read_text() == runpy.run_path(ROOT / "docs/generate.py")["page"](), (
        "run `make docs`"
    )
    listed = re.findall(r"^::: jaxplace\.(\S+)", PAGES["docs/api.md"].read_text(), re.MULTILINE)
    assert {name.partition(".")[0] for name in listed} == set(jaxplace.__all__)
    assert {name for name in FUNCTIONS if name.startswith("numpy.")} <= set(listed)


@pytest.mark.parametrize("name", _cli._COMMANDS)
def test_every_flag_is_documented(name):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"jaxplace._cli.{name}").configure(parser)
    (section,) = re.findall(
        rf"^## {name}\n(.*?)(?=^## |\Z)", PAGES["docs/commands.md"].read_text(), re.S | re.M
    )
    assert [flag for flag in re.findall(r"--[\w-]+", parser.format_help()) if flag not in section] == []


def test_every_preset_is_documented():
    assert [name for name in PRESETS if f"`{name}`" not in PAGES["docs/hardware.md"].read_text()] == []


def test_the_gpu_that_the_contributors_guide_adds_is_valid():
    (text,) = (text for language, text, _ in blocks("CONTRIBUTING.md") if language == "toml")
    ((name, table),) = tomllib.loads(text).items()
    chip = describe(name, table, PRESETS, "")
    assert (chip.capability, chip.memory_bandwidth) == ("8.9", 960 * 10**9)


def test_every_key_of_fits_json_is_documented():
    trial = Verdict(parse("h100"), "cuda", True, "", 1, 2)
    verdict = Verdict(parse("h100"), "cuda", True, "", 1, 2, search=Search(8, 8, {8: trial}, 0, 0, 8))
    (result,) = json.loads(verdicts.as_json([verdict]))["results"]
    assert [key for key in result if f"`{key}`" not in PAGES["docs/formats.md"].read_text()] == []


def test_the_changelog_has_this_version_as_its_latest_release():
    newest = re.search(r"^## (\d\S+)", PAGES["CHANGELOG.md"].read_text(), re.MULTILINE)[1]
    assert command("--version").stdout == f"jaxplace {newest}\n"
