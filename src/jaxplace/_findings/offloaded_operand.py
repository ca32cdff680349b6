"""Explains a crash from computing with an array in pinned host memory."""

from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule, crashes
from jaxplace._model.events import Crash
from jaxplace._model.findings import Related
from jaxplace._model.recording import Recording

_INDEXING = {"gather", "dynamic_slice"}
_REMEDY_FOR_A_TABLE = (
    'Keep a table that is only looked up on the CPU, with `jaxplace.put(table, "cpu")`. Index it inside '
    '`jaxplace.on("cpu")`, and move the rows with `jaxplace.put(rows, "accelerator")`. Or bring all of it '
    'back first, with `jaxplace.put(table, "device")`.'
)


def detect(recording: Recording) -> Iterator[Evidence]:
    for crash in crashes(recording, Crash.MIXED_MEMORY):
        is_indexed = crash.detail in _INDEXING
        use = "indexed from" if is_indexed else f"given to `{crash.detail}` with one in"
        made = (
            Related.at(operand.made_at, "one of its shape was put there by")
            for operand in crash.operands
            if operand.made_at.file
        )
        message = f"An array in pinned_host memory was {use} the accelerator's memory."
        yield Evidence(
            crash.site, message, related=tuple(made), remedy=_REMEDY_FOR_A_TABLE if is_indexed else ""
        )


RULE = Rule(
    name="offloaded-operand",
    summary="The program died of indexing, or computing with, an array in `pinned_host` memory.",
    why="`pinned_host` parks an array. An operation needs all its operands in one kind of memory, and "
    "indices and other new arrays are made in the accelerator's.",
    remedy='Bring it back first: `jaxplace.put(x, "device")`, or inside `jax.jit`, '
    "`jax.device_put(x, jax.memory.Space.Device)`.",
    bad='table = jaxplace.put(np.ones((64, 8)), "pinned_host")\nrows = table[np.array([3, 5])]',
    good='table = jaxplace.put(np.ones((64, 8)), "cpu")\nwith jaxplace.on("cpu"):\n'
    '    rows = table[np.array([3, 5])]\nrows = jaxplace.put(rows, "accelerator")',
    detect=detect,
    rank=1,
)
