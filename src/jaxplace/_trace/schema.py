"""Checks JSON against the model's own type annotations as it is read."""

import collections.abc
import dataclasses
import enum
import functools
import math
import types
import typing
from typing import Any, TypeVar, cast

from jaxplace._model import reasons  # noqa: F401  It adds its events to `KINDS`.
from jaxplace._model.events import KINDS, Event

T = TypeVar("T")

DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError, ArithmeticError)

_LARGEST = 2**128  # A loop of `sys.maxsize` steps, times a step's tokens, stays below it.
_hints = functools.cache(typing.get_type_hints)


def plain(value: object) -> dict[str, object]:
    """Return a dataclass as a dict, for `json.dumps`. That writes a NamedTuple as a list by itself."""
    return {"kind": value.kind, **vars(value)} if isinstance(value, Event) else vars(value)


def typed(kind: type[T], data: object) -> T:
    """Build a `kind` from JSON `data`, or raise one of `DAMAGE`. Unknown keys are skipped."""
    return cast(T, _convert(kind, data))


def _convert(kind: Any, data: Any) -> object:
    """Convert `data` to what the annotation `kind` describes, recursively."""
    origin = typing.get_origin(kind)
    parts = typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # The model's only unions are `X | None`.
        return None if data is None else _convert(parts[0], data)
    if kind in (str, int, bool, float):
        if type(data) is not kind and (type(data), kind) != (int, float):
            raise TypeError(data)
        if kind is not str and not (math.isfinite(data) and abs(data) < _LARGEST):
            raise ValueError(data)
        return kind(data)
    if isinstance(kind, enum.EnumType):
        return kind(data)
    if origin is dict:
        return {parts[0](key): _convert(parts[1], value) for key, value in data.items()}
    if dataclasses.is_dataclass(kind) or (hasattr(kind, "_fields") and isinstance(data, dict)):
        kind = KINDS[data["kind"]] if kind is Event else kind
        names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
        return kind(**{name: _convert(_hints(kind)[name], data[name]) for name in names if name in data})
    if not isinstance(data, list):
        raise TypeError(data)
    if origin in (list, collections.abc.Sequence):
        return [_convert(parts[0], item) for item in data]
    if parts[1:] == (...,):
        return tuple(_convert(parts[0], item) for item in data)
    if origin is tuple:
        return tuple(_convert(part, item) for part, item in zip(parts, data, strict=True))
    # A NamedTuple. An older trace lacks its last fields, and a newer one has more.
    return kind(*(_convert(part, item) for part, item in zip(_hints(kind).values(), data, strict=False)))
