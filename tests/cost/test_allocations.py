"""XLA's allocator and autotuner, on requests that are written by hand."""

import itertools
import random

import pytest

from jaxplace._cost import causes, margins, remedies
from jaxplace._cost.arena import Arena
from jaxplace._cost.outlooks import Outlook
from jaxplace._hardware import allocator
from jaxplace._hardware.allocator import PoolLayout
from jaxplace._hardware.chips import parse
from jaxplace._model.memory import BottleneckKind, Memory, MemoryRequest, RemedyKind, Tuning
from jaxplace._model.recording import Planned, Process, Recording
from jaxplace._model.sites import Site
from jaxplace._report import bottlenecks

MIB, GIB = 2**20, 2**30
H100 = parse("h100x8")
FIXED = {allocator.FRACTION: "0.75"}  # 59.3 GiB.


def test_a_request_takes_the_smallest_hole_and_splits_it_only_if_much_is_left():
    arena = Arena(PoolLayout.PARTITIONED, 100 * GIB)
    large, _, small, _ = (arena.allocate(size * MIB)[0] for size in (1000, 1, 200, 1))
    arena.release(large)
    arena.release(small)
    assert arena.allocate(101 * MIB)[0] == small
    assert arena.allocate(800 * MIB - 1)[0] == (large.start, 800 * MIB)


@pytest.mark.parametrize(
    ("layout", "largest_free"), [(PoolLayout.PARTITIONED, 10), (PoolLayout.ONE_REGION, 20)]
)
def test_only_a_partitioned_pool_keeps_its_end_for_last(layout, largest_free):
    arena = Arena(layout, 31 * GIB)
    first, _ = arena.allocate(20 * GIB)
    arena.allocate(GIB)
    arena.release(first)
    arena.allocate(10 * GIB)
    assert arena.largest_free == largest_free * GIB


@pytest.mark.parametrize("layout", [PoolLayout.PARTITIONED, PoolLayout.ONE_REGION, PoolLayout.REGIONS])
def test_blocks_never_overlap_and_all_merge_again(layout):
    draw, arena, live = random.Random(0), Arena(layout, 64 * GIB, growth=8 * GIB), []
    for _ in range(2000):
        if live and draw.random() < 0.48:
            arena.release(live.pop(draw.randrange(len(live))))
        else:
            live.append(arena.allocate(int(2 ** draw.uniform(0, 33)))[0])
        assert all(a.end <= b.start for a, b in itertools.pairwise(sorted(live)))
        assert arena.in_use == sum(block.nbytes for block in live)
    for block in live:
        arena.release(block)
    assert arena.largest_free >= (64 if layout != PoolLayout.REGIONS else 8) * GIB


class Script:
    """Builds a process from requests. Sizes are GiB, and a line stands for a site."""

    def __init__(self, environment=FIXED, **plan):
        pool = allocator.pool(H100.chip, environment, grows=True)
        self.process = Process(pool=pool, plans={1: Planned("cuda", **plan)}, memory={"gpu:0": Memory()})
        self.sizes, self.freed, self.level = [], [], 0

    def make(self, line, *sizes, temporaries=0, **fields):
        arrays = tuple(int(size * GIB) for size in sizes)
        fields |= {"temporaries": temporaries * GIB, "program": 1 if temporaries else 0}
        request = MemoryRequest(Site("train.py", line), "gpu:0,1", tuple(self.freed), arrays, **fields)
        self.process.requests.append(request)
        self.freed.clear()
        self.sizes += arrays
        self.level += 0 if request.is_pinned else sum(arrays)
        memory = self.process.memory["gpu:0"]
        memory.peak = max(memory.peak, self.level + request.temporaries)
        return len(self.sizes) - 1

    def free(self, block):
        self.freed.append(block)
        self.level -= self.sizes[block]

    def tune(self, line, *sizes, is_certain=True):
        sizes = tuple(size * GIB for size in sizes)
        self.make(line, tuning=Tuning(Site("model.py", 1), "dot_general", "", sizes, is_certain))

    def margin(self):
        margin = margins.measure(H100, Recording([self.process]))
        assert sum(cause.nbytes for cause in causes.of_peak(margin)) == margin.peak
        return margin


def fits(margin):
    return margin.peak <= margin.limit


def kinds_of_remedy(margin):
    return [remedy.kind for remedy in remedies.of(H100.chip, margin)]


def cast_then_cache(cache, environment=FIXED):
    script = Script(environment)
    for weight in [script.make(1, 1) for _ in range(40)]:
        script.make(2, 0.5)
        script.free(weight)
    script.make(3, cache)
    return script.margin()


def test_holes_fail_a_request_that_the_sum_has_room_for():
    margin = cast_then_cache(30)
    hole = margin.bottleneck
    assert (fits(margin), margin.near, margin.in_use, hole.kind) == (
        False,
        False,
        50 * GIB,
        BottleneckKind.FRAGMENTATION,
    )
    assert (hole.site.line, hole.source.line, hole.in_use, hole.largest_free) == (3, 2, 20 * GIB, 20.5 * GIB)
    assert {c.cause: (c.site.line, c.nbytes) for c in causes.of_peak(margin)}["fragmentation"] == (
        2,
        20.5 * GIB,
    )
    assert fits(cast_then_cache(15))


@pytest.mark.parametrize(
    ("temporaries", "is_collective", "why"),
    [
        (8, False, "8.0 GiB in one piece, with 1.0 GiB in use and no hole larger than 6.0 GiB"),
        (55, False, "55.0 GiB in one piece, with 1.0 GiB in use and no hole larger than 6.0 GiB"),
        (4, True, "4.0 GiB of temporaries, with 1.0 GiB in use. A program on all the GPUs cannot"),
    ],
)
def test_a_bottleneck_says_why_no_hole_will_do(temporaries, is_collective, why):
    script = Script(is_collective=is_collective)
    first = script.make(1, 6)
    script.make(2, 1)
    script.free(first)
    script.make(3, temporaries=temporaries)
    assert why in bottlenecks.describe(script.margin().bottleneck)


def test_padding_is_not_blamed_on_holes():
    script = Script(FIXED | {"XLA_FLAGS": "--xla_gpu_enable_allocator_spatial_partitioning=false"})
    for _ in range(20):
        larger = script.make(1, 1)
        script.make(2, 0.01)
        script.free(larger)
        script.make(3, 0.9)  # It gets the whole hole.
    assert "rounds blocks up" in bottlenecks.describe(script.margin().bottleneck)


def test_a_remedy_for_holes_is_one_under_which_it_fits():
    (fraction,) = remedies.of(H100.chip, cast_then_cache(30))
    assert fits(cast_then_cache(30, {allocator.FRACTION: fraction.value}))
    assert not fits(cast_then_cache(30, {allocator.FRACTION: str(float(fraction.value) - 0.01)}))
    assert kinds_of_remedy(cast_then_cache(39)) == [RemedyKind.NO_POOL]
    assert fits(cast_then_cache(39, {allocator.KIND: "cuda_async"}))
    assert kinds_of_remedy(cast_then_cache(60)) == []


def test_regions_never_merge():
    script = Script(FIXED | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    script.free(script.make(1, 17))
    script.make(2, 33)
    margin = script.margin()
    assert (fits(margin), margin.bottleneck.largest_free, margin.bottleneck.source.line) == (
        False,
        32 * GIB,
        1,
    )
    assert kinds_of_remedy(margin) == [RemedyKind.PREALLOCATE]


def test_the_regions_that_the_autotuner_claims_are_kept():
    def after(is_tuned):
        script = Script(FIXED | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
        if is_tuned:
            script.tune(1, 5, 5)  # Regions of 8 and 8 GiB, and one of 16 for the second result.
        script.make(2, 30)
        return script.margin()

    assert (fits(after(False)), fits(after(True))) == (True, False)


@pytest.mark.parametrize(
    ("size", "is_certain", "verdict"),
    [(17, True, (True, False)), (24, True, (False, False)), (24, False, (False, True))],
)
def test_the_autotuner_needs_its_operands_and_one_result_beside_the_live_arrays(size, is_certain, verdict):
    script = Script()
    script.make(1, size)
    script.tune(2, size, size, is_certain=is_certain)
    script.make(2, size)
    margin = script.margin()
    assert (fits(margin), margin.near) == verdict
    assert (margin.needed, margin.in_use) == (3 * size * GIB + 32 * MIB, 2 * size * GIB)
    assert margin.peak == (margin.in_use if fits(margin) else margin.needed)
    assert fits(margin) or kinds_of_remedy(margin) == [RemedyKind.COMPILE_FIRST, RemedyKind.FRACTION]


@pytest.mark.parametrize(
    ("arrays", "temporaries", "is_collective", "verdict"),
    [
        (55, 15, False, (True, False)),
        (20, 45, False, (False, True)),
        (55, 15, True, (False, True)),
        (40, 15, True, (True, False)),
        (70, 15, True, (False, False)),
    ],
)
def test_what_a_pool_adds_is_a_separate_piece(arrays, temporaries, is_collective, verdict):
    script = Script({}, is_collective=is_collective)
    script.make(1, *[1] * arrays)
    script.make(2, temporaries=temporaries)
    margin = script.margin()
    assert (fits(margin), margin.near) == verdict
    if verdict == (False, True):
        assert (margin.bottleneck.kind, margin.limit) == (BottleneckKind.GROWTH, script.process.pool.reserved)
        assert kinds_of_remedy(margin) == [RemedyKind.FRACTION]


@pytest.mark.parametrize(
    ("parked", "offloaded", "has_room"), [(60, 0, True), (100, 0, False), (60, 10, False)]
)
def test_pinned_memory_has_a_limit(parked, offloaded, has_room):
    script = Script(on_host=offloaded * GIB)
    script.make(1, *[1] * parked, is_pinned=True)
    script.make(2, temporaries=1)
    margin = script.margin()
    assert fits(margin) == has_room
    if not has_room:
        (remedy,) = remedies.of(H100.chip, margin)
        assert (margin.bottleneck.kind, margin.limit, remedy.value) == (
            BottleneckKind.PINNED,
            64 * GIB,
            "128",
        )


def test_a_request_for_other_devices_takes_nothing_here():
    script = Script()
    script.make(1, 40)
    script.process.requests.append(MemoryRequest(Site(), "gpu:1,10", arrays=(40 * GIB,)))
    assert script.margin().needed == 40 * GIB


def test_a_program_that_offloads_has_a_wider_range():
    plain, offloading = (Outlook.MOST.temporaries(2**33, Planned("cuda", on_host=n)) for n in (0, 2**30))
    assert plain < 2**33 / 0.88 < offloading
