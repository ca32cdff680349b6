"""`create`: runs a function so that its results are built in place."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import Sharding

from jaxplace._arrays import planning, routes, shardings
from jaxplace._arrays.leaves import Leaves, is_array, is_numpy
from jaxplace._arrays.narrowing import require_fit
from jaxplace._arrays.put_get import put
from jaxplace._jax import internals, jaxprs
from jaxplace._jax.types import Device, DType, Leaf, PyTree
from jaxplace._place import spelling

Result = TypeVar("Result")


def create(fn: Callable[..., Result], *args: PyTree, to: PyTree) -> Result:
    """Return `fn(*args)` with each array built at its place, and committed there.

    `fn` is compiled with the places as its output shardings, so nothing is built on the default device
    first, and each device builds its own shards. It may return any pytree: random arrays, a Flax or Equinox
    model, an optimiser's state. Leaves that are not arrays come back as they are.

    As under `jax.jit`, `fn` is traced and must be pure, and calling again with the same function object
    compiles nothing. Changes to an argument are lost, so make an `nnx.Rngs` inside `fn`.

    Args:
        fn: The function. Give it keyword arguments with `functools.partial`.
        *args: Arrays in these pytrees are traced, and everything else (such as a shape) is static. An array
            that is committed to other devices is copied whole to each of the target's, unless only its shape
            is used, as by most optimisers' `init`.
        to: A place, a prefix of the result that holds places, or a function `(path, shape) -> place`, where
            `path` is a string such as `"['dense']['kernel']"`. `None` means the default device. Leaves may
            go to different devices; work that they have in common is then done on each. `"pinned_host"`
            keeps the sharding that a leaf would have, or that an argument of its shape has.

    Raises:
        PlaceError: `to` does not match the result, names no place in this process, or does not divide a leaf.
        ValueError: An argument has been deleted, or holds a 64-bit integer that JAX would wrap round.

    Examples:
        >>> weights = jaxplace.create(jax.random.normal, jax.random.key(0), (512, 512), to="cpu")
        >>> jaxplace.assert_on(weights, "cpu")
    """
    if not callable(fn):
        raise TypeError(
            f"create needs a function to call, not a {type(fn).__name__}. "
            "Write create(lambda: ..., to=...), or move arrays that exist already with jaxplace.put."
        )
    given = Leaves(args, "args")
    for index, leaf in enumerate(given.values):
        if is_array(leaf) and not isinstance(leaf, jax.core.Tracer):
            given.require_data(index, "use")
            if is_numpy(leaf):
                require_fit(leaf, given.name(index))
    maker = _maker(fn)
    inputs = _Partition.of(args)
    outputs = maker.whole.eval_shape(inputs)
    result = Leaves(outputs.combine(), "result")

    groups: dict[tuple[Any, ...], dict[int, Sharding]] = {}
    positions = [index for index, leaf in enumerate(outputs.rest.leaves) if leaf is None]
    places = result.places(to)
    for number, index in enumerate(positions):
        place = shardings.default_device() if places[index] is None else places[index]
        if spelling.memory_kind(place):
            target = shardings.sharding_at(place, maker.natural_sharding(inputs, number))
        else:
            target = planning.target_for(result, index, place)
        planning.require_divisible(result, index, target)
        groups.setdefault(internals.device_order(target), {})[number] = target

    made: dict[int, jax.Array] = {}
    for devices, targets in groups.items():  # One computation cannot span two sets of devices.
        for number, array in zip(targets, maker.build(inputs, devices, targets), strict=True):
            made[number] = routes.with_true_sharding(array, targets[number])
    built: Result = _Partition([made[number] for number in range(len(made))], outputs.rest).combine()
    return built


class _Static:
    """A pytree with None in the stead of its arrays, as a key for JAX's caches."""

    def __init__(self, structure: Any, leaves: Sequence[Leaf]) -> None:
        self.structure, self.leaves = structure, tuple(leaves)
        self._key: Any = (structure, self.leaves, tuple(map(type, leaves)))  # The types keep 1 from 1.0.
        try:
            hash(self._key)
        except TypeError:
            self._key = object()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and bool(self._key == other._key)


@dataclasses.dataclass(frozen=True)
class _Unread:
    """An argument of which only the type is used, and which therefore stays where it is."""

    shape: tuple[int, ...]
    dtype: DType
    weak_type: bool

    def imitate(self) -> jax.Array:
        return internals.zeros(self.shape, self.dtype, self.weak_type)


jax.tree_util.register_static(_Unread)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["rest"])
@dataclasses.dataclass
class _Partition:
    """Any pytree, in a form that can go into and come out of `jit`."""

    arrays: list[Leaf]
    rest: _Static

    @classmethod
    def of(cls, tree: PyTree) -> "_Partition":
        leaves, structure = jax.tree.flatten(tree)
        rest = _Static(structure, [None if is_array(leaf) else leaf for leaf in leaves])
        return cls([leaf for leaf in leaves if is_array(leaf)], rest)

    def combine(self) -> Any:
        supply = (array.imitate() if isinstance(array, _Unread) else array for array in self.arrays)
        leaves = [next(supply) if leaf is None else leaf for leaf in self.rest.leaves]
        return jax.tree.unflatten(self.rest.structure, leaves)


class _Maker:
    """The compiled forms of one function."""

    def __init__(self, get_fn: Callable[[], Any]) -> None:
        def create(inputs: _Partition) -> _Partition:
            return _Partition.of(get_fn()(*inputs.combine()))

        self.whole = jax.jit(create)
        self._natural: tuple[Callable[[], object], Any] | None = None
        self._parts: dict[tuple[tuple[int, Sharding], ...], Any] = {}

    def build(
        self, inputs: _Partition, devices: tuple[Device, ...], targets: dict[int, Sharding]
    ) -> list[jax.Array]:
        part = self._part(targets)
        # A mesh over the same devices stays set, since the function may name its axes.
        with internals.without_mesh(unless=internals.mesh_over(devices)), internals.with_jit():
            return list(part(_brought(inputs, part, devices, targets)))

    def natural_sharding(self, inputs: _Partition, number: int) -> Sharding:
        """Where an output would be, left to itself. One like an argument, as a moment is, goes with that."""
        if self._natural is None or self._natural[0]() is not inputs:
            self._natural = weakref.ref(inputs), self.whole.lower(inputs).compile()
        compiled = self._natural[1]
        chosen: Sharding = compiled.output_shardings.arrays[number]
        shape = compiled.out_info.arrays[number].shape
        placed = [x for x in inputs.arrays if isinstance(x, jax.Array) and getattr(x, "committed", False)]
        if not chosen.is_fully_replicated or not placed:
            return chosen
        twins = (array.sharding for array in placed if array.shape == shape)
        return next(twins, None) or shardings.replicated(placed[0].sharding)

    def _part(self, targets: dict[int, Sharding]) -> Any:
        key, whole, numbers = tuple(targets.items()), self.whole, tuple(targets)

        def create(inputs: _Partition) -> list[jax.Array]:
            everything = whole(inputs).arrays
            return [everything[number] for number in numbers]

        if key not in self._parts:
            self._parts[key] = jax.jit(create, out_shardings=list(targets.values()))
        return self._parts[key]


# Weak, because a function may close over large arrays.
_makers: weakref.WeakKeyDictionary[Any, _Maker] = weakref.WeakKeyDictionary()


def _maker(fn: Callable[..., PyTree]) -> _Maker:
    try:
        if fn not in _makers:
            _makers[fn] = _Maker(weakref.ref(fn))
        return _makers[fn]
    except TypeError:  # It cannot be hashed, or weakly referred to.
        return _Maker(lambda: fn)


def _brought(
    inputs: _Partition, part: Any, devices: tuple[Device, ...], targets: dict[int, Sharding]
) -> _Partition:
    """`inputs` with nothing that would tie the computation to other devices."""
    values = list(inputs.arrays)
    foreign = [index for index, value in enumerate(values) if _is_foreign(value, devices)]
    if not foreign:
        return inputs
    for index in foreign:
        value = values[index]
        values[index] = jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=jax.typeof(value).weak_type)
    used = jaxprs.used_inputs(part.trace(_Partition(values, inputs.rest)).jaxpr)
    everywhere = shardings.replicated(next(iter(targets.values())))
    for index in foreign:
        if used[index]:
            values[index] = put(inputs.arrays[index], everywhere)
        else:
            values[index] = _Unread(values[index].shape, values[index].dtype, values[index].weak_type)
    return _Partition(values, inputs.rest)


def _is_foreign(value: Leaf, devices: tuple[Device, ...]) -> bool:
    if is_numpy(value) or isinstance(value, jax.core.Tracer) or not value.committed:
        return False
    return internals.device_order(value.sharding) != devices or shardings.is_offloaded(value.sharding)
