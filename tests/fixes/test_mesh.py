"""`mesh` edits each spelling of a mesh, or splits a one-device step's batch, with the same results."""

import dataclasses
import json
import runpy

import jax
import pytest
from fixes.cases import assert_same, edited, proposals, write

import jaxplace
from jaxplace._cost import runs
from jaxplace._fixes.case import Case
from jaxplace._hardware.chips import PRESETS, Hardware
from jaxplace._model import times
from jaxplace._model.sites import UNKNOWN
from jaxplace._model.verdict import Verdict
from jaxplace._source.project import Project
from jaxplace._trace import folder

from support import fit, python

pytestmark = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")

ONE_HOST = Hardware(PRESETS["h100"], 4)
TWO_HOSTS = Hardware(dataclasses.replace(PRESETS["h100"], per_host=2), 4)
IMPORTS = "import numpy as np\nfrom jax.experimental import mesh_utils\nfrom jax.sharding import Mesh\n"
STEP = """
@jax.jit
def step(w, x, y):
    return w - 0.1 * jax.grad(lambda w: jnp.mean((jnp.tanh(x @ w).sum(1) - y) ** 2))(w)
w = jax.random.normal(jax.random.key(0), (8, 12))
x, y = np.linspace(-1, 1, 16 * 8, dtype="float32").reshape(16, 8), np.arange(16.0)
"""
ON_A_MESH = """
w = jax.device_put(w, jax.NamedSharding(mesh, jax.P(None, "model")))
x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
for _ in range(3):
    w = step(w, x, y)
"""
AUTO = "(jax.sharding.AxisType.Auto,) * 2"


def watched(path, hardware, limit=2**30):
    """Run a program for real, and return its variables and a case in which its step is slow."""
    with jaxplace.watch(output=path.parent / "trace"):
        names = runpy.run_path(str(path))
    (process,) = folder.load(path.parent / "trace").processes
    parts = [times.TimeShare(kind, UNKNOWN, 1.0) for kind in (times.ARITHMETIC, times.COLLECTIVES)]
    forecast = dataclasses.replace(runs.forecast(process, hardware), parts=parts)
    programs = list(process.programs.values())
    fields = {"programs": programs, "peak_program": programs[-1], "process": process, "forecast": forecast}
    verdict = Verdict(hardware, "cuda", True, "", 1, limit, **fields)
    return names, Case(verdict, Project(str(path)), ["python", str(path)], {})


def on_mesh(tmp_path, mesh, hardware=ONE_HOST, **options):
    path = write(tmp_path, IMPORTS + mesh + STEP + ON_A_MESH)
    original, case = watched(path, hardware, **options)
    return path, original, case


def meshes_after(path, original, case, proposal):
    """Run each variant for real, check its result, and return the meshes."""
    meshes = []
    for content in [edited(case, variant) for variant in proposal.variants]:
        path.write_bytes(content)
        fixed = runpy.run_path(str(path))
        assert_same(fixed["w"], original["w"])
        meshes.append(list(fixed["mesh"].shape.items()))
    return sorted(meshes)


@pytest.mark.parametrize(
    "mesh",
    [
        f'mesh = jax.make_mesh((4, 1), ("data", "model"), {AUTO})',
        f'mesh = jax.make_mesh((len(jax.devices()), 1), axis_types={AUTO}, axis_names=("data", "model"))',
        'mesh = Mesh(np.array(jax.devices()).reshape(4, 1), ("data", "model"))',
        'grid = np.array(jax.devices()).reshape(-1, 1)\nmesh = Mesh(grid, axis_names=["data", "model"])',
        'TP = 1\nmesh = Mesh(mesh_utils.create_device_mesh((4 // TP, TP)), ("data", "model"))',
        'AXES = ("data", "model")\nmesh = next(iter([Mesh(np.reshape(jax.devices(), (-1, 1)), AXES)]))',
    ],
)
def test_each_spelling_gets_the_other_splits(mesh, tmp_path):
    path, original, case = on_mesh(tmp_path, mesh)
    (proposal,) = proposals(case, "mesh")
    assert proposal.safe
    found = meshes_after(path, original, case, proposal)
    assert found == [[("data", 1), ("model", 4)], [("data", 2), ("model", 2)]]


@pytest.mark.parametrize(
    "use",
    ["rate = grid.shape[AXES[0]]", "def rate(m): return m.shape['data']", "MESH = [grid][0]; MESH.devices"],
)
def test_another_split_is_not_safe_if_the_program_looks_at_its_mesh(use, tmp_path):
    made = 'AXES = ("data", "model")\ngrid = Mesh(np.reshape(jax.devices(), (4, 1)), AXES)\nmesh = grid\n'
    (proposal,) = proposals(on_mesh(tmp_path, made + use)[2], "mesh")
    assert (proposal.is_edit, proposal.safe) == (True, False)


def test_the_axis_that_splits_layers_is_moved_within_a_host(tmp_path):
    path, original, case = on_mesh(
        tmp_path, 'mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("model", "data"))', TWO_HOSTS
    )
    (proposal,) = proposals(case, "mesh")
    assert meshes_after(path, original, case, proposal) == [
        [("data", n), ("model", 4 // n)] for n in (1, 2, 4)
    ]


def test_a_hybrid_mesh_gets_its_sizes_within_and_across_hosts(tmp_path):
    mesh = 'mesh = Mesh(mesh_utils.create_hybrid_device_mesh((2, 1), (2, 1)), ("data", "model"))'
    fake = "import types\nmesh_utils = types.SimpleNamespace(create_hybrid_device_mesh=lambda a, b: "
    fake += "np.array(jax.devices()).reshape(np.multiply(a, b)))\n"  # The real one needs two processes.
    _, _, case = on_mesh(tmp_path, fake + mesh, TWO_HOSTS)
    texts = [edited(case, variant).decode() for variant in proposals(case, "mesh")[0].variants]
    written = [text.partition("create_hybrid_device_mesh(")[2][:14] for text in texts]
    assert sorted(written) == ["(1, 2), (1, 2)", "(1, 2), (2, 1)"]


def test_other_numbers_of_devices_keep_the_original_and_a_second_edit_replaces_the_first(tmp_path):
    path, _, case = on_mesh(tmp_path, 'mesh = Mesh(np.reshape(jax.devices(), (-1, 1)), ("data", "model"))')
    path.write_bytes(edited(case, proposals(case, "mesh")[0].variants[0]) + b"print(mesh.devices.shape)\n")
    assert python(path, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}).stdout == "(2, 1)\n"
    _, case = watched(path, ONE_HOST)
    assert all(edited(case, each).count(b" if ") == 1 for each in proposals(case, "mesh")[0].variants)


def test_a_split_that_leaves_no_room_for_the_arguments_is_not_tried(tmp_path):
    mesh = 'mesh = Mesh(np.reshape(jax.devices(), (4, 1)), ("data", "model"))'
    _, _, case = on_mesh(tmp_path, mesh, limit=4 * (8 * 12 + 16 * 8) // 2)
    (variant,) = proposals(case, "mesh")[0].variants
    assert "as data=2, model=2, in place of data=4, model=1" in variant.message


@pytest.mark.parametrize(
    ("before", "size", "after", "doubt"),
    [
        ("import os", 'int(os.environ.get("TP", 1))', "", "overrides the settings"),
        ("TP = 1", "TP", "heads = 8 // TP", "overrides the settings"),
        ("", "1", 'rows = 4 * mesh.shape["data"]', "asks how its arrays or devices are split"),
    ],
)
def test_a_program_that_may_follow_its_split_needs_a_review(before, size, after, doubt, tmp_path):
    mesh = f'{before}\nmesh = Mesh(np.reshape(jax.devices(), (-1, {size})), ("data", "model"))\n{after}'
    (proposal,) = proposals(on_mesh(tmp_path, mesh)[2], "mesh")
    assert (proposal.safe, doubt in proposal.variants[0].message) == (False, True)


@pytest.mark.parametrize(
    "call",
    ["step(w, x[:rows], y[:rows])", "step(w, *(x[:rows], y[:rows]))", "step(w, y=y[:rows], x=x[:rows])"],
)
def test_a_one_device_step_gets_data_parallelism_and_still_takes_an_odd_batch(call, tmp_path):
    path = write(tmp_path, IMPORTS + STEP + f"for rows in (16, 16, 16, 7):\n    w = {call}\n")
    original, case = watched(path, ONE_HOST)
    (proposal,) = proposals(case, "mesh")
    assert proposal.safe
    path.write_bytes(edited(case, *proposal.variants))
    fixed, case = watched(path, ONE_HOST)
    assert_same(fixed["w"], original["w"])
    first = next(program for program in case.verdict.programs if program.function == "step")
    assert [leaf.replicas for leaf in first.arguments if leaf.parameter != "w"] == [1, 1]
    assert (first.devices, proposals(case, "mesh")) == (4, [])


@pytest.mark.parametrize(
    ("extra", "rows", "hardware", "is_edit"),
    [
        ("def save(): return jax.device_put(w, jax.devices()[0])", 16, ONE_HOST, True),
        ("", 7, ONE_HOST, False),
        ("", 16, TWO_HOSTS, False),
    ],
    ids=["an array is put on one device", "the rows do not divide", "two hosts"],
)
def test_data_parallelism_is_not_safe_everywhere(extra, rows, hardware, is_edit, tmp_path):
    loop = f"{extra}\nfor _ in range(3):\n    w = step(w, x[:{rows}], y[:{rows}])\n"
    (proposal,) = proposals(watched(write(tmp_path, IMPORTS + STEP + loop), hardware)[1], "mesh")
    assert (proposal.safe, proposal.is_edit) == (False, is_edit)


PERCEPTRON = """
import sys, jax, jax.numpy as jnp, numpy as np
tensor = int(sys.argv[1])
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, {tensor})), ("data", "model"))
def place(*axes): return jax.NamedSharding(mesh, jax.P(*axes))
layout = [place(None, "model"), place("model")]
weights = jax.jit(lambda: [jnp.ones((4096, 4096), "bfloat16")] * 2, out_shardings=layout)()
batch = jax.jit(lambda: jnp.ones((2**18, 4096), "bfloat16"), out_shardings=place("data"))()
def loss(weights, x): return jnp.square(jnp.tanh(x @ weights[0]) @ weights[1]).mean()
update = lambda weights, x: jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights, x))
step = jax.jit(update, donate_argnums=0, out_shardings=layout)
for _ in range(100):
    weights = step(weights, batch)
"""


@pytest.mark.compilers
def test_the_search_writes_the_split_that_trying_each_finds(script):
    each, _ = fit(
        script(PERCEPTRON.format(tensor="tensor")), "{tp}", flags=["--vary", "tp=1,2,4"], hardware="l40sx4"
    )
    (best,) = (result for result in json.loads(each.stdout)["results"] if result["best"])
    _, result = fit(script(PERCEPTRON.format(tensor=4)), "0", flags=["--fix"], hardware="l40sx4")
    (fix,) = (fix for fix in result["fixes"] if fix["applied"])
    assert f"model={best['variant']['tp']}, in place of data=1, model=4" in fix["message"]
    assert result["step_seconds"] == pytest.approx(best["step_seconds"], rel=0.01)
