"""A failed check in a real job of two processes."""

import re

from support import python

PROGRAM = """
    import jax, jax.numpy as jnp, numpy as np
    import jaxplace

    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("i",)), jax.P("i"))

    def train(weights, batch):
        jaxplace.check(batch > 0, "got {x} in {batch}", x=batch, batch=batch.sum(axis=1))
        return weights + batch.sum()

    def batch(spoiled):
        rows = np.ones((2, 200), np.float32)
        rows[1, 7] = -1 if spoiled and jax.process_index() == 1 else 1
        return jax.make_array_from_process_local_data(split, rows)

    good, bad = batch(False), batch(True)
    for name, step in ("ours", jaxplace.jit(train)), ("jax", jax.jit(train)):
        weights = jax.device_put(np.float32(0), jax.NamedSharding(split.mesh, jax.P()))
        try:
            for number in range(1, 100):
                weights = step(weights, bad if number == 3 else good)
                if jax.process_index() == 0:  # Sees each result sooner, and makes checks of its own.
                    weights.block_until_ready()
                    jaxplace.check(jnp.bool_(True), "local")
        except jaxplace.CheckError as error:
            print(name, "raised at", number, repr(str(error)), flush=True)
        step(weights, good).block_until_ready()
        jaxplace.flush()

    train(weights, bad)
    try:
        jaxplace.flush()
    except jaxplace.CheckError as error:
        print("eager raised at flush", repr(str(error)), flush=True)
"""


def test_a_failure_in_one_shard_is_raised_on_every_process_at_the_same_call(script, tmp_path):
    command = "-m", "jaxplace", "run", "--processes", "2", "--devices", "2"
    output = python(*command, script(PROGRAM), cwd=tmp_path, timeout=100).stdout
    first, second = (re.findall(rf"^\[{rank}\] (.* raised at .*)", output, re.MULTILINE) for rank in (0, 1))
    assert first == second
    assert [line.split(" '")[0] for line in first] == [
        "ours raised at 36",
        "jax raised at 36",
        "eager raised at flush",
    ]
    assert all("got -1.0 in [200. 200. 200. 198.]" in line and "index [3, 7]" in line for line in first)
    assert "call 3 of train()" in first[0]
