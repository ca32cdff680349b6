"""How long `fit` takes, beside tracing the same programs and compiling them once for the GPU.

It needs XLA's GPU compiler, and no GPU.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import Row, show

DECODER = Path(__file__).parent.parent / "examples/decoder.py"
SCAN = "    x, _ = jax.lax.scan(layer, embed.T[tokens[:, :-1]], stacked)\n"
UNROLLED = """\
    x = embed.T[tokens[:, :-1]]
    for index in range(size.layers):
        x, _ = layer(x, {name: weight[index] for name, weight in stacked.items()})
"""
COMPILE_ONLY = """\
key = jax.eval_shape(jax.random.key, 0)
jax.jit(new_state, out_shardings=layout).lower(key).compile()
state = jax.tree.map(lambda x, where: x.update(sharding=where), jax.eval_shape(new_state, key), layout)
tokens = jax.ShapeDtypeStruct((flags.batch, flags.context + 1), "int32", sharding=sharding(ROWS))
jax.jit(train_step, donate_argnums=0, out_shardings=(layout, sharding())).lower(state, tokens).compile()
"""
ABSENT_GPUS = """\
from jaxplace._runtime import plugins
plugins.expose_only("cuda")
import jax
from jaxplace._hardware.chips import PRESETS
from jaxplace._hardware.target_config import target_config
from jaxplace._jax import xla
jax.config.update("jax_platforms", "cpu")
jax.devices()
gpus = xla.absent_gpus(target_config(PRESETS["h100"]), 1, 8)
"""
EIGHT_BILLION = ["--size", "8b", "--batch", "64"]


def replaced(source, old, new):
    assert old in source, f"examples/decoder.py no longer has {old!r}"
    return source.replace(old, new)


def plain(source):
    """Return the decoder as a script that compiles its two large programs for H100s, and runs nothing."""
    source = replaced(source, "reshape(jax.devices(),", "reshape(gpus,")
    return ABSENT_GPUS + source[: source.index("state = jax.jit(new_state")] + COMPILE_ONLY


def resident_bytes(pid):
    """Return the memory of a process and all its descendants."""
    try:
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    except OSError:  # It has just ended.
        return 0
    return own + sum(map(resident_bytes, children.split()))


def measured(cache, *arguments):
    """Return the seconds that Python takes with these arguments, and the peak memory of all its processes."""
    begun, peak = time.perf_counter(), 0
    env = os.environ | {"JAXPLACE_CACHE_DIR": str(cache)}
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *arguments], env=env, stdout=output, stderr=output)
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.05)
        output.seek(0)
        assert process.returncode == 0, output.read()
    return time.perf_counter() - begun, peak


def rows():
    from jaxplace._runtime import plugins

    if missing := plugins.why_not("gpu"):
        print(f"fit is not measured, because {missing}.", file=sys.stderr)
        return
    scanned = DECODER.read_text()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for form, source in {"scanned": scanned, "unrolled": replaced(scanned, SCAN, UNROLLED)}.items():
            (folder / "train.py").write_text(source)
            (folder / "plain.py").write_text(plain(source))
            bare, _ = measured(folder / form, folder / "plain.py", *EIGHT_BILLION)
            fit = ["-m", "jaxplace", "fit", "--as", "h100x8", folder / "train.py", *EIGHT_BILLION]
            for run, goal in (("first", 1.05), ("second", 0.3)):
                seconds, _ = measured(folder / form, *fit)
                what = f"`fit` / tracing and compiling, {form} 8B, {run} run"
                yield Row(what, seconds / bare, f"{seconds:.1f} s against {bare:.1f} s", at_most=goal)
        fit = ["-m", "jaxplace", "fit", "--as", "h100x256", DECODER, "--size", "70b", "--batch", "256"]
        seconds, peak = measured(folder / "large", *fit)
        yield Row("`fit` of 72B on `h100x256`, seconds", seconds, at_most=60)
        yield Row("The same, GiB over all its processes", peak / 2**30, at_most=1.5)


if __name__ == "__main__":
    show(rows())
