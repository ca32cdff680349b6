import json

import pytest

FAULT = 'cpu = jax.devices("cpu")[0]'


def notebook(*cells, as_lines=True, language="python", **options):
    def cell(text):
        source = text.splitlines(keepends=True) if as_lines else text
        return {"cell_type": "code", "source": source, "outputs": [{"text": [FAULT, "é"]}], "metadata": {}}

    content = {
        "cells": [{"cell_type": "markdown", "source": [FAULT]}, *map(cell, cells)],
        "metadata": {"kernelspec": {"language": language}},
        "nbformat": 4,
    }
    return json.dumps(content, **options)


@pytest.mark.parametrize(
    "cell",
    [
        "%matplotlib inline\n!pip install 'jax[cuda]' \\\n  flax (\n{}",
        "files = !ls\nseconds = %timeit -o f()\njax.devices?\n?jax\n{}",
        "pip install jax\ncd ..\nls\n{}",
        "if True:\n    !echo it's\n    {}",
        "%%time\n{}",
        "%time {}",
        "text = '''\n!not magic'''\nrest = (5\n% 2\n!= 0)\n{}",
        "await ready()\n{}",
        "  x = 1\n  {}",
    ],
)
def test_magics_hide_nothing(cell, findings):
    cells = "import jax", f"%%bash\nnot python (\n{FAULT}", cell.format(FAULT)
    (found,) = findings(files={"n.ipynb": notebook(*cells)})
    assert (found["rule"], found["cell"], found["line"]) == ("remote-device", 4, cell.count("\n") + 1)


def test_the_env_magic_can_be_late_and_a_notebook_is_a_script(lint):
    cells = "%env JAX_PLATFORMS=cpu", "import jax\nx = jax.numpy.ones(3)", "%env JAX_PLATFORMS=cpu"
    out = lint(files={"n.ipynb": notebook(*cells)}).out
    assert out.startswith("n.ipynb:cell 4:1:1: late-platform-setting")
    assert out.endswith("1 finding in 1 file.\n")


@pytest.mark.parametrize(
    "options",
    [{"indent": 1, "ensure_ascii": False}, {"indent": "\t"}, {"separators": ",:"}, {"as_lines": False}],
)
def test_a_fix_changes_only_its_own_bytes(options, fixed):
    before = notebook("from jax import devices", "!ls\n'é😀\\n'; cpu = devices(\"cpu\")[0]\n", **options)
    after = notebook(
        "from jax import devices\nimport jax",
        "!ls\n'é😀\\n'; cpu = jax.local_devices(backend=\"cpu\")[0]\n",
        **options,
    )
    assert fixed(before, name="n.ipynb") == after


def test_another_language_is_left_alone(findings):
    assert findings(files={"n.ipynb": notebook("x <- jax(", language="R")}) == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not a notebook, which is JSON"),
        ("[" * 100_000, "not a notebook, which is JSON"),
        ('{"worksheets": []}', "not a notebook of format 4"),
        ('{"cells": [{"cell_type": "code", "source": [1]}]}', "not a notebook of format 4"),
        (notebook("x = 1", "y = 1\nx = = 2"), "invalid syntax at cell 3, line 2"),
    ],
    ids=range(5),
)
def test_a_bad_notebook_is_named_with_the_cause(content, cause, lint):
    result = lint(files={"n.ipynb": content})
    assert result.status == 2
    assert result.err.startswith("jaxplace: error: n.ipynb: not checked: ")
    assert cause in result.err
