"""`fit --diff` and `--fix`, from the command line to the file."""

import subprocess
import time

import pytest
from fixes.cases import case_of, proposals

from jaxplace._model.causes import MAPPED_AXIS
from jaxplace._source.source import SourceError

from support import command, fit, python, start_python

DISTANCES = '''\
"""Mean distance to the neighbours, à la Müller."""
import sys
from jax import numpy, vmap

points = numpy.linspace(0, 1, 50 if "tiny" in sys.argv else 100_000)

def spread(point):
\treturn numpy.cumsum(abs(points - point)).max()  #2

print(f"{vmap(spread)(points).mean():.3f}")  #1
'''


@pytest.mark.integration
def test_the_patch_applies_and_fits_and_then_nothing_is_left_to_change(tmp_path):
    path = tmp_path / "my distances.py"
    original = DISTANCES.replace("\n", "\r\n").encode("utf-8-sig")
    path.write_bytes(original)
    before = python(path, "tiny").stdout

    with open(tmp_path / "fit.patch", "wb") as patch:
        arguments = ["-m", "jaxplace", "fit", "--as", "l4", "--diff", path.name]
        with start_python(*arguments, cwd=tmp_path, stdout=patch) as process:
            report = process.communicate()[1]
    assert (process.returncode, path.read_bytes()) == (1, original)
    assert "does not fit l4x1" in report
    assert "With the patch: fits" in report

    subprocess.run(["git", "apply", "--whitespace=nowarn", "fit.patch"], cwd=tmp_path, check=True)
    fixed = path.read_bytes()
    assert fixed.startswith(original.partition(b"\r\n")[0])
    assert b"vmap\r\nimport jax\r\n" in fixed
    assert fixed.count(b"\n") == fixed.count(b"\r\n") == original.count(b"\n") + 1
    assert python(path, "tiny").stdout == before

    process, result = fit(path, flags=["--fix", "--unsafe-fixes"], hardware="l4")
    assert (process.returncode, result["fixes"], result["patch"]["trials"]) == (0, [], 0)
    assert path.read_bytes() == fixed


@pytest.mark.integration
def test_plain_fit_lists_the_fix_untried_and_fix_writes_it_in_the_files_own_encoding(tmp_path):
    path = tmp_path / "distances.py"
    original = f"# coding: latin-1\n{DISTANCES}".encode("latin-1")
    path.write_bytes(original)
    path.chmod(0o751)
    _, result = fit(path, hardware="l4")
    assert [(fix["fix"], fix["tried"], fix["peak_bytes"]) for fix in result["fixes"] if fix["diff"]] == [
        ("chunk", False, None)
    ]
    assert (result["patch"], path.read_bytes()) == (None, original)

    process, result = fit(path, flags=["--fix"], hardware="l4")
    (fix,) = result["fixes"]
    assert (process.returncode, fix["tried"], fix["applied"]) == (0, True, True)
    assert fix["peak_bytes"] == result["peak_bytes"] < result["limit_bytes"]
    assert "lax.map(spread, points, batch_size=" in path.read_text("latin-1").splitlines()[fix["line"] - 1]
    assert "Müller".encode("latin-1") in path.read_bytes()
    assert path.stat().st_mode & 0o777 == 0o751


@pytest.mark.parametrize("when", ["during the first dry run", "during the search"])
def test_a_file_that_changed_meanwhile_is_not_written(when, tmp_path):
    path = tmp_path / "distances.py"
    started = time.time() + (-60 if when == "during the first dry run" else 60)
    path.write_text(DISTANCES)
    case = case_of(path, MAPPED_AXIS)
    files = case.project.apply(proposals(case, "chunk")[0].variants[0].changes)
    if when == "during the search":
        path.write_text(DISTANCES + "# A new thought.\n")
    saved = path.read_bytes()
    with pytest.raises(SourceError, match="changed while the fixes were being tried"):
        case.project.write(files, since=started)
    assert path.read_bytes() == saved


@pytest.mark.integration
def test_an_advised_batch_was_tried_and_divides_over_the_devices(script):
    path = script("""
        import sys, jax, jax.numpy as jnp
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
        batch = jax.jit(lambda: jnp.ones((int(sys.argv[2]), 2**16, 2**12)), out_shardings=rows)()
        infer = jax.jit(lambda batch: batch.mean())
        for _ in range(5):
            infer(batch)
    """)
    _, result = fit(path, "--batch", "160", flags=["--diff"], hardware="l4x4")
    (fix,) = (fix for fix in result["fixes"] if fix["fix"] == "smaller-batch")
    size = int(fix["message"].partition("--batch ")[2].partition("`")[0])
    assert (fix["tried"], size % 4) == (True, 0)
    # A row is 1 GiB.
    assert 0.6 * result["limit_bytes"] < size // 4 * 2**30 <= fix["peak_bytes"] < result["limit_bytes"]


@pytest.mark.integration
def test_when_nothing_fits_it_names_hardware_that_does(script):
    path = script("import jax.numpy as jnp\ntable = jnp.ones((30, 2**28))")
    process = command("fit", "--as", "l4", "--fix", path, check=False)
    assert process.returncode == 1
    cheapest = process.stdout.partition("that it fits with as many devices is ")[2].partition(".\n")[0]
    assert fit(path, hardware=cheapest)[1]["fits"]
