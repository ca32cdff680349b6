import dataclasses
import json

import pytest

import jaxplace
from jaxplace import _config
from jaxplace._hardware import spellings
from jaxplace._hardware.chips import PRESETS, Chip, parse
from jaxplace._hardware.target_config import target_config

from support import command, python, run_and_report

GIB = 2**30


@pytest.mark.parametrize(
    ("text", "name", "devices"),
    [
        (" H100x8 ", "h100x8", 8),
        ("a100-40x16", "a100-40x16", 16),
        ("a100-80", "a100-80x1", 1),
        ("RTX 4090", "rtx4090x1", 1),
        ("v5litepod-16", "v5e-16", 16),
        ("v4-32", "v4-32", 16),
        ("v5p", "v5p-8", 4),
        ("8xH100", "h100x8", 8),
        ("4 x RTX 4090", "rtx4090x4", 4),
        ("H100-80GB", "h100x1", 1),
        ("A100-80GB:8", "a100-80x8", 8),
        ("NVIDIA A100 80GB PCIe", "a100-80-pciex1", 1),
        ("RTX PRO 6000x2", "rtxpro6000x2", 2),
        ("rtx-a6000", "a6000x1", 1),
        ("p5.48xlarge", "h100x8", 8),
        ("a2-ultragpu-4g", "a100-80x4", 4),
        ("Standard_ND96isr_H100_v5", "h100x8", 8),
    ],
)
def test_names(text, name, devices):
    assert (parse(text).name, parse(text).devices) == (name, devices)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("a100x8", "a100-40 or a100-80"),
        ("h10x8", "h100"),
        ("h100x0", "from 1 to"),
        ("v4-7", "two cores"),
        ("v5e-24", "nearest is v5e-16 or v5e-32"),
        ("v6e-512", "nearest is v6e-256"),
        ("v5p-4", "nearest is v5p-8"),
        ("", "no hardware"),
    ],
)
def test_bad_names(text, says):
    with pytest.raises(jaxplace.PlaceError, match=says):
        parse(text)


def test_every_name_leads_back_to_its_chip():
    for chip in PRESETS.values():
        assert parse(chip.kind).chip == parse(parse(chip.name).name).chip == chip
        assert Chip(**json.loads(json.dumps(dataclasses.asdict(chip)))) == chip
    for other, name in spellings.OTHER_NAMES.items():
        assert parse(other).chip.name == name
    for instance, name in spellings.INSTANCES.items():
        assert (parse(instance).name, parse(instance).hosts) == (name, 1)


@pytest.mark.parametrize(
    ("name", "hosts", "each", "linked"),
    [
        ("h100x4", 1, 4, 4),
        ("h100x256", 32, 8, 8),
        ("h100x12", 2, 6, 6),
        ("gh200x4", 4, 1, 1),
        ("gb200x144", 36, 4, 72),
        ("v5e-8", 1, 8, 8),
        ("v5e-16", 4, 4, 16),
        ("v4-16", 2, 4, 8),
    ],
)
def test_hosts_and_links(name, hosts, each, linked):
    hardware = parse(name)
    assert (hardware.hosts, hardware.devices_per_host, hardware.linked_devices) == (hosts, each, linked)


def test_no_preset_has_more_memory_than_cuda_reports():
    totals = {"t4": 14.6, "l4": 22.05, "a10g": 22.1, "l40s": 44.4, "rtx4090": 23.5, "h200": 139.8}
    assert [name for name, total in totals.items() if PRESETS[name].memory > total * GIB] == []


def described(tmp_path, settings):
    (tmp_path / "pyproject.toml").write_text(f"[tool.jaxplace.hardware.ours]\n{settings}")
    return _config.load(tmp_path).chips[0]


OWN_GPU = """
memory = "47.4GiB"
capability = 8.9
multiprocessors = 142
memory-bandwidth = "960 GB/s"
tflops = { float32 = 91, float16 = 364 }
"""


def test_a_project_describes_a_gpu_that_is_like_no_other(tmp_path):
    chip = described(tmp_path, OWN_GPU)
    assert (chip.kind, chip.memory_bandwidth, chip.float16_flops) == ("ours", 960e9, 364e12)
    assert "major: 8 minor: 9" in target_config(chip)
    assert f"device_memory_size: {chip.memory}\n" in target_config(chip)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ('like = "h100"\nmemory = 94', 'memory: 94 needs a unit, as in "94GiB"'),
        ('like = "h100"\nmemory = "81920"', "needs a unit"),
        ('like = "h100"\nmemory_bandwidth = "3TB/s"', "Did you mean 'memory-bandwidth'"),
        ('like = "h100"\nnetwork-bandwidth = "400Gb/s"', "is in bits"),
        ('like = "h100"\ntflops = { float16 = -1 }', "above zero"),
        ('like = "l4"\nlink = "NVLink"', "needs a link-bandwidth"),
        ('like = "h1000"', "no hardware named"),
        ('memory = "24GiB"', "give capability, multiprocessors, memory-bandwidth, tflops"),
        (OWN_GPU.replace("8.9", "6.1"), "capability: 6.1 is not one of 7.0"),
    ],
)
def test_a_wrong_description_says_what_to_write(tmp_path, settings, says):
    with pytest.raises(_config.ConfigError, match=says):
        described(tmp_path, settings)


def test_a_project_adds_its_own(tmp_path):
    settings = '[tool.jaxplace.hardware.H100-NVL]\r\nlike = "h100"\r\nmemory = "94GiB"\r\n'
    (tmp_path / "pyproject.toml").write_text(settings, "utf-8-sig")
    listed = command("hardware", cwd=tmp_path).stdout
    assert [row.split()[1] for row in listed.splitlines() if "94.0 GiB" in row] == ["h100-nvlx8"]
    assert "Compiler for GPUs" in listed


BELIEVABLE = """
import os
import chex, jax, jax.numpy as jnp, numpy as np, pytest
from jax.experimental import mesh_utils, pallas
os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.5"
x = jnp.arange(1024.0) * 2
device, platform = x.device, jax.default_backend()
print(platform, device.platform, device.device_kind, repr(device), len(jax.devices(platform)), x[3])
print(device.memory_stats()["bytes_limit"] // 2**30, device.memory_stats()["bytes_in_use"])
print(jax.devices("cpu")[0].platform, mesh_utils.create_device_mesh((2, 4)).shape)
jax.make_mesh((8,), ("x",))
chex.assert_devices_available(8, platform)
chex.assert_tree_is_on_device(x, platform=platform)

q = jax.random.normal(jax.random.key(0), (1, 512, 2, 8))
def loss(q, how): return (jax.nn.dot_product_attention(q, q, q, is_causal=True, implementation=how)**2).sum()
both = [jax.jit(jax.value_and_grad(loss), static_argnums=1)(q, how) for how in ("cudnn", "xla")]
chex.assert_trees_all_close(*both, rtol=1e-4, atol=1e-4)
def kernel(x, out): out[...] = x[...]
with pytest.raises(ValueError, match="interpret=True"):
    pallas.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
"""


@pytest.mark.parametrize(
    ("hardware", "first", "limit"),
    [
        ("h100x8", "gpu gpu NVIDIA H100 80GB HBM3 CudaDevice(id=0) 8 6.0", 39),
        pytest.param(
            "v5e-8",
            "tpu tpu TPU v5 lite TpuDevice(id=0, process_index=0, coords=(0,0,0), core_on_chip=0) 8 6.0",
            15,
            marks=pytest.mark.integration,
        ),
    ],
)
def test_the_stand_in_is_believable(script, hardware, first, limit):
    result, report = run_and_report(script(BELIEVABLE), "--as", hardware)
    assert result.stdout.splitlines() == [first, f"{limit} 4096", "cpu (2, 4)"]
    assert any("cuDNN attention ran as XLA's" in note for note in report["assumptions"])
    assert f"a simulated {hardware}" in result.stderr


def test_a_program_that_chose_cuda_is_told_of_no_other_name():
    program = "import jax, jaxplace; jaxplace.simulate(); jax.config.update('jax_platforms', 'cuda')\n"
    result = python("-c", program + "print(len(jax.devices('cuda'))); jaxplace.device('cpu')", check=False)
    assert result.stdout == "1\n"
    assert "JAX_PLATFORMS=cuda,cpu" in result.stderr


def test_pytest_as(script):
    test = script(
        "import jax\ndef test_it(): assert [d.device_kind for d in jax.devices()] == ['Tesla T4'] * 2"
    )
    assert "1 passed" in python("-m", "pytest", "--jaxplace-as", "T4x2", test, cwd=test.parent).stdout


def test_estimate_answers_for_one_call_from_shapes():
    import jax

    step = jax.jit(lambda state, batch: state + batch.sum(), donate_argnums=0)
    state, batch = jax.ShapeDtypeStruct((2**32,), "float32"), jax.ShapeDtypeStruct((1024,), "float32")
    here, small = jaxplace.estimate(step, state, batch), jaxplace.estimate(step, state, batch, hardware="t4")
    assert (here.argument_bytes, here.output_bytes) == (16 * GIB + 4096, 0)
    assert (small.peak_bytes // GIB, small.limit_bytes // GIB, small.fits) == (16, 10, False)
    rows = jax.NamedSharding(jax.sharding.AbstractMesh((8,), ("x",)), jax.P("x"))
    assert jaxplace.estimate(step, state.update(sharding=rows), batch, hardware="t4x8").fits
    with pytest.raises(jaxplace.PlaceError, match="sharded over 8 devices"):
        jaxplace.estimate(step, state.update(sharding=rows), batch, hardware="t4")


@pytest.mark.parametrize("hardware", [None, "t4"])
def test_arrays_in_pinned_host_memory_are_not_the_devices(hardware):
    import jax

    host = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    update = jax.jit(lambda x: jax.device_put(x, jax.memory.Space.Device) + 1, out_shardings=host)
    moments = jax.ShapeDtypeStruct((2**20,), "float32", sharding=host)
    sizes = jaxplace.estimate(update, moments, hardware=hardware)
    assert (sizes.argument_bytes, sizes.output_bytes) == (0, 0)


def test_a_flag_beats_a_projects_price_which_beats_the_list(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.jaxplace.prices]\nH100-80GB = 2\nl4 = 0.25\nrtx4060 = 0")
    monkeypatch.chdir(tmp_path)
    prices = _config.prices(["l4=$0.30,v5p=3"])
    assert [prices[name] for name in ("h100", "l4", "v5p", "rtx4060")] == [
        (2, ""),
        (0.3, ""),
        (3, ""),
        (0, ""),
    ]
    assert "2026" in prices["a100-80"].source


@pytest.mark.parametrize(
    ("flag", "says"),
    [
        ("h100", "such as h100=2.50"),
        ("h100=-1", "above zero"),
        ("h100=nan", "above zero"),
        ("h100x8=20", "for one device"),
        ("h10=2", "Did you mean"),
    ],
)
def test_bad_prices(flag, says):
    with pytest.raises(_config.ConfigError, match=says):
        _config.prices([flag])
