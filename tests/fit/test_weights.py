"""Large files are loaded from their headers, and what decides shapes keeps its real values."""

import json
import math

import numpy as np

from support import python

# The allowances are made small, so that these files are past them.
VALUES = """
import numpy as np
from jaxplace._dry_run.data import unread, weights
weights.install()
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
import jax, jax.numpy as jnp, safetensors.flax

real = np.arange(2**19, dtype=np.float32).reshape(512, 1024)
data = {"w": real, "ids": real.astype(np.int32), "mask": np.tile(real > 9, (4, 1)), "bias": real[1]}
save_file(data, "a.safetensors"), save_file(data, "fits.safetensors")
np.savez("a.npz", **data), np.savez_compressed("packed.npz", **data), np.save("a.npy", real.T)
assert type(np.load("a.npy")) is type(load_file("fits.safetensors")["w"]) is np.ndarray
weights.for_files.left = 0

for name, load, is_made_up in [
    ("a.safetensors", load_file, True), ("a.safetensors", safetensors.flax.load_file, True),
    ("packed.npz", np.load, True), ("a.npz", np.load, False),
]:
    loaded = load(name)
    expected = data | {"w": real * (not is_made_up)}
    assert all(np.array_equal(loaded[key], expected[key]) for key in data), name
    assert isinstance(loaded["w"], jax.Array) == (load is safetensors.flax.load_file)
with safe_open("a.safetensors", framework="np") as file:
    assert file.get_slice("w")[:8, 4:].shape == (8, 1020) and file.get_slice("w").get_shape() == [512, 1024]
    assert file.get_slice("ids")[1, 2] == 1026 and sorted(file.keys()) == sorted(data)

mapped = np.load("a.npy")
mapped[0, 0] = 5
mapped *= 2
assert (mapped[0, 0], mapped[1, 0], np.load("a.npy")[0, 0]) == (10, 2, 0)

def in_place(w):
    w[0] = 1
    w += w
    return w

OPERATIONS = [
    lambda w: w.astype(jnp.bfloat16), lambda w: w.T.copy(), lambda w: w.T.reshape(-1), lambda w: w * 0.5 + 1,
    lambda w: np.stack([w, w], axis=1), lambda w: np.concatenate((w, real.astype("f8"))), in_place,
    lambda w: np.ascontiguousarray(w.T), lambda w: np.array(w, "f2"), lambda w: np.asarray(w).flatten(),
    lambda w: np.vstack([w, w]), lambda w: w[np.arange(512)[::-1]], lambda w: np.repeat(w, 2, 0),
    lambda w: np.split(w, 2)[1].astype("f8"), lambda w: np.reshape(np.transpose(w), (2, -1)),
]
np.seterr(over="ignore")
for number, operation in enumerate(OPERATIONS):
    expected = operation(real.copy())
    unread.for_results.left = 2**30
    assert np.array_equal(operation(np.load("a.npz")["w"]), expected), number
    unread.for_results.left = 0
    for source in (np.load("a.npz"), load_file("a.safetensors")):
        result = operation(source["w"])
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), number
        assert not result.flags.writeable and not result.any(), number  # It lies on the mapping of zeros.
w = np.load("a.npz")["w"]
assert (w > 9).sum() == 2**19 - 10 and w.max() == real.max() and np.array_equal(w[:4] / 2, real[:4] / 2)
assert jax.jit(jnp.max)(w) == jax.device_put(w).max() == (jnp.ones(1024) * w).max() == real.max()
assert np.isfinite(load_file("a.safetensors")["w"]).all() and "1." in repr(w)
"""


def test_values_are_real_wherever_they_can_be_and_shapes_always(tmp_path):
    python("-c", VALUES, cwd=tmp_path, env={"JAX_PLATFORMS": "cpu"})


def write_sparse_shard(path, names, shape):
    size = math.prod(shape) * 2
    header = {
        name: {"dtype": "BF16", "shape": shape, "data_offsets": [index * size, (index + 1) * size]}
        for index, name in enumerate(names)
    }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size * len(names))


SIXTEEN_GIB = """
import glob, resource, sys
import jaxplace
from jaxplace._dry_run.data import weights
weights.install()
jaxplace.simulate(hardware="h100", dry=True)
import jax, jax.numpy as jnp, numpy as np, safetensors.flax, safetensors.numpy

with jaxplace.watch() as trace:
    shards = [safetensors.numpy.load_file(name) for name in sorted(glob.glob("*.safetensors"))]
    layers = [np.ascontiguousarray(w.T).astype("float32") for shard in shards for w in shard.values()]
    params = [jax.device_put(np.stack(layers).astype(jnp.bfloat16))]
    params.append(safetensors.flax.load_file("0.safetensors"))
    params.append(jax.device_put(np.load("table.npy").astype("float16")))
if sys.platform == "linux":  # There, ru_maxrss starts at the parent's.
    peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
else:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(trace.totals.peak_accelerator_bytes // 2**30, peak < 2**30, "was not read" in str(trace))
"""


def test_sixteen_gibibytes_of_shards_take_little_memory(tmp_path):
    for shard in range(4):
        write_sparse_shard(tmp_path / f"{shard}.safetensors", [f"w{n}" for n in range(32)], [4096, 16384])
    np.lib.format.open_memmap(tmp_path / "table.npy", "w+", "float32", (2**15, 2**15))
    assert python("-c", SIXTEEN_GIB, cwd=tmp_path).stdout == f"{16 + 4 + 2} True True\n"
