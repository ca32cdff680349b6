"""Resumes, trains, saves in every usual way, deletes old saves, and checks that it sees all that."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import safetensors.flax

step = jax.jit(lambda state: {"w": state["w"] + 1})
state = {"w": jnp.ones((1024, 1024))}
with ocp.CheckpointManager(
    os.path.abspath("orbax"), options=ocp.CheckpointManagerOptions(max_to_keep=2)
) as manager:
    first = 0 if manager.latest_step() is None else manager.latest_step() + 1
    if first:
        state = manager.restore(first - 1, args=ocp.args.StandardRestore(state))
    for index in range(first, first + 3):
        state = step(state)
        manager.save(index, args=ocp.args.StandardSave(state))
    manager.wait_until_finished()
    assert sorted(path.name for path in Path("orbax").iterdir()) == [str(first + 1), str(first + 2)]
    assert manager.restore(index, args=ocp.args.StandardRestore(state))["w"].shape == (1024, 1024)
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(os.path.abspath("latest"), state, force=True)

np.savez("state.npz", **state)
np.save("weights.npy", state["w"])
with open("state.pickle.new", "wb") as file:
    pickle.dump(state, file)
os.replace("state.pickle.new", "state.pickle")
Path("state.msgpack").write_bytes(flax.serialization.to_bytes(state))
safetensors.flax.save_file(dict(state), "state.safetensors")
shutil.rmtree("samples", ignore_errors=True)
os.makedirs("samples/new")
Path(f"samples/new/{first}").touch()
shutil.copy("weights.npy", "samples")
with open("log.txt", "a") as file:
    print(first, file=file)

assert [str(path) for path in sorted(Path("samples").rglob("*"))] == [
    "samples/new",
    f"samples/new/{first}",
    "samples/weights.npy",
]
assert Path("log.txt").read_text().split() == ["0", "3"][: first // 3 + 1]
loaded = [np.load("state.npz")["w"], safetensors.flax.load_file("state.safetensors")["w"]]
loaded += [pickle.loads(Path("state.pickle").read_bytes())["w"], np.load("samples/weights.npy")]
print("loaded", [float(array[-1, -1]) for array in loaded], file=sys.stderr)
