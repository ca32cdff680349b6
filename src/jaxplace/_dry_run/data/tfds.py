"""Serves declared splits through TensorFlow Datasets' own builders, and reads a builder's features."""

import dataclasses
import sys
from typing import TYPE_CHECKING, Any

from jaxplace._dry_run.data.declared import Function
from jaxplace._runtime import patches
from jaxplace._runtime.patches import Patch

if TYPE_CHECKING:
    from jaxplace._dry_run.data.sequences import Rows, Splits

FUNCTIONS = tuple(f"tensorflow_datasets.{name}" for name in ("load", "builder", "data_source"))

_declared: list["Splits"] = []  # At most one: the splits of the latest call.


def serve(splits: "Splits") -> None:
    """Have every builder pass for one that has prepared these splits."""
    _declared[:] = [splits]
    _install()


@patches.once
def _install() -> None:
    library = sys.modules["tensorflow_datasets"]
    builder = library.core.DatasetBuilder

    def splits(info: Any) -> object:
        known = _declared[0].items()
        infos = [library.core.SplitInfo(name, [len(rows)], 0) for name, rows in known]
        return library.core.SplitDict(infos)

    def wrap_as_numpy(original: Function) -> Function:
        return lambda data: data if _is_declared(data) else original(data)

    vars(library).setdefault("as_numpy", library.as_numpy)  # The module loads it lazily.
    patches.apply(
        [
            Patch(library.core.DatasetInfo, "splits", lambda _: property(splits)),
            Patch(builder, "download_and_prepare", lambda _: lambda *args, **kwargs: None),
            Patch(builder, "as_dataset", lambda _: _as_dataset),
            Patch(builder, "as_data_source", lambda _: _as_dataset),
            Patch(library, "as_numpy", wrap_as_numpy),
        ]
    )


def _is_declared(data: Any) -> bool:
    import jax

    return all(type(leaf).__module__.startswith("jaxplace.") for leaf in jax.tree.leaves(data))


def _as_dataset(builder: Any, split: object = None, **options: Any) -> object:
    import jax

    def prepare(rows: "Rows") -> object:
        item = dict(rows.item)
        for key, decoder in (options.get("decoders") or {}).items():
            if type(decoder).__name__ == "SkipDecoding":  # The program decodes the JPEG itself.
                item[key] = builder.info.features[key].encode_example(rows.maker.make(item[key]).plain)
        if options.get("as_supervised"):
            rows = dataclasses.replace(rows, item=jax.tree.map(item.get, builder.info.supervised_keys))
        else:
            rows = dataclasses.replace(rows, item=item)
        size = options.get("batch_size")
        if size == -1:
            return rows.batch(len(rows))[0]
        return rows.batch(size) if size else rows

    return jax.tree.map(prepare, _declared[0].select_split(split or {name: name for name in _declared[0]}))
