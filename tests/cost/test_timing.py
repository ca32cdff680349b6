import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxplace._compile import hlo
from jaxplace._cost import collectives, groups, ranges, schedule, timing
from jaxplace._hardware.chips import parse
from jaxplace._model import times
from jaxplace._model.kernels import Work

H100 = parse("h100")
GB = 10**9


def compiled(function, *shapes, dtype="float32"):
    """The schedule that this machine's own compiler gives."""
    arguments = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return schedule.of(hlo.read(jax.jit(function).lower(*arguments).compile().as_text()))


def entry(*instructions, before=""):
    return before + "\nENTRY %main () -> f32[] {\n" + "".join(f"  {each}\n" for each in instructions) + "}"


def predicted(module, text, hardware="h100"):
    named = parse(hardware)
    return timing.predict(schedule.of(module(text), range(named.devices)), named)


def shares(prediction):
    kinds = {part.link or part.kind for part in prediction.parts}
    return {
        kind: sum(p.seconds for p in prediction.parts if (p.link or p.kind) == kind) / prediction.seconds
        for kind in kinds
    }


def test_the_flops_of_a_scanned_network_and_its_gradient_equal_a_count_by_hand():
    def loss(weights, x):
        return (lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0] ** 2).sum()

    found = timing.predict(compiled(jax.grad(loss, (0, 1)), (5, 128, 128), (64, 128)), H100)
    assert found.flops == 5 * 3 * 2 * 64 * 128 * 128
    assert sum(part.seconds for part in found.parts) == pytest.approx(found.seconds)
    assert {loop.trips for loop in found.loops} == {5}


def test_the_flops_of_a_strided_convolution_equal_a_count_by_hand():
    def convolved(x, w):
        return lax.conv_general_dilated(x, w, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    found = timing.predict(compiled(convolved, (4, 32, 32, 8), (3, 3, 8, 16)), H100)
    assert found.flops == 2 * (4 * 16 * 16 * 16) * (3 * 3 * 8)


@pytest.mark.parametrize(
    ("dtype", "options", "precision"),
    [
        ("bfloat16", {}, "bfloat16"),
        ("float16", {}, "float16"),
        ("float32", {}, "tf32"),
        ("float32", {"precision": "highest"}, "float32"),
    ],
)
def test_a_product_keeps_its_type_though_the_cpu_compiler_widens_it(dtype, options, precision):
    def twice(x, w):
        return jnp.dot(jnp.tanh(jnp.dot(x, w, **options)), w.T, **options)

    works = compiled(twice, (256, 512), (512, 512), dtype=dtype).works
    assert {work.dtype for work in works if work.flops} == {precision}


def product(dtype, attributes=""):
    return entry(
        f"%x = {dtype}[32768,32768]{{1,0}} parameter(0)",
        f"ROOT %y = f32[32768,32768]{{1,0}} dot(%x, %x), lhs_contracting_dims={{1}}, "
        f"rhs_contracting_dims={{1}}{attributes}, @1",
    )


@pytest.mark.parametrize(
    ("hardware", "dtype", "attributes", "teraflops"),
    [
        ("h100", "bf16", "", 989),
        ("h100", "f32", "", 494.5),
        ("h100", "f32", ", operand_precision={highest,highest}", 67),
        ("h100", "f32", ", algorithm=dot_bf16_bf16_f32_x3", 989 / 3),
        ("h100", "f8e4m3fn", "", 1979),
        ("h100", "f32", ", algorithm=dot_any_f8_any_f8_f32", 1979),
        ("v5e-1", "bf16", "", 197),
        ("a100-80", "f8e4m3fn", "", 312),
        ("a100-80", "s8", "", 624),
        ("t4", "bf16", "", 8.1),
        ("t4", "f16", "", 65),
        ("rtx4090", "f64", "", 1.3),
    ],
)
def test_a_large_product_runs_at_the_rate_of_its_type(module, hardware, dtype, attributes, teraflops):
    found = predicted(module, product(dtype, attributes), hardware)
    assert 0.45 < 2 * 32768**3 / found.seconds / (teraflops * 1e12) < 1


def test_the_share_of_the_peak_is_of_useful_flops_in_the_quick_type(module):
    def share(hardware, dtype, attributes=""):
        found = predicted(module, product(dtype, attributes), hardware)
        return found.peak_seconds / found.seconds

    assert share("t4", "bf16") < 8.1 / 65 < share("t4", "f16")
    assert share("h100", "f32", ", algorithm=dot_bf16_bf16_f32_x3") < 1 / 3
    assert share("h100", "bf16", ', metadata={op_name="checkpoint/rematted_computation/dot_general"}') == 0


def test_calls_of_cublas_cudnn_and_fused_attention_are_counted(module):
    text = entry(
        "%x = bf16[32,57,57,64]{3,2,1,0} parameter(0)",
        "%w = bf16[128,3,3,64]{3,2,1,0} parameter(1)",
        "%y = bf16[32,28,28,128]{3,2,1,0} parameter(2)",
        "%a = (bf16[32,57,57,64]{3,2,1,0}, u8[0]{0}) custom-call(%y, %w), dim_labels=b01f_o01i->b01f, "
        'custom_call_target="__cudnn$convBackwardInput"',
        "%b = (bf16[128,3,3,64]{3,2,1,0}, u8[0]{0}) custom-call(%x, %y), dim_labels=b01f_o01i->b01f, "
        'custom_call_target="__cudnn$convBackwardFilter"',
        '%c = (bf16[1152,1152]{1,0}, s8[64]{0}) custom-call(%w, %w), custom_call_target="__cublas$gemm", '
        'backend_config={"lhs_contracting_dimensions":["3"],"rhs_contracting_dimensions":["3"]}',
        '%d = bf16[2,8]{1,0} negate(%x), metadata={op_name="jit(f)/jaxplace_attention/neg"}',
        'ROOT %e = bf16[2,8]{1,0} add(%x, %x), metadata={op_name="jit(f)/jaxplace_forward_500_250_8/add"}',
    )
    convolution = 2 * 32 * 28 * 28 * 128 * 3 * 3 * 64
    flops = [work.flops for work in schedule.of(module(text)).works]
    assert flops == [convolution, convolution, 2 * 1152 * 1152 * 64, 16_000]


def test_a_fusion_that_updates_one_row_of_a_cache_touches_only_that_row(module):
    fused = """
%fused (cache: f32[1000,256], i: s32[]) -> f32[1000,256] {
  %cache = f32[1000,256]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %row = f32[1,256]{1,0} dynamic-slice(%cache, %i, %i), dynamic_slice_sizes={1,256}
  ROOT %new = f32[1000,256]{1,0} dynamic-update-slice(%cache, %row, %i, %i)
}"""
    text = entry(
        "%c = f32[1000,256]{1,0} parameter(0)",
        "%j = s32[] parameter(1)",
        "ROOT %f = f32[1000,256]{1,0} fusion(%c, %j), kind=kLoop, calls=%fused",
        before=fused,
    )
    (work,) = schedule.of(module(text)).works
    assert (work.read, work.written) == (1024 + 4, 1024)


def test_an_elementwise_kernel_takes_as_long_as_its_memory_traffic():
    found = timing.predict(compiled(lambda x, y: x + y, (GB // 4,), (GB // 4,)), H100)
    assert 0.85 < 3 * GB / found.seconds / 3352e9 < 0.95
    assert found.parts[0].kind == "memory"


def test_a_loop_of_unknown_length_and_an_unknown_call_are_named(module):
    found = timing.predict(
        compiled(lambda x: lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x @ x, x), (64, 64)), H100
    )
    assert found.is_floor
    assert found.gaps[0].reason == times.UNKNOWN_TRIPS
    text = entry(
        "%x = f32[1000000]{0} parameter(0)",
        'ROOT %y = f32[8]{0} custom-call(%x), custom_call_target="te_gemm", @4',
    )
    found = predicted(module, text)
    assert [(gap.site.line, gap.detail) for gap in found.gaps] == [(4, "te_gemm")]
    assert found.seconds > 4e6 / 3352e9


def test_ffts_and_solvers_are_timed():
    fft = timing.predict(compiled(jnp.fft.fft2, (4096, 4096), dtype="complex64"), H100)
    assert fft.seconds > 2 * 2 * 8 * 4096**2 / 3352e9
    cholesky = timing.predict(compiled(jnp.linalg.cholesky, (3000, 3000)), H100)
    assert cholesky.flops == pytest.approx(3000**3 / 3)


@pytest.mark.parametrize(
    ("written", "members"),
    [
        ("replica_groups={{0,8},{1,9}}", [0, 8]),
        ("replica_groups={}", list(range(16))),
        ("replica_groups=[2,8]<=[16]", list(range(8))),
        ("replica_groups=[8,2]<=[2,8]T(1,0)", [0, 8]),
        ("replica_groups=mesh['a'=2,'b'=8] {'a'}", [0, 8]),
        ("replica_groups=mesh['a'=2,'b'=8] {'a','b':(4)2}", [0, 1, 8, 9]),
        ("replica_groups=mesh['a'=8,'b'=2], device_ids=([2,8]T(1,0)) {'b'}", [0, 8]),
        ("source_target_pairs={{0,1},{1,0}}", [0, 1, 1, 0]),
    ],
)
def test_each_way_to_write_a_group(module, written, members):
    read = module(
        entry("%x = f32[] parameter(0)", f"ROOT %y = f32[] all-reduce(%x), {written}, channel_id=1")
    )
    assert groups.members(read.computations["main"].instructions["y"], 16) == members


def gather_beside_a_product(groups, overlapped):
    gather = (
        f"%start = (bf16[1]{{0}}, bf16[{GB // 2}]{{0}}) all-gather-start(%w), replica_groups={groups}, @2"
    )
    done = f"%done = bf16[{GB // 2}]{{0}} all-gather-done(%start)"
    multiply = "ROOT %y = bf16[16384,16384]{1,0} dot(%x, %x), lhs_contracting_dims={1}, "
    multiply += "rhs_contracting_dims={1}, @1"
    order = (gather, multiply, done) if overlapped else (gather, done, multiply)
    return entry("%x = bf16[16384,16384]{1,0} parameter(0)", "%w = bf16[1]{0} parameter(1)", *order)


def test_a_collective_costs_only_what_the_schedule_does_not_hide(module):
    hidden, exposed = (
        predicted(module, gather_beside_a_product("[1,8]<=[8]", o), "h100x8") for o in (True, False)
    )
    alone = shares(exposed)["NVLink"] * exposed.seconds
    assert 0.7 < GB * 7 / 8 / alone / 450e9 < 0.85
    assert 0 < shares(hidden)["NVLink"] * hidden.seconds < alone / 2


def all_reduce(nbytes, hardware):
    named = parse(hardware)
    return collectives.time(Work("all-reduce", read=nbytes), range(named.devices), named)[1]


def test_a_collectives_latency_grows_with_its_ring():
    latencies = [all_reduce(1024, f"h100x{count}") for count in (2, 4, 8, 16, 256)]
    assert latencies == sorted(set(latencies))
    assert 5e-6 < latencies[0] < latencies[-1] < 2e-4


def test_eight_pcie_gpus_share_their_hosts_bandwidth():
    def bus_bandwidth(chip, count):
        return GB * 2 * (count - 1) / count / all_reduce(GB, f"{chip}x{count}")

    assert bus_bandwidth("a100-80", 8) == pytest.approx(235e9, rel=0.1), (
        "the most that NCCL's own model expects"
    )
    assert bus_bandwidth("l40s", 8) < bus_bandwidth("rtx4090", 8) < bus_bandwidth("rtx4090", 2) / 2 < 16e9


def test_instances_have_their_own_networks():
    assert all_reduce(GB, "4xp4d.24xlarge") > 3 * all_reduce(GB, "a100-40x32")
    assert all_reduce(GB, "p4d.24xlarge") == all_reduce(GB, "a100-40x8")
    hardware = parse("a3-highgpu-8g x 4")
    assert (hardware.devices, hardware.chip.name, parse(hardware.name)) == (32, "h100", hardware)


def test_a_scatter_says_that_its_time_depends_on_its_indices(module):
    text = entry(
        "%t = f32[1000,1]{1,0} parameter(0)",
        "%i = s32[1000000,1]{1,0} parameter(1)",
        "%u = f32[1000000,1]{1,0} parameter(2)",
        "ROOT %s = f32[1000,1]{1,0} scatter(%t, %i, %u), update_window_dims={1}, to_apply=%add, @3",
    )
    found = predicted(module, text, "h200")
    assert [(gap.site.line, gap.reason) for gap in found.gaps] == [(3, times.DEPENDS_ON_INDICES)]
    plain = predicted(module, product("bf16"), "h200")
    assert ranges.of(found.parts, H100.chip, False)[1] > 2 > ranges.of(plain.parts, H100.chip, False)[1]


@pytest.mark.parametrize(
    ("hardware", "groups", "link"),
    [
        ("h100x16", "[2,8]<=[16]", "NVLink"),
        ("h100x16", "[8,2]<=[2,8]T(1,0)", "the network"),
        ("gb200x16", "[8,2]<=[2,8]T(1,0)", "NVLink"),
        ("rtx4090x4", "[1,4]<=[4]", "PCIe"),
        ("v5e-16", "[1,16]<=[16]", "ICI"),
    ],
)
def test_a_collective_waits_on_the_link_between_its_devices(module, hardware, groups, link):
    found = predicted(module, gather_beside_a_product(groups, False), hardware)
    assert [(part.link, part.site.line) for part in found.parts if part.link] == [(link, 2)]


def test_a_slower_network_makes_a_slower_collective(module):
    tasks, fast = (
        schedule.of(module(gather_beside_a_product("[1,16]<=[16]", False)), range(16)),
        parse("h100x16"),
    )
    slow = dataclasses.replace(fast, chip=dataclasses.replace(fast.chip, network_bandwidth=GB))
    waited = timing.predict(tasks, slow).parts[0]
    assert waited.seconds == pytest.approx(15 / 16 / 8, rel=0.12)


def test_an_offload_goes_at_the_hosts_bandwidth(module):
    text = entry(
        f"%x = u8[{GB}]{{0}} parameter(0)",
        f"%start = (u8[{GB}]{{0:S(5)}}, u8[{GB}]{{0}}, u32[]) copy-start(%x), @1",
        f"ROOT %done = u8[{GB}]{{0:S(5)}} copy-done(%start)",
    )
    assert 48 < 1 / predicted(module, text).seconds < 55, "GB/s, as on the H200"
