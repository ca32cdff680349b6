import argparse
import importlib
import re
import runpy

import pytest

import jaxplace
from jaxplace import _cli

from support import ROOT, python

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
EXAMPLES = {
    name: re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL) for name, path in PAGES.items()
}
SET_UP = "import jaxplace; jaxplace.simulate(devices=4)\n"


@pytest.mark.parametrize("name", [name for name, blocks in EXAMPLES.items() if blocks])
def test_the_examples_run(name, script, tmp_path):
    source = SET_UP + "\n".join(EXAMPLES[name])
    if "def test_" in source:
        source += "\nif __name__ == '__main__': raise SystemExit(pytest.main(['-q', __file__]))"
    python(script(source, "example.py"), cwd=tmp_path)


def test_the_generated_pages_are_current_and_have_every_public_name():
    pages = runpy.run_path(ROOT / "docs/generate.py")["pages"]()
    assert {name: PAGES[name].read_text() for name in pages} == pages, "run `make docs`"
    assert set(re.findall(r"^### `(\w+)", pages["api.md"], re.MULTILINE)) == set(jaxplace.__all__)


@pytest.mark.parametrize("name", _cli._COMMANDS)
def test_every_flag_is_documented(name):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"jaxplace._cli.{name}").configure(parser)
    (section,) = re.findall(rf"^## {name}\n(.*?)(?=^## |\Z)", PAGES["commands.md"].read_text(), re.S | re.M)
    assert [flag for flag in re.findall(r"--[\w-]+", parser.format_help()) if flag not in section] == []


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / (file or name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
