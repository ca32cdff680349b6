"""Defines `create`, which runs a function so that its results are built in place."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, cast

import jax
from jax.sharding import Sharding
from jax.stages import Compiled, Wrapped

from jaxplace._arrays import offloading, planning, routes, shardings
from jaxplace._arrays.leaves import Leaves, is_array, is_numpy
from jaxplace._arrays.narrowing import require_fit
from jaxplace._arrays.put_get import put
from jaxplace._errors import JaxplaceError
from jaxplace._jax import internals, jaxprs
from jaxplace._place import spelling
from jaxplace._types import Device, DType, PyTree, TreeDef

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
            keeps the sharding that a leaf would have, or that an argument of its shape has. Such
            leaves are computed on the CPU, unless `fn` names the accelerator's devices or mesh axes.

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
    builder = _builder(fn)
    inputs = _Partition.of(args)
    outputs = builder.whole.eval_shape(inputs)
    result = Leaves(outputs.combine(), "result")

    targets: dict[int, Sharding] = {}
    positions = [index for index, leaf in enumerate(outputs.rest.leaves) if leaf is None]
    places = result.places(to)
    for number, index in enumerate(positions):
        place = places[index]
        if place is None:
            place = shardings.default_device()
        if spelling.memory_kind(place):
            target = shardings.sharding_at(place, builder.natural_sharding(inputs, number))
        else:
            target = planning.target_for(result, index, place)
        planning.require_divisible(result, index, target)
        targets[number] = target

    made = builder.build_on_cpu(inputs, targets)
    # One computation cannot span two sets of devices.
    groups: dict[tuple[Device, ...], dict[int, Sharding]] = {}
    for number, target in targets.items():
        if number not in made:
            groups.setdefault(internals.device_order(target), {})[number] = target
    for group in groups.values():
        made |= builder.build(inputs, group)
    return cast(Result, _Partition([made[number] for number in range(len(made))], outputs.rest).combine())


class _Static:
    """A pytree with None in place of its arrays, which can be a key in JAX's caches."""

    def __init__(self, structure: TreeDef, leaves: Sequence[object]) -> None:
        self.structure = structure
        self.leaves = tuple(leaves)
        self._key: Hashable = (structure, self.leaves, tuple(map(type, leaves)))  # The types tell 1 from 1.0.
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

    def zeros(self) -> jax.Array:
        return internals.zeros(self.shape, self.dtype, self.weak_type)


jax.tree_util.register_static(_Unread)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["rest"])
@dataclasses.dataclass
class _Partition:
    """Any pytree, in a form that can go into and come out of `jit`."""

    arrays: list[object]
    rest: _Static

    @classmethod
    def of(cls, tree: PyTree) -> "_Partition":
        """Separate a tree's arrays from the rest of it."""
        leaves, structure = jax.tree.flatten(tree)
        rest = _Static(structure, [None if is_array(leaf) else leaf for leaf in leaves])
        return cls([leaf for leaf in leaves if is_array(leaf)], rest)

    def combine(self) -> PyTree:
        """Return the tree, with zeros for the arrays whose values are not used."""
        supply = (array.zeros() if isinstance(array, _Unread) else array for array in self.arrays)
        leaves = [next(supply) if leaf is None else leaf for leaf in self.rest.leaves]
        return jax.tree.unflatten(self.rest.structure, leaves)


class _Builder:
    """The compiled forms of one function."""

    def __init__(self, get_fn: Callable[[], Callable[..., PyTree] | None]) -> None:
        def create(inputs: _Partition) -> _Partition:
            fn = get_fn()
            assert fn is not None  # The caller of `create` holds it.
            return _Partition.of(fn(*cast(tuple[PyTree, ...], inputs.combine())))

        self.whole = jax.jit(create)
        self._natural: tuple[Callable[[], object], Compiled] | None = None
        self._parts: dict[Hashable, Wrapped] = {}

    def build(
        self, inputs: _Partition, targets: dict[int, Sharding], cpu: Sharding | None = None
    ) -> dict[int, jax.Array]:
        """Compute the outputs that `targets` numbers: on the devices that they share, or else on `cpu`."""
        part = self._part(targets, cpu)
        place = cpu or next(iter(targets.values()))
        # A mesh over the same devices stays set, since the function may name its axes.
        mesh = internals.mesh_over(internals.device_order(place))
        with internals.without_mesh(unless=mesh), internals.with_jit():
            outputs = part(_without_foreign(inputs, part, place))
        return {
            number: output.deliver() if cpu else routes.with_true_sharding(output, target)
            for (number, target), output in zip(targets.items(), outputs, strict=True)
        }

    def build_on_cpu(self, inputs: _Partition, targets: dict[int, Sharding]) -> dict[int, jax.Array]:
        """Compute the outputs that go to an accelerator's host memory, if the CPU can run the function."""
        offloaded = {number: target for number, target in targets.items() if offloading.cpu_for(target)}
        is_traced = internals.staging() or any(isinstance(x, jax.core.Tracer) for x in inputs.arrays)
        if not offloaded or is_traced:
            return {}
        try:
            return self.build(inputs, offloaded, shardings.first_cpu())
        except (jax.errors.JaxRuntimeError, JaxplaceError, MemoryError):
            raise
        except Exception:  # It has been traced, so it needs the accelerator's mesh or kernels.
            return {}

    def natural_sharding(self, inputs: _Partition, number: int) -> Sharding:
        """Return the sharding that an output would have if no place were given.

        A replicated output with the shape of a committed argument, such as an optimiser's moment, takes that
        argument's sharding.
        """
        if self._natural is None or self._natural[0]() is not inputs:
            self._natural = weakref.ref(inputs), self.whole.lower(inputs).compile()
        compiled = self._natural[1]
        chosen: Sharding = compiled.output_shardings.arrays[number]
        shape = compiled.out_info.arrays[number].shape
        placed = [x for x in inputs.arrays if isinstance(x, jax.Array) and getattr(x, "committed", False)]
        if not chosen.is_fully_replicated or not placed:
            return chosen
        alike = (array.sharding for array in placed if array.shape == shape)
        return next(alike, None) or shardings.replicated(placed[0].sharding)

    def _part(self, targets: dict[int, Sharding], cpu: Sharding | None) -> Wrapped:
        """Return a jitted function that gives only these outputs: at their targets, or in parts on `cpu`."""
        key = (*targets.items(), cpu)
        whole = self.whole

        def create(inputs: _Partition) -> list[object]:
            everything = whole(inputs).arrays
            if cpu:
                return [offloading.Parts.of(everything[number], to) for number, to in targets.items()]
            return [everything[number] for number in targets]

        if key not in self._parts:
            self._parts[key] = jax.jit(create, out_shardings=cpu or list(targets.values()))
        return self._parts[key]


# Weak, because a function may close over large arrays.
_builders: weakref.WeakKeyDictionary[Callable[..., PyTree], _Builder] = weakref.WeakKeyDictionary()


def _builder(fn: Callable[..., PyTree]) -> _Builder:
    """Return the function's compiled forms, which are kept for as long as it is alive."""
    try:
        if fn not in _builders:
            _builders[fn] = _Builder(weakref.ref(fn))
        return _builders[fn]
    except TypeError:  # It cannot be hashed, or weakly referred to.
        return _Builder(lambda: fn)


def _without_foreign(inputs: _Partition, part: Wrapped, place: Sharding) -> _Partition:
    """Return `inputs` with each array that is committed to other devices moved, or dropped if unread."""
    devices = internals.device_order(place)
    foreign = {
        index: cast(jax.Array, value)
        for index, value in enumerate(inputs.arrays)
        if _is_foreign(value, devices)
    }
    if not foreign:
        return inputs
    values = list(inputs.arrays)
    for index, array in foreign.items():
        values[index] = jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=jax.typeof(array).weak_type)
    used = jaxprs.used_inputs(part.trace(_Partition(values, inputs.rest)).jaxpr)
    everywhere = shardings.replicated(place)
    for index, array in foreign.items():
        if used[index]:
            values[index] = put(array, everywhere)
        else:
            values[index] = _Unread(array.shape, array.dtype, jax.typeof(array).weak_type)
    return _Partition(values, inputs.rest)


def _is_foreign(value: object, devices: tuple[Device, ...]) -> bool:
    """Return whether `value` is committed to anything but the own memory of these devices."""
    if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer) or not value.committed:
        return False
    return internals.device_order(value.sharding) != devices or shardings.is_offloaded(value.sharding)
