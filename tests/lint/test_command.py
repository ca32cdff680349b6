import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from jaxplace._lint import rules

import support

BAD = 'import jax\ndef f():\n    return jax.devices("cpu")[0]\n'
TWO = BAD + "X = jax.numpy.ones(3)\n"


def files_of(found):
    return [finding["file"] for finding in found]


def rules_of(found):
    return [finding["rule"] for finding in found]


def test_text_shows_the_line_and_the_remedy(lint):
    result = lint(files={"a.py": BAD.replace("return", "'世'; return"), "clean.py": ""})
    assert result.status == 1
    assert result.out == (
        "a.py:3:17: remote-device `jax.devices()` lists every host's devices, so this may not be local.\n"
        "  3 | '世'; return jax.devices(\"cpu\")[0]\n"
        "    |              ^^^^^^^^^^^^^^^^^^^^^\n"
        "    = Use `jax.local_devices(backend=...)` or `jaxplace.device(...)`.\n"
        "    = Fix: Use `jax.local_devices`.\n\n"
        "1 finding in 2 files. 1 fixable with --fix.\n"
    )
    assert lint("clean.py").status == 0


def test_json(findings):
    (found,) = findings(files={"a.py": BAD})
    place = {"file": "a.py", "cell": None, "line": 3, "column": 12, "end_line": 3, "end_column": 33}
    assert found.items() >= place.items()
    assert found["fix"] == {"title": "Use `jax.local_devices`", "safe": True}


def test_sarif(lint):
    (run,) = json.loads(lint("--format", "sarif", files={"a b.py": BAD, "c.py": "("}).out)["runs"]
    (result,) = run["results"]
    assert result["ruleId"] in [rule["id"] for rule in run["tool"]["driver"]["rules"]]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "a%20b.py"},
        "region": {"startLine": 3, "startColumn": 12, "endLine": 3, "endColumn": 33},
    }
    assert run["invocations"][0]["executionSuccessful"] is False


def test_users_text_stays_text(lint):
    name = "a,b%\n::notice::\x1b[2J.py"
    (annotation,) = lint(
        "--format", "github", files={name: BAD[:-1] + "  # \x1b[2J [red]\n"}
    ).out.splitlines()
    assert annotation.startswith(
        "::error title=jaxplace (remote-device),file=a%2Cb%25%0A%3A%3Anotice%3A%3A\\x1b[2J.py,"
        "line=3,endLine=3,col=12,endColumn=33::"
    )
    out = lint().out
    assert "# \\x1b[2J [red]" in out
    assert "\x1b" not in out


def test_select_and_ignore(findings):
    assert rules_of(findings(files={"a.py": TWO})) == ["remote-device", "import-time-array"]
    assert rules_of(findings("--select", "scope-lost, remote-device")) == ["remote-device"]
    assert rules_of(findings("--select", "ALL", "--ignore", "remote-device")) == ["import-time-array"]


@pytest.mark.parametrize(
    ("line", "is_found"),
    [
        ("return jax.devices()[0]  # noqa # jaxplace: ignore[remote-device]", False),
        ("return jax.devices()[0]  # jaxplace: ignore", False),
        ("return g(\n  jax.devices()[0],\n)  # jaxplace: ignore[round-trip, remote-device]", False),
        ("return jax.devices()[0]  # jaxplace: ignore[scope-lost]", True),
        ("g('# jaxplace: ignore'); return jax.devices()[0]", True),
        ("pass  # jaxplace: ignore\n    return jax.devices()[0]", True),
    ],
)
def test_suppression_comments(line, is_found, findings, fixed):
    source = f"import jax\ndef f():\n    {line}\n"
    assert bool(findings(files={"module.py": source})) is is_found
    assert (fixed(source, "--unsafe-fixes") != source) is is_found


def test_the_nearest_settings_apply(findings, monkeypatch):
    files = dict.fromkeys(
        ["a.py", "old/b.py", "src/c_gen.py", "demo/deep/d.py", "sub/e.py", "other/f.py"], TWO
    )
    files["pyproject.toml"] = (
        '\ufeff[tool.jaxplace]\r\nignore = ["import-time-array"]\nexclude = ["./old", "*_gen.py"]\n'
        '[tool.jaxplace.per-file-ignores]\n"demo/*" = ["remote-device"]'
    )
    files["sub/pyproject.toml"] = '[tool.jaxplace]\nselect = ["import-time-array"]'
    files["other/pyproject.toml"] = "[tool.ruff]"
    assert [(found["file"], found["rule"]) for found in findings(files=files)] == [
        ("a.py", "remote-device"),
        ("other/f.py", "remote-device"),
        ("sub/e.py", "import-time-array"),
    ]
    assert rules_of(findings("a.py", "--select", "import-time-array")) == ["import-time-array"]
    assert files_of(findings("old/b.py", "./old/../old/b.py")) == ["old/b.py"]
    assert files_of(findings("old")) == ["old/b.py"]
    assert findings("old/b.py", "--force-exclude") == []
    monkeypatch.chdir("demo")
    assert findings() == []


def test_gitignore_and_environments_are_respected(findings, tmp_path):
    names = ["a.py", "build/b.py", "src/c_pb2.py", "src/keep_pb2.py", "env/lib/d.py", "conda/lib/e.py"]
    files = dict.fromkeys(names, BAD) | {
        "env/pyvenv.cfg": "",
        "conda/conda-meta/history": "",
        ".git/HEAD": "",
    }
    files |= {".gitignore": "/build/\n*_pb2.py\n!\n", "src/.gitignore": "!keep_pb2.py"}
    (tmp_path / "loop").symlink_to(tmp_path)
    assert files_of(findings(files=files)) == ["a.py", "src/keep_pb2.py"]
    assert files_of(findings("src")) == ["src/keep_pb2.py"]
    assert files_of(findings("build")) == ["build/b.py"]


@pytest.mark.parametrize(
    ("args", "settings", "message"),
    [
        (
            ["--select", "remote_devices"],
            "",
            "--select: unknown rule 'remote_devices'. Did you mean 'remote-device'?",
        ),
        (["--ignore", "round-trip"], "", "only `jaxplace run` finds 'round-trip'"),
        (["missing.py"], "", "missing.py does not exist"),
        (["--diff", "--format", "json"], "", "cannot be combined"),
        ([], "exlude = []", "unknown setting 'exlude'. Did you mean 'exclude'?"),
        ([], "per-file-ignores = {a = ['sync-loop']}", "Did you mean 'sync-in-loop'?"),
        ([], "select = 'scope-lost'", "select must be a list of strings"),
        ([], "lint.select = []", "move the settings of [tool.jaxplace.lint]"),
        ([], "select = [", "pyproject.toml is not TOML"),
    ],
)
def test_a_mistake_in_the_settings_stops_the_run(args, settings, message, lint):
    result = lint(*args, files={"a.py": BAD, "pyproject.toml": f"[tool.jaxplace]\n{settings}"})
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_a_misspelt_suppression_is_pointed_out(lint):
    result = lint(files={"a.py": BAD[:-1] + "  # jaxplace: ignore[remote-devise]"})
    assert result.status == 1
    assert "a.py: line 3: unknown rule 'remote-devise'. Did you mean 'remote-device'?" in result.err


BAD_FILES = {
    "cannot parse it: invalid syntax at line 2": "x = 1\nx = = 2",
    "line 2 is not valid utf-8": b"x = 1\n'\xe9'",
    "UTF-16": BAD.encode("utf-16"),
    "unknown encoding: klingon": "# coding: klingon",
    "null bytes": "x = '\0'",
    "over the limit of 2.0 MiB": "x = 1\n" * 400_000,
    "too many nested parentheses": "(" * 10_000,
    "nested more than 500 levels": "import jax\nx = 1" + " + 1" * 600,
    "nested too deeply": "x = " + "-" * 100_000 + "1",
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_and_the_rest_are_checked(cause, lint):
    result = lint("--format", "json", files={"a.py": BAD_FILES[cause], "b.py": BAD})
    report = json.loads(result.out)
    assert (result.status, files_of(report["errors"]), files_of(report["findings"])) == (
        2,
        ["a.py"],
        ["b.py"],
    )
    assert result.err.startswith("jaxplace: error: a.py: not checked: ")
    assert cause in result.err


def test_what_cannot_be_read_is_named(lint, tmp_path):
    os.mkfifo(tmp_path / "pipe.py")
    (tmp_path / "dangling.py").symlink_to("nowhere")
    assert lint().err.splitlines() == [
        "jaxplace: error: dangling.py: not checked: No such file or directory.",
        "jaxplace: error: pipe.py: not checked: it is not a regular file.",
    ]


def test_a_fault_of_the_linter_is_not_a_pass(lint, monkeypatch):
    monkeypatch.setitem(rules.CHECKS, "scope-lost", lambda module: 1 / 0)
    result = lint(files={"a.py": BAD})
    assert result.status == 2
    assert "a.py: not checked: jaxplace failed with ZeroDivisionError" in result.err


def test_long_chains_of_values_are_followed_only_so_far(findings):
    chain = "".join(f"    x{n + 1} = x{n} + 1\n" for n in range(2000))
    source = f"import jax\nfor _ in xs:\n    x0 = jax.numpy.ones(2 ** 10 ** 10)\n{chain}    print(x2000)\n"
    assert findings(files={"a.py": source}) == []


def test_neither_jax_nor_the_code_is_imported_even_by_workers(script, tmp_path):
    for name in ("signal", "pickle", "jax", "numpy", *(f"module{n}" for n in range(100))):
        script(f"open('imported', 'w')\n{BAD}", f"{name}.py")
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONSAFEPATH"}
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("jaxplace"), "lint"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "104 findings in 104 files." in result.stdout
    assert "jaxplace._lint.check" in imported
    assert not imported & {"jax", "numpy"}
    assert not (tmp_path / "imported").exists()


def test_the_pre_commit_hook_runs(lint):
    (hook,) = yaml.safe_load((support.ROOT / ".pre-commit-hooks.yaml").read_text())
    program, command, *flags = shlex.split(hook["entry"])
    files = {"a.py": BAD, "old.py": BAD, "pyproject.toml": '[tool.jaxplace]\nexclude = ["old.py"]'}
    assert (program, command) == ("jaxplace", "lint")
    assert "1 finding in 1 file." in lint(*flags, "a.py", "old.py", files=files).out
