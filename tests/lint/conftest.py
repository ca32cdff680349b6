import json
import textwrap
from types import SimpleNamespace

import pytest

from jaxplace._cli import main

IMPORTS = """\
import asyncio, contextlib, functools, multiprocessing, os, subprocess, threading
from concurrent.futures import ThreadPoolExecutor
import grain, joblib, torch
import numpy as np
import jax
import jax.numpy as jnp
import jaxplace
"""


@pytest.fixture
def lint(tmp_path, monkeypatch, capsys):
    """Runs the command in the test's folder, after writing `files` there."""
    monkeypatch.chdir(tmp_path)

    def run(*args, files=None):
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["lint", *args])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def findings(lint):
    def run(*args, files=None):
        result = lint("--format", "json", *args, files=files)
        assert result.err == ""
        return json.loads(result.out)["findings"]

    return run


@pytest.fixture
def check_marks(findings):
    """Asserts that `rule` flags the lines of `source` that end in `#!`, and no others."""

    def run(rule, source, name="module.py", imports=IMPORTS):
        text = imports + textwrap.dedent(source)
        marked = [number for number, line in enumerate(text.split("\n"), 1) if line.endswith("#!")]
        assert [found["line"] for found in findings("--select", rule, name, files={name: text})] == marked

    return run


@pytest.fixture
def fixed(lint, tmp_path):
    """`source` after fixing, which a second run must leave alone."""

    def run(source, *flags, name="module.py"):
        assert lint("--fix", "--select", "ALL", *flags, files={name: source}).err == ""
        once = (tmp_path / name).read_bytes()
        lint("--fix", "--select", "ALL", *flags)
        assert (tmp_path / name).read_bytes() == once
        return once if isinstance(source, bytes) else once.decode()

    return run
