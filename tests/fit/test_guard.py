"""`fit` never changes the user's files."""

import importlib.util
import os
import shutil
import sqlite3
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from jaxplace._dry_run.guards.overlay import Overlay

from guarded import KERNEL, SYSTEMS, run_behind_guards
from support import command, fit, python


def contents(folder):
    def state(path):
        status = path.lstat()
        return path.is_file() and path.read_bytes(), status.st_mode, status.st_mtime_ns, status.st_ctime_ns

    return {path: state(path) for path in [folder, *folder.rglob("*")]}


def make_project(folder, source):
    (folder / "old").mkdir(parents=True)
    (folder / "old/a").write_text("abc")
    (folder / "target").write_text("kept")
    (folder / "config.txt").write_text("settings")
    (folder / "link").symlink_to("target")
    (folder / "program.py").write_text(source)
    database = sqlite3.connect(folder / "runs.db")
    database.executescript("create table runs (loss); insert into runs values (1)")
    database.close()
    return folder


def run_guarded(system, project):
    """Return what the project's program printed, and its changes. No file of the project's may change."""
    scratch = project.parent / "scratch"
    before = contents(project)
    printed = run_behind_guards(system, project / "program.py", scratch)
    assert contents(project) == before
    changes = Overlay(str(scratch)).changes()
    return printed, {os.path.relpath(c.path, project): (c.action, c.line) for c in changes}


def test_a_checkpointing_script_leaves_every_file_as_it_was(tmp_path):
    program = shutil.copy(Path(__file__).parent / "programs/checkpoints.py", tmp_path)
    assert "loaded [4.0, 4.0, 4.0, 4.0]" in python(program, cwd=tmp_path, env={"JAX_PLATFORMS": "cpu"}).stderr
    before = contents(tmp_path)
    process, result = fit(program)
    assert (result["fits"], contents(tmp_path)) == (True, before), process.stderr
    assert "loaded [7.0, 7.0, 7.0, 7.0]" in process.stderr
    listed = {
        (change["action"], os.path.relpath(change["path"], tmp_path)) for change in result["skipped_changes"]
    }
    written = [
        "orbax/5",
        "latest",
        "state.npz",
        "state.pickle",
        "state.msgpack",
        "state.safetensors",
        "samples",
    ]
    assert listed >= {("remove", "orbax/1"), *(("write", name) for name in written)}


def test_the_folder_for_the_trace_is_guarded_like_any_other(script, tmp_path):
    program = script("import jax, numpy\nnumpy.save('exp1/weights.npy', jax.numpy.ones(2**20))")
    command("run", "--simulate", "--output", "exp1", script("import jax", "first.py"), cwd=tmp_path)
    (tmp_path / "exp1/weights.npy").write_text("trained")
    _, result = fit(program, flags=["--output", "exp1"])
    assert (tmp_path / "exp1/weights.npy").read_text() == "trained"
    assert [Path(change["path"]).name for change in result["skipped_changes"]] == ["weights.npy"]
    assert "fits h100x1" in command("report", "exp1", cwd=tmp_path).stdout


OPERATIONS = """
import gzip, os, shutil, sqlite3, subprocess, sys, tempfile
from pathlib import Path

def attempt(action):
    try: print(action())
    except OSError as error: print(type(error).__name__)

attempt(lambda: open("old/a", "x"))
attempt(lambda: open("missing/a", "w"))
attempt(lambda: os.rmdir("old"))
attempt(lambda: os.mkdir("old"))
Path("link").write_text("through a link")
print(Path("target").read_text(), os.path.islink("link"))
os.rename("old", "moved")
with open("moved/a", "r+") as file: print(file.write("A"), file.name)
os.symlink("moved/a", "latest")
with open("latest", "a") as file: file.write("d")
print(os.readlink("latest"), Path("moved/a").read_text())
os.makedirs("old/again")
os.chdir("old/again")
print(Path("../../config.txt").read_text(), sorted(os.listdir("../..")), Path.cwd().parts[-2:])
os.chdir("../..")
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "t").write_text("t"); os.replace(Path(folder, "t"), "moved/t")
    shutil.move("config.txt", folder); Path(folder, "config.txt").write_text("changed")
with tempfile.NamedTemporaryFile(dir=".", delete=False) as file: file.write(b"atomic")
os.replace(file.name, "saved")
with open("moved/z", "wb") as file, gzip.GzipFile(fileobj=file) as packed: print(packed.write(b"packed"))
with tempfile.NamedTemporaryFile("w", dir=".") as named, tempfile.TemporaryFile(dir=".") as nameless:
    print(named.write("gone"), nameless.write(b"gone"))
with tempfile.TemporaryDirectory(dir=".") as folder: Path(folder, "t").touch()
for name in ("runs.db", "file:runs.db?mode=rw", ":memory:"):
    database = sqlite3.connect(name, uri=True)
    database.executescript("create table if not exists runs (loss); insert into runs values (2)")
    print(database.execute("select * from runs").fetchall())
subprocess.run([sys.executable, "-c", "open('by_child', 'w').write('c')"], check=True)
os.chmod("program.py", 0o600); os.utime("program.py", (1, 1))
print(oct(os.stat("program.py").st_mode), os.path.getmtime("program.py"))
Path("target").unlink()
attempt(lambda: open("target"))
attempt(lambda: [Path(name).read_text() for name in ("moved/a", "latest", "moved/t", "by_child", "saved")])
attempt(lambda: sorted((folder, sorted(files)) for folder, _, files in os.walk(".")))
"""


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_program_sees_its_changes_as_it_would_for_real(system, tmp_path):
    printed, changes = run_guarded(system, make_project(tmp_path / "dry", OPERATIONS))
    assert printed == python("program.py", cwd=make_project(tmp_path / "real", OPERATIONS)).stdout
    line = OPERATIONS.splitlines().index('os.replace(file.name, "saved")') + 1
    assert changes["saved"] == ("write", line)
    actions = {path: action for path, (action, _) in changes.items() if path != "program.py"}
    written = ["moved", "old", "latest", "saved", "runs.db", "by_child"]
    assert actions == dict.fromkeys(written, "write") | {"target": "remove", "config.txt": "remove"}


BY_OTHERS = """
import io, os, subprocess
io.FileIO("target", "w").write(b"native")
shell = "mkdir new && cp target new/copy && chmod 600 config.txt && touch runs.db && mv old older && rm link"
subprocess.run(shell, shell=True, check=True)
print(open("new/copy").read(), sorted(os.listdir()), oct(os.stat("config.txt").st_mode), os.listdir("older"))
"""


@pytest.mark.parametrize("system", KERNEL)
def test_the_kernel_takes_the_changes_of_native_code_and_other_programs(system, tmp_path):
    printed, changes = run_guarded(system, make_project(tmp_path / "dry", BY_OTHERS))
    assert printed == python("program.py", cwd=make_project(tmp_path / "real", BY_OTHERS)).stdout
    assert set(changes) == {"target", "new", "config.txt", "runs.db", "old", "older", "link"}


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a folder to another group")
def test_a_folder_that_an_unprivileged_overlay_cannot_copy_is_redirected(tmp_path):
    project = make_project(tmp_path / "dry", "open('old/a', 'a').write('d')\nprint(open('old/a').read())")
    os.chown(project / "old", 0, 4321)
    assert run_guarded("unprivileged", project) == ("abcd\n", {"old/a": ("write", 1)})


@pytest.mark.parametrize("system", ["landlock", "python"])
def test_what_cannot_be_redirected_is_refused(system, tmp_path):
    source = "import io\ntry: io.FileIO('target', 'w')\nexcept PermissionError as error: print(repr(error))\n"
    if system == "landlock":
        source += "import subprocess\nassert subprocess.run(['rm', '-f', 'target']).returncode"
    printed, _ = run_guarded(system, make_project(tmp_path / "dry", source))
    assert printed.startswith("RefusedWrite(")
    assert "--allow-writes" in printed


@pytest.fixture
def shared_memory():
    """A folder and a segment in /dev/shm, which are there before the program."""
    if sys.platform != "linux":
        pytest.skip("Only Linux keeps shared memory in files")
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as name,
        tempfile.NamedTemporaryFile(dir="/dev/shm") as file,
    ):
        Path(name, "weights").write_text("trained")
        Path(name, "old").write_text("checkpoint")
        Path(file.name).write_text("data")
        yield Path(name), Path(file.name)


IN_SHARED_MEMORY = """
import multiprocessing, os, sys
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

folder, segment = Path({!r}), Path({!r})
(folder / "weights").write_text("zeros"), (folder / "old").unlink(), (folder / "new").write_text("zeros")
attached = SharedMemory(segment.name)  # Its tracker would remove it at the end.
attached.buf[0] = ord("D")
print(sorted(os.listdir(folder)), (folder / "weights").read_text(), segment.read_text())

context = multiprocessing.get_context("fork")
fresh, count, queue = SharedMemory(create=True, size=1), context.Value("i", 1), context.Queue()
def work():
    again = SharedMemory(fresh.name)
    again.buf[0], count.value = 7, 2
    queue.put("done")
context.Process(target=work).start()
print(queue.get(), fresh.buf[0], count.value)
fresh.unlink()
"""


@pytest.mark.parametrize("system", SYSTEMS)
def test_shared_memory_keeps_what_was_there_and_serves_workers(system, shared_memory, tmp_path):
    folder, segment = shared_memory
    source = IN_SHARED_MEMORY.format(str(folder), str(segment))
    if system in KERNEL:
        source += "assert not os.system(f'rm -r {folder} {segment}')"
    before = contents(folder)
    printed, changes = run_guarded(system, make_project(tmp_path / "dry", source))
    assert printed == "['new', 'weights'] zeros Data\ndone 7 2\n"
    assert (contents(folder), segment.read_text()) == (before, "data")
    changed = {folder.name} if system in KERNEL else {"weights", "old", "new"}
    assert {Path(path).name for path in changes} == {segment.name, *changed}


@pytest.mark.parametrize("system", ["unprivileged", "landlock"])
def test_the_temporary_folder_may_be_in_shared_memory(system, shared_memory, script):
    folder, _ = shared_memory
    program = script(f"import os, tempfile\nos.remove('{folder}/old')\nprint(tempfile.mkdtemp())")
    assert Path(run_behind_guards(system, program, folder / "scratch").strip()).is_dir()
    assert (folder / "old").exists()


LOADERS = {
    "grain": """
        import grain, numpy as np
        from absl import flags
        flags.FLAGS.mark_as_parsed()
        rows = grain.MapDataset.range(4).map(lambda i: np.full(2**20, i)).to_iter_dataset()
        batches = rows.mp_prefetch(grain.MultiprocessingOptions(1))
    """,
    "torch": """
        import torch
        batches = torch.utils.data.DataLoader(torch.arange(4.0).repeat(2**20, 1).T, None, num_workers=1)
    """,
}


@pytest.mark.integration
@pytest.mark.parametrize("system", ["unprivileged", "landlock"])
@pytest.mark.parametrize("library", LOADERS)
def test_loaders_get_new_shared_memory(library, system):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    source = textwrap.dedent(LOADERS[library]) + "print([int(batch[-1]) for batch in batches])"
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long a path for a socket.
        assert run_guarded(system, make_project(Path(folder, "dry"), source)) == ("[0, 1, 2, 3]\n", {})


@pytest.mark.integration
def test_a_socket_fits_in_a_temporary_folder_as_long_as_that_of_macos(script):
    program = script("import multiprocessing.connection as c, jax\nc.Listener()\njax.numpy.ones(2**20)")
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="t" * 35) as folder:
        process, result = fit(program, env={"TMPDIR": folder})
    assert (len(folder), result["fits"]) == (48, True), process.stderr


@pytest.mark.parametrize("system", ["unprivileged", "python"])
def test_data_sets_are_not_copied_and_zeros_take_no_room(system, tmp_path):
    source = """
import numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
tokens = np.memmap("tokens.bin", np.uint16, offset=2)
tokens[1] = 7
tokens.flush()
print(tokens[:2], tokens.shape, type(tokens).__name__)
np.save("zeros.npy", np.zeros(2**23))
writer = ArrayRecordWriter("records", "group_size:1")
writer.write(b"one"), writer.close()
print(ArrayRecordReader("records").read())
"""
    pytest.importorskip("array_record")
    project = make_project(tmp_path / "dry", source)
    with (project / "tokens.bin").open("wb") as file:
        file.write(bytes([0, 0, 5, 0]))
        file.truncate(2**26)
    printed, changes = run_guarded(system, project)
    assert printed == f"[5 7] ({2**25 - 1},) memmap\nb'one'\n"
    assert set(changes) == {"zeros.npy", "records"}
    kept = [Path(folder, name) for folder, _, names in os.walk(tmp_path / "scratch") for name in names]
    assert sum(path.lstat().st_blocks for path in kept) * 512 < 2**22


def test_a_guard_that_cannot_start_stops_the_program(tmp_path):
    folders = [str(tmp_path / "missing")]
    program = f"from jaxplace._dry_run.guards import guard\nguard.inherit(({folders!r}, True))\nprint('ran')"
    process = python("-c", program, check=False)
    assert (process.returncode, process.stdout, "--allow-writes" in process.stderr) == (2, "", True)


@pytest.mark.integration
@pytest.mark.parametrize("system", ["unprivileged", "landlock"])
def test_libraries_that_write_in_native_code(system, tmp_path):
    source = (Path(__file__).parent / "programs/checkpoints.py").read_text()
    if importlib.util.find_spec("pyarrow"):
        source += (
            "import pyarrow, pyarrow.parquet as pq\npq.write_table(pyarrow.table({'a': [1]}), 'a.parquet')\n"
        )
        source += "assert pq.read_table('a.parquet').num_rows == 1\n"
    source = f"import os\nos.environ['JAX_PLATFORMS'] = 'cpu'\n{source}"
    _, changes = run_guarded(system, make_project(tmp_path / "dry", source))
    assert {"orbax", "latest", "state.safetensors"} <= set(changes)


def test_large_files_are_spared_whatever_is_imported_first(tmp_path):
    source = "from safetensors import safe_open\nprint(safe_open.__globals__['__name__'])"
    assert (
        run_guarded("python", make_project(tmp_path / "dry", source))[0] == "jaxplace._dry_run.data.weights\n"
    )


def test_allow_writes_lifts_the_guard(script, tmp_path):
    fit(script("open('kept', 'w').write('written')"), flags=["--allow-writes"])
    assert (tmp_path / "kept").read_text() == "written"


@pytest.mark.integration
def test_keras_saves_into_the_overlay_too(script, tmp_path):
    program = script("""
        import keras, numpy as np
        model = keras.Sequential([keras.Input((1024,)), keras.layers.Dense(1024)])
        model.compile("sgd", "mse")
        model.fit(np.ones((64, 1024)), np.ones((64, 1024)), verbose=0)
        model.save_weights("model.weights.h5"), model.save("model.keras")
        model.load_weights("model.weights.h5")
    """)
    process, result = fit(program, env={"KERAS_BACKEND": "jax"})
    assert (result["fits"], list(tmp_path.iterdir())) == (True, [program]), process.stderr
