"""Gives the doubt back to results that have lost it: those of `float`, NumPy, JAX and other libraries."""

import collections
import functools
import itertools
import math
import pickle
import statistics
import sys
from collections.abc import Callable, Iterator
from traceback import walk_stack
from types import BuiltinMethodType, FrameType, FunctionType, MethodType
from typing import Any, cast

import jax
import numpy as np

from jaxplace._dry_run import hollow
from jaxplace._dry_run.doubt import escapes, numbers, uses
from jaxplace._dry_run.program import lengths, loading, peeking, syntax
from jaxplace._dry_run.recipes import Recipe
from jaxplace._dry_run.state import dry_run
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.internals import hide_frames
from jaxplace._model.sites import Site, installed_path
from jaxplace._runtime import patches, stack
from jaxplace._runtime.patches import Patch

Function = Callable[..., Any]

_NUMERIC_BUILTINS = (float, int, bool, round, abs, any, all, min, max, sum)
_METHODS = (MethodType, BuiltinMethodType)
_GENERATORS = (np.random.Generator, np.random.RandomState)
_MOST_METRICS = 32  # Of the values in a dict that are looked at.
_thread = uses.thread
hide_frames(__file__)


def install() -> None:
    """Have the ways in which a `jax.Array` gives its value return a made-up one as doubtful."""
    numbers.teach_serialisers()
    readers = [
        Patch(ArrayImpl, name, _wrap_reader)
        for name in ("item", "tolist", "__array__", "__format__", "__str__")
    ]
    patches.apply(
        [*readers, Patch(ArrayImpl, "__bool__", _wrap_truth), Patch(ArrayImpl, "__index__", _wrap_index)]
    )


def note_read(array: jax.Array) -> None:
    """Note that the program has just read a made-up value."""
    source = stack.here()
    uses.note(source)
    escapes.note_read(source)
    frames = [frame for frame, _ in _plumbing_and_reader()]
    if array.ndim == 0 and frames:
        loading.rewrite_for_later_calls(frames[-1])
    if not jax.numpy.issubdtype(array.dtype, np.inexact) and any(map(_finds_a_shape, frames[:-1])):
        uses.size(source)


def _plumbing_and_reader() -> Iterator[tuple[FrameType, int]]:
    """Yield the frames on this thread's stack, out to the first of the user's or a library's."""
    for frame, line in walk_stack(sys._getframe(1)):
        yield frame, line
        if stack.owner(frame.f_code.co_filename) is not stack.Owner.PLUMBING:
            return


def _finds_a_shape(frame: FrameType) -> bool:
    """Return whether a frame is of an operation of JAX's, such as `x[mask]`, that reads for a shape."""
    subpackage = frame.f_globals.get("__name__", "").split(".")[2:3]  # The `lax` of `jax._src.lax`.
    return frame.f_code.co_name != "_item" and subpackage in (["numpy"], ["lax"], ["ops"], ["random"])


def _wrap_reader(original: Function) -> Function:
    def read(self: jax.Array, *args: object, **kwargs: object) -> object:
        before = _thread.count
        result = original(self, *args, **kwargs)
        if _thread.count == before:
            return result
        return (numbers.note_text if type(result) is str else numbers.doubt)(
            cast(Any, result), _thread.source
        )

    return read


def _wrap_truth(original: Callable[[jax.Array], bool]) -> Callable[[jax.Array], bool]:
    def truth(self: jax.Array) -> bool:
        before = _thread.count
        outcome = original(self)
        return outcome if _thread.count == before else uses.decide(outcome, _thread.source)

    return truth


def _wrap_index(original: Callable[[jax.Array], int]) -> Callable[[jax.Array], int]:
    def index(self: jax.Array) -> int:
        before = _thread.count
        result = original(self)
        if _thread.count != before:
            uses.index(_thread.source)
        return result

    return index


def _call(function: Function, /, *args: object, **kwargs: object) -> object:
    """Call a function. Its result is doubtful if an argument is, or if it read a made-up one."""
    before = _thread.count
    result = function(*args, **kwargs)
    if _thread.count != before:
        escapes.note_result(result, _thread.source)
        return numbers.doubt(result, _thread.source)
    if (function is float or function is int) and args and (source := numbers.source_of_text(args[0])):
        return numbers.doubt(result, source)
    if numbers.KINDS and (source := numbers.source_of(args)):
        if type(result) is ArrayImpl and not hollow.is_hollow(result):
            hollow.set_recipe(result, Recipe(result.shape, result.dtype))
        escapes.note_result(result, source)
        return numbers.doubt(result, source)
    return result


def _call_native(function: Function, /, *args: object, **kwargs: object) -> object:
    """Call a library's class or compiled function. Doubt follows its arguments, and its file is noticed."""
    written = escapes.written_at(args[0]) if args else None
    is_given_doubt = numbers.source_of(args) or any(map(hollow.is_hollow, args))
    result = _call(function, *args, **kwargs) if is_given_doubt else function(*args, **kwargs)
    escapes.note_call(args, result, written)
    return result


def _call_library(function: Function, /, *args: object, **kwargs: object) -> object:
    """Call a function that may do much besides computing its result, such as a whole training run."""
    given = (*args, *kwargs.values())
    in_dicts = (itertools.islice(each.values(), _MOST_METRICS) for each in given if type(each) is dict)
    if any(map(_is_metric, itertools.chain(given, *in_dicts))):
        loading.rewrite_library(function.__code__.co_filename, function.__globals__, sys._getframe(1))
    return _call_native(function, *args, **kwargs)


def _is_metric(value: Any) -> bool:
    return type(value) in numbers.KINDS or (hollow.is_hollow(value) and not value.ndim)


def _collect(kind: Function, /, *args: object, **kwargs: object) -> object:
    """Call `set` or the like, the size of whose result depends on the values that it is given."""
    if numbers.KINDS and (source := numbers.source_of(args)):
        uses.size(source)
    return kind(*args, **kwargs)


def _map_tree(f: object, *trees: object, **kwargs: Any) -> object:
    """Do `jax.tree.map`, so that the function is called on each leaf as rewritten code would call it."""
    return jax.tree.map(cast(Function, callee(f)), *trees, **kwargs)


def _wrappers() -> dict[int, Function]:
    """Return what to call in place of some functions, by their ids."""
    computing: list[object] = [*_NUMERIC_BUILTINS, *map(vars(statistics).get, statistics.__all__)]
    computing.append(pickle.dumps)
    for module in (math, np, np.linalg):
        computing += (member for name, member in vars(module).items() if not name.startswith("_"))
    for unaffected in numbers.OF_SHAPES:
        computing.remove(unaffected)
    found: dict[int, Function] = {
        id(function): functools.partial(_call, function) for function in computing if callable(function)
    }
    found |= {id(kind): functools.partial(_collect, kind) for kind in (set, frozenset, collections.Counter)}
    found |= {id(loader): functools.partial(_call_native, loader) for loader in (pickle.loads, np.load)}
    found |= {id(jax.tree.map): _map_tree, id(jax.tree_util.tree_map): _map_tree}
    return found | {id(kind): functools.partial(lengths.build, kind) for kind in lengths.WRAPPERS}


_in_place_of = _wrappers()


def notice_patches() -> None:
    """Give the doubt back also to the results of functions that have since taken the place of NumPy's."""
    _in_place_of.update(_wrappers())


def callee(function: object) -> object:
    """Return what rewritten code should call in place of `function`."""
    if wrapper := _in_place_of.get(id(function)):
        return wrapper
    if numbers.KINDS:
        if type(function) in _METHODS and type(cast(MethodType, function).__self__) in _GENERATORS:
            return functools.partial(_call, cast(Function, function))  # Such as `np.random.permutation`.
        # A wrapper keeps the arguments alive, which would matter for a method that runs all the training.
        inner = function.__func__ if type(function) is MethodType and dry_run.running_loops else function
        if type(inner) is FunctionType and _is_installed(inner.__code__.co_filename):
            return functools.partial(_call_library, cast(Function, function))
        is_native = isinstance(function, type | BuiltinMethodType)
        if is_native and _is_other_library(str(getattr(function, "__module__", ""))):
            return functools.partial(_call_native, cast(Function, function))
    return function


@functools.lru_cache(maxsize=4096)
def _is_other_library(module: str) -> bool:
    file = getattr(sys.modules.get(module.partition(".")[0]), "__file__", None)
    return file is not None and stack.owner(file) is stack.Owner.LIBRARY


@functools.lru_cache(maxsize=4096)
def _is_installed(file: str) -> bool:
    return installed_path(file) is not None and not stack.is_ours(file)


def item(container: Any, index: Any) -> object:
    """Return `container[index]`, which is doubtful if the index is. A mask or a slice also decides a size."""
    kind = type(index)
    if kind is int or kind is str:
        return container[index]
    before = _thread.count
    source = numbers.source_of(index) if numbers.KINDS else None
    parts = index if kind is tuple else (index,)
    if kind is ArrayImpl and not isinstance(container, jax.Array) and not index.ndim:
        index = numbers.plain(index.item())  # Its `__index__` would be taken for a size.
    result = container[numbers.plain(index) if source else index]
    if source := source or (_thread.source if _thread.count != before else None):
        is_list = type(result) is list  # A doubtful copy would lose what is appended to it.
        if is_list or any(map(_selects, parts)):
            uses.size(source)
        return result if is_list else numbers.doubt(result, source)
    return result


def _selects(index: object) -> bool:
    """Return whether an index is a doubtful mask, or a slice with a doubtful bound."""
    if type(index) is slice:
        return bool(numbers.source_of(index)) or any(map(hollow.is_hollow, (index.start, index.stop)))
    is_doubtful = isinstance(index, numbers.DoubtfulArray) or hollow.is_hollow(index)
    return is_doubtful and cast(jax.Array, index).dtype == np.bool_


def storing(key: str, value: object) -> object:
    """Return what is being stored in an item. If that is doubtful, so is a NumPy array that takes it."""
    if type(value) in numbers.KINDS or (type(value) is ArrayImpl and hollow.is_hollow(value)):
        frame = sys._getframe(1)
        source = numbers.source_of(value) or stack.here(frame)
        container = syntax.container_stored_in(key)
        if type(peeking.value(container, frame)) is np.ndarray:
            peeking.replace(container, frame, lambda array: numbers.doubt(array, source))
    return value


def decided(value: object) -> object:
    """Return the value of an `and`, `or`, `not` or `in`, which is doubtful if it tested a doubtful value."""
    if _thread.decision is not None and (source := uses.decided_in(sys._getframe(1))):
        return doubt_number(value, source)
    return value


def truth(value: object) -> object:
    """Return a doubtful boolean as the True or False that `is` can match, and note that it was tested."""
    return bool(value) if type(value) in numbers.KINDS and type(numbers.plain(value)) is bool else value


def doubt_number(value: object, source: Site) -> object:
    """Return a value as doubtful if it is one of Python's numbers, such as a flag or a count."""
    return numbers.doubt(value, source) if type(value) in (int, bool, float) else value
