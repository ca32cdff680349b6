"""Every ordinary way of writing works under the `fit` command itself, and changes no file."""

import os
import sqlite3

import pytest

from support import fit

PROGRAM = """
import os, sqlite3, subprocess, tempfile
from pathlib import Path
import jax.numpy as jnp, numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

jnp.ones(8).sum()
with tempfile.NamedTemporaryFile(dir=".") as file:
    file.write(b"gone")
database = sqlite3.connect("runs.db")
database.executescript("insert into runs values (2)")
assert database.execute("select * from runs").fetchall() == [(1,), (2,)]
writer = ArrayRecordWriter("records", "group_size:1")
writer.write(b"one"), writer.close()
assert ArrayRecordReader("records").read() == b"one"
Path("link").write_text("through a link")
assert Path("target").read_text() == "through a link"
np.memmap("target", np.uint8)[0] = 0
os.makedirs("new/deep"), os.chdir("new/deep")
assert Path("../../config.txt").read_text() == "settings"
shell = "cd ../.. && mkdir made && cp config.txt made && chmod 600 config.txt && touch runs.db"
subprocess.run(shell, shell=True, check=True)
assert os.listdir("../../made") == ["config.txt"]
"""


def state(folder):
    """Return the bytes, mode and times of everything in `folder`."""
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        found[path] = path.is_file() and path.read_bytes(), status.st_mode, status.st_mtime_ns
    return found


@pytest.mark.integration
def test_no_way_of_writing_crashes_a_dry_run_or_changes_a_file(script, tmp_path):
    pytest.importorskip("array_record")
    if os.system("unshare --user --map-root-user --mount true 2> /dev/null"):
        pytest.skip("This system allows no private mount namespace")
    program = script(PROGRAM)
    (tmp_path / "config.txt").write_text("settings")
    (tmp_path / "target").write_text("kept")
    (tmp_path / "link").symlink_to("target")
    database = sqlite3.connect(tmp_path / "runs.db")
    database.executescript("create table runs (loss); insert into runs values (1)")
    database.close()
    before = state(tmp_path)
    process, result = fit(program)
    assert (result["fits"], state(tmp_path)) == (True, before), process.stderr
    changed = {os.path.relpath(change["path"], tmp_path) for change in result["skipped_changes"]}
    assert changed == {"runs.db", "records", "target", "new", "made", "config.txt"}
