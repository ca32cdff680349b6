"""Creation, `put` and `plan`, beside JAX's own. Needs about 5 GiB of memory, and Linux for the peaks."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from measure import Row, interleaved, show, use_accelerator

GIB = 2**30
LARGE = {"full": (GIB, 1, "uint8"), "eye": (2**14,), "arange": (GIB // 4,)}


def rows():
    yield from in_a_fresh_process("large")
    yield from in_a_fresh_process("small")
    yield from in_a_fresh_process("directions")


def in_a_fresh_process(part):
    """The allocator's setting is read at start-up, and the stand-in must be chosen before JAX starts."""
    env = os.environ | ({"MALLOC_MMAP_THRESHOLD_": "65536"} if part == "large" else {})
    output = subprocess.check_output([sys.executable, __file__, part], env=env, text=True)
    return [Row(**json.loads(line)) for line in output.splitlines()]


def resident(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def peak(make):
    """How far the process's resident memory rises during `make()`, in GiB."""
    time.sleep(1)  # XLA frees the previous array on another thread.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    make()
    rise = (resident("VmHWM") - before) / GIB
    assert rise > 0.95, "The array is missing from the measurement."
    return rise


def large():
    """With the CPU alone, so that the process's memory is all the memory, and JAX has nothing to move."""
    import jax.numpy as jnp

    import jaxplace
    from jaxplace import numpy as xp

    jaxplace.cpu_only()
    host = jaxplace.device("cpu")
    for name, args in LARGE.items():

        def maker(module, name=name, args=args):
            return lambda: getattr(module, name)(*args, device=host).block_until_ready()

        seconds = interleaved({"ours": maker(xp), "jax": maker(jnp)}, rounds=9)
        ours, theirs = peak(maker(xp)), peak(maker(jnp))
        yield Row(f"1 GiB `{name}` on the host: peak / size", ours, f"JAX: {theirs:.2f}", at_most=1.1)
        detail = f"{seconds['ours'] * 1e3:.0f} ms against {seconds['jax'] * 1e3:.0f} ms"
        yield Row(f"1 GiB `{name}`: time / JAX's", seconds["ours"] / seconds["jax"], detail, at_most=1)


def small():
    use_accelerator()
    import jax
    import jax.numpy as jnp
    import numpy as np

    import jaxplace
    from jaxplace import numpy as xp

    host, accelerator = jaxplace.device("cpu"), jaxplace.device("accelerator")

    def microseconds(contenders, calls):
        def repeated(call):
            def run():
                for _ in range(calls):
                    result = call()
                jax.block_until_ready(result)

            return run

        seconds = interleaved({name: repeated(call) for name, call in contenders.items()})
        return [seconds[name] / calls * 1e6 for name in contenders]

    ours, theirs = microseconds(
        {
            "ours": lambda: xp.zeros(8, device=accelerator),
            "jax": lambda: jnp.zeros(8, device=accelerator),
        },
        calls=200,
    )
    detail = f"{ours:.0f} µs against {theirs:.0f} µs"
    yield Row("Small warm `zeros(device=)`: time / JAX's", ours / theirs, detail, at_most=1)

    def tree_of(count):
        return {f"layer{i}": jax.device_put(np.ones(8, "f"), accelerator) for i in range(count)}

    tree = tree_of(200)
    ours, theirs = microseconds(
        {"ours": lambda: jaxplace.put(tree, accelerator), "jax": lambda: jax.device_put(tree, accelerator)},
        calls=20,
    )
    detail = f"{ours:.0f} µs against {theirs:.0f} µs"
    yield Row("`put` of 200 leaves in place: speed-up over `device_put`", theirs / ours, detail, at_least=5)

    few, many = tree_of(1_000), tree_of(10_000)
    plans = {"few": lambda: jaxplace.plan(few, host), "many": lambda: jaxplace.plan(many, host)}
    seconds = interleaved(plans)
    each_few, each_many = seconds["few"] / 1_000 * 1e6, seconds["many"] / 10_000 * 1e6
    detail = f"{each_many:.1f} µs against {each_few:.1f} µs a leaf"
    yield Row("`plan`: time a leaf at 10,000 leaves / at 1,000", each_many / each_few, detail, at_most=1.5)


def directions():
    """Each call gets new sources, as an array keeps the value that the host has once read."""
    use_accelerator(devices=2)
    import jax
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    import jaxplace

    devices = jaxplace.devices()[:2]
    mesh, first = Mesh(np.array(devices), "x"), jax.sharding.make_single_device_sharding(devices[0])
    places = {
        "NumPy": None,
        "CPU": jaxplace.device("cpu"),
        "accelerator": devices[0],
        "another accelerator": devices[-1],
        "split": NamedSharding(mesh, PartitionSpec("x")),
        "replicated": NamedSharding(mesh, PartitionSpec()),
        "`pinned_host`": first.with_memory_kind("pinned_host"),
    }

    def ratio(source, target, rounds=21):
        def tree():
            leaves = [np.ones(256, "f") for _ in range(200)]
            return jax.block_until_ready(leaves if source is None else jax.device_put(leaves, source))

        def mover(put):
            trees = [tree() for _ in range(rounds + 1)]
            unused = iter(trees)
            return lambda: jax.block_until_ready(put(next(unused), target))

        seconds = interleaved({"ours": mover(jaxplace.put), "jax": mover(jax.device_put)}, rounds)
        return seconds["ours"] / seconds["jax"]

    for name, source in places.items():
        if name == "`pinned_host`":  # `device_put` takes it back only to the same device, as a sharding.
            targets = {"accelerator": first}
        else:
            targets = {to: place for to, place in places.items() if place is not None and to != name}
            if name != "accelerator":
                del targets["`pinned_host`"]
                targets.pop("another accelerator", None)
        if name != "another accelerator":
            ratios = {to: ratio(source, place) for to, place in targets.items()}
            detail = ", ".join(f"{figure:.2f} to {to}" for to, figure in ratios.items())
            what = f"`put` of 200 leaves from {name} / `device_put`, at worst"
            yield Row(what, max(ratios.values()), detail, at_most=1.2)


if __name__ == "__main__":
    if sys.argv[1:]:
        for row in {"large": large, "small": small, "directions": directions}[sys.argv[1]]():
            print(json.dumps(vars(row)))
    else:
        show(rows())
