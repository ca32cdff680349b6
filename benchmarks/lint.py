"""The linter on real packages: its speed beside jaxlint's, its precision, and its fixes.

The first run downloads the packages, without their dependencies, and jaxlint into `build/lint/`.
Nothing of the corpus is imported or run.
"""

import csv
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

from measure import Row, show

HERE = Path(__file__).parent
CACHE = HERE.parent / "build" / "lint"
CORPUS = (HERE / "lint_corpus.txt").read_text().split()
HELD_OUT = (HERE / "lint_held_out.txt").read_text().split()  # Never tune a rule on these.
JAXLINT = "jaxlint==0.1.0a1"

# jaxlint's command stops at the first file that crashes it, so its library gets one file at a time.
# It also gets one process for each core, and skips its docstring checks: all to its advantage.
JAXLINT_DRIVER = """
import sys, warnings
from pathlib import Path
from jaxlint.core.config import LintConfig
from jaxlint.core.runner import run_checks
warnings.simplefilter("ignore")
crashes = 0
for path in sorted(Path(sys.argv[1]).rglob("*.py"))[int(sys.argv[2]) :: 2]:
    try:
        run_checks([path], cfg=LintConfig(), doc=False, jobs=1)
    except Exception:
        crashes += 1
print(crashes)
"""

ONE_STEP = """
@jax.jit
def step{n}(state): ...
state = jnp.zeros(shape, device=jax.devices("cpu")[0])
for _ in range(100):
    state, loss = step{n}(state)
    print(loss)
"""


def fetch(requirements, *flags):
    folder = CACHE / hashlib.sha256(repr((requirements, sys.version_info[:2])).encode()).hexdigest()[:12]
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as partial:
            target = Path(partial, "packages")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary", ":all:"]
            subprocess.run([*pip, *flags, "--target", target, *requirements], check=True)
            target.rename(folder)
    return folder


def lint(folder, *flags):
    command = [sys.executable, "-P", "-m", "jaxplace", "lint", "--format", "json", *flags]
    return json.loads(subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout)


def jaxlint(installed, folder):
    """Returns the number of files on which it crashed."""
    command, env = [sys.executable, "-c", JAXLINT_DRIVER, folder], os.environ | {"PYTHONPATH": str(installed)}
    halves = [subprocess.Popen([*command, half], env=env, stdout=subprocess.PIPE) for half in "01"]
    return sum(int(half.communicate()[0]) for half in halves)


def count_lines(files):
    return sum(path.read_bytes().count(b"\n") for path in files)


def timed(function, *args):
    """One run is enough: each takes seconds, and the files are in the page cache by then."""
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def speed(corpus):
    installed, lines = fetch([JAXLINT]), count_lines(corpus.rglob("*.py"))
    cpu = os.times().children_user + os.times().children_system
    ours, _ = timed(lint, corpus)
    cpu = os.times().children_user + os.times().children_system - cpu
    theirs, crashes = timed(jaxlint, installed, corpus)
    detail = f"{lines:,} lines of {len(CORPUS)} packages in {ours:.1f} s on two cores ({cpu:.1f} s of CPU)"
    yield Row("`lint`, lines a second", lines / ours, detail, at_least=100_000)
    detail = f"{JAXLINT} took {theirs:.1f} s for its own rules, and crashed on {crashes:,} files"
    yield Row("`lint`, speed over jaxlint's", theirs / ours, detail)


def scaling(corpus, scratch):
    files = sorted(corpus.rglob("*.py"))[::10]
    for copy in range(10):
        for path in files:
            target = scratch / "files" / str(copy) / path.relative_to(corpus)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    for steps in (1000, 10_000):
        program = "import jax, jax.numpy as jnp" + "".join(ONE_STEP.format(n=n) for n in range(steps))
        (scratch / str(steps)).mkdir()
        (scratch / str(steps) / "program.py").write_text(program)
    sizes = {
        "as many files": (scratch / "files" / "0", scratch / "files"),
        "as long a file, full of findings": (scratch / "1000", scratch / "10000"),
    }
    for what, folders in sizes.items():
        small, large = (timed(lint, folder)[0] for folder in folders)
        detail = f"{large:.1f} s for {count_lines(folders[1].rglob('*.py')):,} lines, against {small:.1f} s"
        yield Row(f"`lint`, time for ten times {what}", large / small, detail, at_most=12)


def precision(corpus):
    with (HERE / "lint_labels.tsv").open() as file:
        labels = {(r["rule"], r["place"]): r["fix"] == "yes" for r in csv.DictReader(file, delimiter="\t")}
    found = [(finding["rule"], place(finding)) for finding in lint(corpus)["findings"]]
    for rule, total in sorted(Counter(rule for rule, _ in found).items()):
        verdicts = [labels[key] for key in found if key[0] == rule and key in labels]
        assert len(verdicts) >= min(total, 30), f"{rule} has new findings: label them in lint_labels.tsv"
        detail = f"{sum(verdicts)} of {len(verdicts)} model-labelled, out of {total}"
        yield Row(f"`{rule}`, share worth fixing", sum(verdicts) / len(verdicts), detail, at_least=0.85)


def place(finding):
    cell = f"cell {finding['cell']}:" if finding["cell"] else ""
    return f"{finding['file']}:{cell}{finding['line']}:{finding['column']}"


def fixes(corpus, scratch):
    copy = shutil.copytree(corpus, scratch / "fixed")
    report = lint(copy, "--fix", "--unsafe-fixes")
    sources = [path for path in copy.rglob("*") if path.suffix in (".py", ".ipynb")]
    once = {path: path.read_bytes() for path in sources}
    changed = [path for path in sources if once[path] != (corpus / path.relative_to(copy)).read_bytes()]
    lint(copy, "--fix", "--unsafe-fixes", *changed)
    faults = sum(error["message"].startswith("not fixed") for error in report["errors"])
    faults += sum(path.read_bytes() != once[path] for path in sources)
    faults += sum(not compiles(path) for path in changed)
    detail = f"{report['fixed']} fixes in {len(changed)} files"
    yield Row("`lint --fix --unsafe-fixes`, files that break or change again", faults, detail, at_most=0)


def compiles(path):
    try:
        with warnings.catch_warnings(action="ignore"):
            json.loads(path.read_bytes()) if path.suffix == ".ipynb" else compile(
                path.read_bytes(), path, "exec"
            )
    except (SyntaxError, ValueError):
        return False
    return True


def rows():
    flags = "--no-deps", "--no-compile", "--ignore-requires-python"
    corpus = fetch(CORPUS, *flags)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        with tempfile.TemporaryDirectory() as scratch:
            yield from speed(corpus)
            yield from scaling(corpus, Path(scratch))
            yield from precision(fetch(HELD_OUT, *flags))
            yield from fixes(corpus, Path(scratch))
    finally:
        os.sched_setaffinity(0, cores)


if __name__ == "__main__":
    show(rows())
