"""`fit` on a saved notebook. The cell magic is tested in `test_reports.py`, with a real kernel."""

import json

import jax
import pytest

import jaxplace
from jaxplace._cli import main
from jaxplace._source.notebook import Notebook

from support import command, fit

GIB = 2**30


def saved(*cells):
    """A notebook as Jupyter saves it. Its first cell is Markdown."""
    code = [
        {
            "cell_type": "code",
            "execution_count": None,
            "outputs": [],
            "source": text.splitlines(keepends=True),
        }
        for text in cells
    ]
    document = {"cells": [{"cell_type": "markdown", "source": ["# Training é"]}, *code], "nbformat": 4}
    return json.dumps(document, indent=1, ensure_ascii=False).encode()


TRAINING = (
    "!pip install flax\n%matplotlib inline\n%env SIZE=10\n!python prepare.py",
    "import os\nimport jax\nimport jax.numpy as jnp\nfrom model import decay\n",
    "from __future__ import annotations\n\n@jax.jit\ndef step(state: Undefined):\n    return state * decay",
    "%%bash\nexit 1",
    "%%time\n\nstate = jnp.ones((int(os.environ['SIZE']), 2**14, 2**14))\ndisplay(open('model.py').read())",
    "for _ in range(10**9):\n    state = step(state)",
)


@pytest.fixture
def training(script):
    path = script("decay = 0.9", "project/model.py").with_name("Train.IPYNB")
    path.write_bytes(b"\xef\xbb\xbf" + saved(*TRAINING).replace(b"\n", b"\r\n"))
    return path


def place(keys):
    return keys["cell"], keys["line"]


def test_the_cells_run_as_one_program_and_a_cell_is_blamed(training):
    _, result = fit(training, hardware="t4", cwd=training.parent.parent)
    assert (result["fits"], result["peak_bytes"] // GIB) == (False, 20)
    assert (result["file"], place(result)) == (str(training), (7, 2))
    assert [(place(loop), loop["length"]) for loop in result["loops"]] == [((7, 1), 10**9)]
    assert [(fix["fix"], place(fix), fix["safe"]) for fix in result["fixes"][:1]] == [
        ("donate", (4, 3), True)
    ]
    assert [place(remark) for remark in result["unsized"]] == [(2, 4)]
    passed_over = {place(r): r["message"] for r in result["assumptions"] if r["message"].startswith("Passed")}
    assert passed_over == {
        (2, 1): "Passed over `!pip install flax`, `%matplotlib inline`.",
        (5, 1): "Passed over `%%bash`.",
    }


@pytest.mark.integration
def test_a_fix_is_written_to_its_cell_and_the_page_names_cells(training, tmp_path):
    before = training.read_bytes()
    process, result = fit(training, hardware="t4", flags=["--fix", "--output", tmp_path / "trace"])
    assert (process.returncode, result["peak_bytes"] // GIB, place(result["fixes"][0])) == (0, 10, (4, 3))
    assert training.read_bytes() == before.replace(b"@jax.jit", b"@jax.jit(donate_argnums=0)")
    command("report", tmp_path / "trace", "--format", "html", "--output", tmp_path / "page.html")
    assert "Train.IPYNB:cell 4:3" in (tmp_path / "page.html").read_text()


@pytest.mark.integration
@pytest.mark.parametrize("how", [["fit", "--as", "h100"], ["run", "--simulate"]])
def test_a_crash_after_workers_names_its_cell(how, tmp_path):
    cells = (
        "import asyncio, grain, jax\nprint('started')\nawait asyncio.sleep(0)",
        "def double(x):\n    for _ in range(2):\n        x = x + 1 if x else x\n    return x",
        "rows = grain.MapDataset.range(4).map(double).to_iter_dataset()\n"
        "print(list(rows.mp_prefetch(grain.MultiprocessingOptions(1))))\n"
        "jax.numpy.ones(3) + double(None) / 0",
    )
    (tmp_path / "n.ipynb").write_bytes(saved(*cells))
    process = command(*how, "n.ipynb", cwd=tmp_path, check=False)
    output = process.stdout + process.stderr
    assert (output.count("started"), output.count("[0, 3, 4, 5]")) == (1, 1), output
    assert 'n.ipynb:cell 4", line 3, in <module>\n    jax.numpy.ones(3)' in output
    assert "n.ipynb:cell 4:3" in " ".join(output.split())


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("x = %time 3 * 2", 6),
        ("%timeit -n 5 -r2 x = 6", 6),
        ("x = 0\n%time for i in range(4): x += i", 6),
        ("%env FLAGS=--a --b\nimport os\nx = os.environ['FLAGS']", "--a --b"),
        ("%cd /content/absent\n%cd 'my data'\nimport os\nx = os.path.basename(os.getcwd())", "my data"),
        ("%%jaxplace --as h100\nx = 6", 6),
        ("if True:\n    !ls\nx = ...", ...),
    ],
)
def test_magics_that_change_the_program_take_effect(cell, expected, tmp_path, monkeypatch):
    (tmp_path / "my data").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLAGS", "")
    notebook = Notebook(saved(cell))
    exec(notebook.code, variables := {})
    assert variables["x"] == expected
    assert notebook.passed_over == ({2: {2: "!ls"}} if "!ls" in cell else {})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved("x = 1", "y = 2\nz = ("), "was never closed at cell 3, line 2."),
        (saved("!python train.py"), "has no cells of Python. If a cell runs a script, give that script."),
        (b"<!DOCTYPE html>", "it is not a notebook"),
        (b'{"worksheets": []}', "Save it again in Jupyter."),
    ],
)
def test_a_notebook_that_cannot_run_is_refused_at_once(content, message, tmp_path, capsys):
    (tmp_path / "n.ipynb").write_bytes(content)
    assert main(["fit", "--as", "h100", str(tmp_path / "n.ipynb")]) == 2
    assert message in capsys.readouterr().err


def test_an_estimate_prints_as_a_report():
    assert repr(jaxplace.Estimate(2 * GIB, GIB, 0, 4 * GIB, "cuda", 0.0123)).splitlines() == [
        "fits: 3.0 GiB of 4.0 GiB a device, 1.0 GiB to spare",
        "  2.0 GiB of arguments, 1.0 GiB of outputs and 0 B of temporaries, by XLA's GPU compiler",
        "  about 12 ms a call (predicted)",
    ]
    too_large = jaxplace.estimate(
        lambda x: x + 1, jax.ShapeDtypeStruct((10, 2**28), "float32"), hardware="t4"
    )
    assert str(too_large).startswith("does not fit: 20.0 GiB of ")
