"""Fills in the shapes of a suggested declaration, from what is known of libraries and common data sets."""

import re
import sys
from collections.abc import Mapping
from typing import Any

# TensorFlow Datasets has each data set's features in its code, but downloads the sizes of its splits.
# These are from the data sets' own papers.
_MNIST = {"train": 60_000, "test": 10_000}
_CIFAR = {"train": 50_000, "test": 10_000}
_SPLITS = {
    **dict.fromkeys(("mnist", "fashion_mnist", "kmnist"), _MNIST),
    **dict.fromkeys(("cifar10", "cifar100"), _CIFAR),
    "imagenet2012": {"train": 1_281_167, "validation": 50_000, "test": 100_000},
}
_IMAGES = {"mnist": "28,28", "fashion_mnist": "28,28", "cifar10": "32,32,3", "cifar100": "32,32,3"}
_ANY_SIDE = 256  # For an image whose size varies. A program has to resize those to batch them.
# As tiktoken's `n_vocab` gives them.
_VOCABULARIES = {"gpt2": 50_257, "r50k_base": 50_257, "p50k_base": 50_281}
_VOCABULARIES |= {"cl100k_base": 100_277, "o200k_base": 200_019}
_COLUMNS = {
    **dict.fromkeys(("text", "sentence", "content"), "str[LENGTH]"),
    **dict.fromkeys(("image", "img"), "uint8[SHAPE]"),
    **dict.fromkeys(("label", "fine_label"), "int64[]"),
}
_TARGETS = ("args", "target", "item", "items", "like")  # What checkpoints' readers call the tree to fill.


def of_builder(builder: Any) -> str:
    """Return the splits of a TensorFlow Datasets builder."""
    item = _of_features(builder.info.features.get_tensor_info())
    if "image" in builder.info.features:  # Any text is then a name, whose length does not matter.
        item = item.replace("str[LENGTH]", "str[32]")
    return _splits(_SPLITS.get(builder.name, {"train": "N"}), item)


def _of_features(info: Any) -> str:
    if isinstance(info, Mapping):
        return _braced({key: _of_features(each) for key, each in info.items()})
    dtype = sys.modules["numpy"].dtype(info.np_dtype).name
    if dtype in ("str", "object"):
        return "str[LENGTH]"
    unknown = _ANY_SIDE if len(info.shape) == 3 else "N"
    return f"{dtype}[{','.join(str(size or unknown) for size in info.shape)}]"


def of_function(name: str, subject: object, parameters: Mapping[str, object], source: str) -> str:
    """Return what a library's function returns, or "" if that is not known.

    `subject` is its first argument, `parameters` are its variables, and `source` is its caller's file.
    """
    subject = str(subject).rpartition("/")[2].lower()
    if name.startswith("tiktoken.") or re.search(r"Tokenizer\w*(\.from_\w+)?$|SentencePieceProcessor$", name):
        return f"tokenizer[{_VOCABULARIES.get(subject, 'VOCABULARY')}]"
    if name in ("datasets.load_dataset", "datasets.load_from_disk"):
        columns = {key: shapes for key, shapes in _COLUMNS.items() if re.search(rf"['\"]{key}['\"]", source)}
        if not columns and "input_ids" in source:
            columns = {"input_ids": "int32[LENGTH]"}
        item = _braced(columns or {"COLUMN": "DTYPE[SHAPE]"}).replace(
            "[SHAPE", f"[{_IMAGES.get(subject, 'SHAPE')}"
        )
        used = re.findall(r"['\"](validation|test)\b", source)
        return _splits(_SPLITS.get(subject) or dict.fromkeys(["train", *used], "N"), item)
    if name.startswith("torchvision.datasets."):
        return "N * (DTYPE[SHAPE], int64[])"
    if name.startswith("grain.") and name.endswith("Source"):
        return "N * SHAPES"
    if name.startswith(("orbax.", "flax.", "equinox.")):
        return next((f"like({each})" for each in _TARGETS if parameters.get(each) is not None), "")
    return ""


def _splits(counts: Mapping[str, object], item: str) -> str:
    return _braced({split: f"{count} * {item}" for split, count in counts.items()})


def _braced(entries: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{key}: {value}" for key, value in entries.items()) + "}"
