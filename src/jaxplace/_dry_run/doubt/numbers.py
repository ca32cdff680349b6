"""Defines the numbers and arrays on the host that know that they come of a made-up value.

Each is a subclass of the type that it stands for, so that any library takes it. The exception is a whole
number, which is a NumPy integer: nothing tells a subclass of `int` that it is being used as a size.
"""

import copy
import functools
import json
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxplace._dry_run.doubt import escapes, uses
from jaxplace._dry_run.state import DOUBTFUL_KINDS
from jaxplace._jax.internals import hide_frames
from jaxplace._model.sites import UNKNOWN, Site
from jaxplace._runtime import patches
from jaxplace._runtime.patches import Patch

T = TypeVar("T")
Function = Callable[..., Any]
_Path = tuple[str, ...]

KINDS = DOUBTFUL_KINDS
_CONTAINERS = (list, tuple)
_texts: dict[str, Site] = {}
_documents: dict[str, dict[_Path, Site]] = {}  # The doubtful leaves of each JSON text that was written.
_MOST_TEXTS = 10_000
_DEEPEST_DOCUMENT = 8
_DEEPEST = 3
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNARY: dict[str, Function] = {name: getattr(operator, name) for name in ("neg", "pos", "abs", "invert")}
_UNARY |= {"round": round, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}
# The sizes of their results depend on the values that they are given.
SELECTING = {np.nonzero, np.flatnonzero, np.argwhere, np.unique, np.compress, np.extract, np.bincount}
OF_SHAPES = (np.shape, np.ndim, np.size, np.zeros_like, np.ones_like, np.empty_like)  # They ignore values.
hide_frames(__file__)


def doubt(value: T, source: Site) -> T:
    """Return a number or a NumPy array, or a list or tuple of them, as doubtful, and all else as it is."""
    kind: type = type(value)
    result: Any = value
    if kind is np.ndarray and result.dtype != object:
        KINDS.add(DoubtfulArray)
        result = result.view(DoubtfulArray)
        result.source = source
    elif kind in _CONTAINERS:
        items = [doubt(item, source) for item in result]
        if any(map(operator.is_not, items, result)):
            result = kind(items)
    elif (doubtful := _class_for(kind)) and (kind is not int or abs(result) < 2**63):
        result = doubtful(value)
        vars(result).update(plain=value, source=source)
    return cast(T, result)


def plain(value: T) -> T:
    """Return a value, or those in a list, a tuple or a slice, without their doubt."""
    given: Any = value
    if type(value) in KINDS:
        return cast(T, given.plain)
    if type(value) in _CONTAINERS:
        return cast(T, type(given)(map(plain, given)))
    return cast(T, slice(*plain((given.start, given.stop, given.step)))) if type(value) is slice else value


def source_of(value: object, depth: int = _DEEPEST) -> Site | None:
    """Return where a doubtful value was made up, or one in a container. A long one is judged by its ends."""
    given: Any = value
    if type(value) in KINDS:
        return cast(Site, given.source)
    if type(value) is slice:
        given = given.start, given.stop, given.step
    elif type(value) not in _CONTAINERS or not depth:
        return None
    for item in given if len(given) <= 8 else (*given[:4], *given[-4:]):
        if source := source_of(item, depth - 1):
            return source
    return None


def note_text(text: str, source: Site) -> str:
    """Remember how a doubtful value was written, so that it is still doubtful if it is parsed again."""
    if len(_texts) < _MOST_TEXTS:
        _texts[text.strip()] = source
    return text


def source_of_text(value: object) -> Site | None:
    return _texts.get(value.strip()) if type(value) is str else None


def _plain_keywords(kwargs: Mapping[str, object]) -> dict[str, object]:
    return {name: plain(value) for name, value in kwargs.items()}


def _ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> object:
    return doubt(getattr(ufunc, method)(*plain(inputs), **_plain_keywords(kwargs)), self.source)


def _of_plain(function: Function) -> Function:
    """Return a method that applies `function` to the plain value, and doubts the result."""
    return lambda self, *args, **kwargs: doubt(function(self.plain, *plain(args), **kwargs), self.source)


def _converting(function: Function) -> Function:
    """Return a method such as `__float__`, which has to return a plain value, and so only notes the use."""

    def convert(self: Any) -> object:
        uses.convert(self.source)
        return function(self.plain)

    return convert


def _truth(self: Any) -> bool:
    return uses.decide(bool(self.plain), self.source)


def _index(self: Any) -> int:
    result = operator.index(self.plain)
    uses.index(self.source)
    return result


def _hash(self: Any) -> int:
    uses.decide(True, self.source)  # As in `token in stop_tokens`.
    return hash(self.plain)


def _reduce(self: Any, protocol: int) -> object:
    escapes.note_pickled(self.source)
    return operator.getitem, ((self.plain,), 0)  # A file gets it plain.


def _binary(function: Function, is_reflected: bool = False) -> Function:
    def operate(self: Any, other: object) -> object:
        if isinstance(other, jax.Array):  # It takes this as an argument, which leaves its result unknown.
            return NotImplemented
        operands = (plain(other), self.plain) if is_reflected else (self.plain, plain(other))
        if function is operator.mul and type(other) in _CONTAINERS:
            uses.size(self.source)
            return function(*operands)
        return doubt(function(*operands), self.source)

    return operate


_SHARED_METHODS: dict[str, object] = {
    "__array_ufunc__": _ufunc,
    "__bool__": _truth,
    "__float__": _converting(float),
    "__int__": _converting(int),
    "__repr__": lambda self: note_text(repr(self.plain), self.source),
    "__str__": lambda self: note_text(str(self.plain), self.source),
    "__format__": lambda self, spec: note_text(format(self.plain, spec), self.source),
    "__reduce_ex__": _reduce,
    "__copy__": _of_plain(copy.copy),
    "__deepcopy__": lambda self, memo: copy.copy(self),
}
_NUMPY_METHODS = {
    name: _of_plain(lambda value, *args, name=name, **kwargs: getattr(value, name)(*args, **kwargs))
    for name in ("item", "tolist", "astype", "any", "all", "sum", "mean", "argmax", "argmin")
}


@functools.cache
def _class_for(kind: type) -> type | None:
    """Return the class of the doubtful values that stand for numbers of this type, or None if it has none."""
    is_numpy = kind in np.ScalarType and issubclass(kind, np.number | np.bool_)
    if not is_numpy and kind not in (float, int, bool):
        return None
    methods = _SHARED_METHODS | {"__hash__": _hash}
    methods |= {f"__{name}__": _of_plain(function) for name, function in _UNARY.items()}
    methods |= {f"__{name}__": _binary(getattr(operator, name)) for name in _COMPARISONS}
    for name in _BINARY:
        function = getattr(operator, f"__{name}__")
        methods |= {f"__{name}__": _binary(function), f"__r{name}__": _binary(function, is_reflected=True)}
    if is_numpy:
        methods |= _NUMPY_METHODS
    if issubclass(kind, int | np.integer):
        methods["__index__"] = _index
    bases: dict[type, type] = {int: np.int64, bool: int, np.bool_: int}  # Neither boolean can be subclassed.
    doubtful = type(kind.__name__, (bases.get(kind, kind),), methods)
    KINDS.add(doubtful)
    return doubtful


def _with_methods(cls: type[T]) -> type[T]:
    for name, method in (_SHARED_METHODS | _NUMPY_METHODS | {"__index__": _index}).items():
        setattr(cls, name, method)
    return cls


@_with_methods
class DoubtfulArray(np.ndarray[Any, Any]):
    """A NumPy array of doubtful values. Its shape is certain."""

    source = UNKNOWN

    @property
    def plain(self) -> np.ndarray[Any, Any]:
        return self.view(np.ndarray)

    def __array_finalize__(self, parent: object) -> None:
        self.source = getattr(parent, "source", UNKNOWN)

    def __array_function__(
        self, function: Function, types: object, args: Any, kwargs: Mapping[str, object]
    ) -> object:
        if function in SELECTING or (function is np.where and len(args) == 1):
            uses.size(self.source)
        result = self.plain.__array_function__(function, (np.ndarray,), plain(args), _plain_keywords(kwargs))
        return result if function in OF_SHAPES else doubt(result, self.source)

    def __getitem__(self, index: Any) -> Any:
        return doubt(self.plain[index], self.source)

    def nonzero(self) -> Any:
        return np.nonzero(self)


def _doubtful_leaves(value: object, path: _Path = ()) -> Iterator[tuple[_Path, Site]]:
    if type(value) in KINDS:
        yield path, cast(Site, source_of(value))
    elif isinstance(value, dict | list | tuple) and len(path) < _DEEPEST_DOCUMENT:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _doubtful_leaves(item, (*path, str(key)))


def _with_doubt(value: object, sources: Mapping[_Path, Site], path: _Path = ()) -> object:
    """Return a parsed document whose leaves at these paths are doubtful."""
    if type(value) is dict:
        return {key: _with_doubt(item, sources, (*path, key)) for key, item in value.items()}
    if type(value) is list:
        return [_with_doubt(item, sources, (*path, str(key))) for key, item in enumerate(value)]
    return doubt(value, sources[path]) if path in sources else value


def teach_serialisers() -> None:
    """Have JSON and YAML write a doubtful number as the plain one. They go by a value's exact type.

    JSON that is read again gets its doubt back.
    """

    def wrap_encode(original: Function) -> Function:
        def iterencode(self: json.JSONEncoder, value: object, *args: object, **kwargs: object) -> object:
            if KINDS:
                self = copy.copy(self)
                fallback = self.default
                self.default = lambda o: plain(o) if type(o) in KINDS else fallback(o)  # type: ignore[method-assign]
            chunks: Any = original(self, value, *args, **kwargs)
            if KINDS and (sources := dict(_doubtful_leaves(value))):
                chunks = list(chunks)
                _documents["".join(chunks)] = sources
                if len(_documents) > _MOST_TEXTS:
                    del _documents[next(iter(_documents))]
            return chunks

        return iterencode

    def wrap_decode(original: Function) -> Function:
        def decode(self: json.JSONDecoder, text: str, *args: object, **kwargs: object) -> object:
            value = original(self, text, *args, **kwargs)
            sources = _documents.get(text.strip()) if _documents else None
            return _with_doubt(value, sources) if sources else value

        return decode

    def for_yaml(module: ModuleType) -> Iterator[Patch]:
        def wrap(original: Function) -> Function:
            return lambda self, data: original(self, plain(data) if type(data) in KINDS else data)

        yield Patch(module.BaseRepresenter, "represent_data", wrap)

    patches.apply(
        [Patch(json.JSONEncoder, "iterencode", wrap_encode), Patch(json.JSONDecoder, "decode", wrap_decode)]
    )
    patches.apply_when_imported("yaml.representer", for_yaml)
