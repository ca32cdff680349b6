"""A trace on disk: a folder with one file for each process."""

import contextlib
import os
import socket
import time
from pathlib import Path

from jaxplace._errors import TraceError
from jaxplace._model.recording import Process, Recording
from jaxplace._trace import answers, records

SUFFIX = ".jaxplace.jsonl"
_REWRITING = ".new"
_SILENT_FOR = 60  # Seconds without a write, after which a process on another host is taken to be dead.
# The variable with the rank, and those that name the job. `mpirun` inside Slurm leaves Slurm's rank behind,
# the same in every process, so it comes first.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID")),
    ("PMI_RANK", ("PMI_KVSNAME", "SLURM_JOB_ID", "SLURM_STEP_ID")),
    ("SLURM_PROCID", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
    ("JOB_COMPLETION_INDEX", ()),
    ("TPU_WORKER_ID", ()),
)


def new_run() -> str:
    """Return a name for a new run, which starts the names of its files."""
    return os.urandom(6).hex()


def launcher() -> tuple[str, int | None]:
    """Return the job and the rank that a launcher such as Slurm has put in the environment."""
    for rank, names in _LAUNCHERS:
        if os.environ.get(rank, "").isdecimal():
            return ".".join([rank, *(os.environ.get(name, "") for name in names)]), int(os.environ[rank])
    return "", None


def load(folder: str | os.PathLike[str], run: str | None = None) -> Recording:
    """Load the latest job in `folder`, or the processes of one `run`. Opening a trace runs no code."""
    folder = Path(folder)
    if not folder.exists():
        raise TraceError(f"{folder} does not exist. Record a trace with `jaxplace run --output DIR ...`.")
    paths = [folder] if folder.is_file() else sorted(folder.glob(f"{run or ''}*{SUFFIX}"))
    if not paths and run is None:
        raise TraceError(f"{folder} is not a jaxplace trace: it has no *{SUFFIX} file.")
    files = {path: _load_file(path) for path in paths}
    chosen = _latest_job(list(files.values()))
    processes = [process for process in files.values() if process.run in chosen]
    started = min((process.started for process in processes if process.started), default=0.0)
    for process in processes:  # One that was cut off before its first record.
        process.started = process.started or started
    others = [path for path, process in files.items() if process.run not in chosen and not process.worker]
    notes = [
        f"An earlier, unrelated run in this folder is left out. See it with `jaxplace report {path}`."
        for path in others[:3]
    ]
    return Recording(sorted(processes, key=lambda p: (p.worker, p.rank or 0, p.started)), notes)


def _latest_job(processes: list[Process]) -> set[str]:
    """Return the runs of the latest job. Under a launcher, each process of a job is a run of its own."""
    latest = max(processes, key=lambda process: (not process.worker, process.started), default=Process())
    peers = [
        p for p in processes if None not in (latest.rank, p.rank) and p.job == latest.job and not p.worker
    ]
    last_start = {peer.rank: peer.started for peer in sorted(peers, key=lambda peer: peer.started)}
    # One that had ended before another began with its rank was an earlier try.
    return {latest.run, *(p.run for p in peers if max(p.started, p.updated) >= last_start[p.rank])}


def workers_of(folder: Path, parent: Process) -> list[Process]:
    """Load the other processes of `parent`'s run, earliest first."""
    if not folder.exists():
        return []
    names = [name for name in os.listdir(folder) if name.startswith(parent.run) and name.endswith(SUFFIX)]
    paths = [folder / name for name in names if not name.startswith(_prefix(parent))]
    return sorted(map(_load_file, paths), key=lambda process: process.started)


def note_exit(folder: Path, run: str, pid: int, status: int) -> None:
    """Append a process's exit status, which only its parent knows, to its file."""
    for path in folder.glob(f"{_prefix(Process(run, pid=pid))}*{SUFFIX}"):
        # If the disk is full, the trace is marked as incomplete already.
        with contextlib.suppress(OSError), path.open("ab") as file:
            file.write(b"\n" + records.encode([{"record": "exit", "status": status}]))


def _prefix(process: Process) -> str:
    return f"{process.run}-{process.pid}-"


def _load_file(path: Path) -> Process:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        version = records.version_of(file.readline(4096), str(path))
        process = records.decode((line for line in file if line.strip()), path.name, version)
    process.run = process.run or path.name.partition("-")[0]  # Its first record may be lost.
    return process


def prepare(folder: Path) -> None:
    """Make `folder` ready for a new run: clear an earlier one, but spare the other processes of this job."""
    if folder.exists() and not folder.is_dir():
        raise TraceError(f"{folder} is a file. Choose a new or empty folder for the trace.")
    folder.mkdir(parents=True, exist_ok=True)
    names = [name for name in os.listdir(folder) if not name.startswith(".")]
    if names and not any(name.endswith((SUFFIX, SUFFIX + _REWRITING, answers.NAME)) for name in names):
        raise TraceError(
            f"{folder} exists and is not a jaxplace trace, so it was left alone. "
            "Choose a new or empty folder."
        )
    (folder / answers.NAME).unlink(missing_ok=True)
    found = {}
    for path in (folder / name for name in names if name.endswith(SUFFIX)):
        with contextlib.suppress(FileNotFoundError):  # Another process of the job is clearing up too.
            found[path] = _load_file(path)
    current = {process.run for process in found.values() if not process.worker and _is_peer(process)}
    for path, process in found.items():
        if process.run not in current and (process.started or time.time() - _modified(path) > _SILENT_FOR):
            path.unlink(missing_ok=True)


def _modified(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else 0.0


def _is_peer(process: Process) -> bool:
    """Return whether `process` belongs to this job or is still running, so that its file must stay."""
    job, rank = launcher()
    is_named = bool(job.partition(".")[2].strip("."))  # If not, a run with our rank was an earlier job's.
    if job and process.job == job and (is_named or process.rank != rank):
        return True
    return is_running(process)


def is_running(process: Process) -> bool:
    """Return whether `process` is alive. One on another host is, if it wrote lately."""
    if process.complete or process.status or process.pid <= 0:
        return False
    if process.host != socket.gethostname() or os.name != "posix":
        return time.time() - process.updated < _SILENT_FOR
    try:
        os.kill(process.pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


class Journal:
    """One process's file. Changes are appended, and the file is rewritten once it is mostly outdated."""

    def __init__(self, folder: Path, process: Process) -> None:
        self._path = folder / f"{_prefix(process)}{os.urandom(2).hex()}{SUFFIX}"
        self._size = 0
        self._limit = 0  # The size at which it is rewritten.

    @property
    def wants_rewrite(self) -> bool:
        """Whether the next write should be a `rewrite`."""
        return self._size >= self._limit

    def append(self, changes: list[records.Record]) -> None:
        """Append `changes` to the file."""
        data = records.encode(changes)
        limit = self._limit
        self._limit = 0  # If the write fails it may leave half a record, so the next must be a rewrite.
        with self._path.open("ab") as file:
            file.write(data)
        self._size += len(data)
        self._limit = limit

    def rewrite(self, everything: list[records.Record]) -> None:
        """Replace the file with `everything`, atomically."""
        data = records.encode([records.HEADER, *everything])
        draft = Path(f"{self._path}{_REWRITING}")
        try:
            draft.write_bytes(data)
            draft.replace(self._path)
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        self._size = len(data)
        self._limit = 2 * len(data) + 2**18
