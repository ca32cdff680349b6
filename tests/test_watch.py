"""Every way in which data crosses, with its exact size."""

import collections
import copy
import cProfile
import gc
import multiprocessing
import operator
import pickle
import re
import sys
import threading
import time
import warnings
import weakref

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxplace
from jaxplace._devices.labels import device_label
from jaxplace._jax import private
from jaxplace._ledger import ledger
from jaxplace._model.events import Read, Upload
from jaxplace._report import html

import probes
from support import python, real_accelerator, this_line

N, BYTES = 256, 1024
MIB = 2**20
simulated_only = pytest.mark.skipif(real_accelerator(), reason="a GPU does this differently")


def data():
    return np.arange(N, dtype=np.float32)


def crossed(action, *args):
    """(syncs, bytes to the host, bytes to the accelerator, bytes between accelerators)"""
    with jaxplace.watch() as trace:
        action(*args)
    assert not trace._recording.problems
    totals = trace.totals
    return totals.syncs, totals.to_host_bytes, totals.to_device_bytes, totals.between_devices_bytes


def ahead_of_time():
    compiled = jax.jit(lambda x, y: x + y).lower(data(), data()).compile()
    return lambda x: compiled(x, data())


def upload_cases():
    add = jax.jit(lambda x, y: x + y)
    first = jax.jit(lambda x, unused: x + x)
    static = jax.jit(lambda x, n, m: x * n * m, static_argnums=1, static_argnames="m")
    tree = jax.jit(lambda x, *, more: x + more["a"] + more["b"][0])
    stored = pickle.dumps(jnp.ones(N))
    return {
        "operator": (lambda x: x + data(), BYTES),
        "reflected operator": (lambda x: data() * x, BYTES),
        "Python scalar": (lambda x: x * 2.0, 4),
        "NumPy scalar": (lambda x: add(x, np.float32(2)), 4),
        "jit argument": (lambda x: add(x, data()), BYTES),
        "the same argument twice": (lambda x: add(*[data()] * 2), 2 * BYTES),
        "float64, narrowed first": (lambda x: add(x, np.ones(N)), BYTES),
        "unused argument": (lambda x: first(x, data()), 0),
        "static arguments": (lambda x: static(x, 2, m=3), 0),
        "keyword pytree": (lambda x: tree(x, more={"a": data(), "b": [data()]}), 2 * BYTES),
        "ahead of time": (ahead_of_time(), BYTES),
        "under vmap": (lambda x: jax.vmap(add)(x, data()), BYTES),
        "device_put": (lambda x: jax.device_put([data(), data()]), 2 * BYTES),
        "jnp.asarray": (lambda x: jnp.asarray(data()), BYTES),
        "from a callback": (
            lambda x: jax.make_array_from_callback((N,), x.sharding, lambda _: data()),
            BYTES,
        ),
        "unpickling": (lambda x: pickle.loads(stored), BYTES),
    }


@pytest.fixture(scope="module")
def uploads():
    return upload_cases()


UPLOADS = (
    *("operator", "reflected operator", "Python scalar", "NumPy scalar", "jit argument"),
    *("the same argument twice", "float64, narrowed first", "unused argument", "static arguments"),
    *("keyword pytree", "ahead of time", "under vmap", "device_put", "jnp.asarray", "from a callback"),
    "unpickling",
)


@pytest.mark.parametrize("name", UPLOADS)
def test_uploads_first_and_warm_agree_with_the_transfer_guard(name, uploads, capfd):
    assert tuple(uploads) == UPLOADS
    (action, nbytes), x = uploads[name], jax.device_put(data())
    witnessed = []
    for _ in ("first", "warm", "warm"):
        capfd.readouterr()
        with jax.transfer_guard_host_to_device("log_explicit"), jaxplace.watch() as trace:
            action(x)
        witnessed.append(re.findall(r"host-to-device transfer: (.*)", capfd.readouterr().err))
        assert (trace.totals.to_device_bytes, trace.totals.syncs) == (nbytes, 0)
        assert sum(tally.count for _, tally in trace._recording.tallies(Upload)) == len(witnessed[-1])
    shapes = [re.search(r"\[(\d*)\]", line) for line in witnessed[0]]
    if all(shapes):  # The guard gives no shape for a warm call, and another test may have warmed this one.
        assert sum(4 * int(shape[1] or 1) for shape in shapes) == nbytes


READS = {
    "np.asarray": np.asarray,
    "np.array": np.array,
    "a NumPy function": np.isfinite,
    "assignment to NumPy": lambda x: operator.setitem(np.empty(x.shape), ..., x),
    "device_get": jax.device_get,
    "tolist": lambda x: x.tolist(),
    "tobytes": lambda x: x.tobytes(),
    "str": str,
    "repr": repr,
    "pickle": pickle.dumps,
    "jaxplace.get": lambda x: jaxplace.get(x),
}
SCALAR_READS = {
    **{kind.__name__: kind for kind in (bool, int, float, complex, operator.index)},
    "item": lambda x: x.item(),
    "format": lambda x: f"{x:.1f}",
}


@pytest.mark.parametrize("name", READS | SCALAR_READS)
def test_a_read_waits_once_and_is_then_served_from_the_cache(name):
    read, x = (READS[name], jnp.ones(N)) if name in READS else (SCALAR_READS[name], jnp.ones((), int))
    assert crossed(lambda: (read(x), read(x))) == (1, x.nbytes, 0, 0)


@pytest.mark.parametrize("read", [*READS.values(), copy.deepcopy, jax.block_until_ready])
def test_the_cpus_own_traffic_is_free(read, host):
    with jax.default_device(host):
        assert crossed(lambda: read(jnp.asarray(data()) + data())) == (0, 0, 0, 0)


@simulated_only
def test_dlpack_and_the_buffer_protocol(host):
    assert crossed(np.from_dlpack, jnp.ones(N)) == crossed(memoryview, jnp.ones(N)) == (1, BYTES, 0, 0)
    x, half = jnp.arange(3.0), jnp.ones(2, jnp.bfloat16)
    with jaxplace.watch():
        assert np.frombuffer(x, np.float32).tolist() == [0, 1, 2]
        assert np.asarray(half).dtype == jnp.bfloat16


def test_waits():
    x, y = jnp.ones(N), jnp.ones(N)
    assert crossed(lambda: x.block_until_ready()) == crossed(jax.block_until_ready, [x, y]) == (1, 0, 0, 0)


def test_moves_between_the_host_and_the_accelerator(host, accelerator):
    assert crossed(jax.device_put, jnp.ones(N), host) == (1, BYTES, 0, 0)
    assert crossed(jax.device_put, jax.device_put(data(), host), accelerator) == (0, 0, BYTES, 0)
    assert crossed(jax.device_put, jnp.ones(N), accelerator) == (0, 0, 0, 0)
    with jaxplace.on("cpu"):
        uncommitted = jnp.ones(N)
    assert crossed(jnp.sin, uncommitted) == crossed(jnp.sin, uncommitted) == (0, 0, BYTES, 0)
    assert crossed(jaxplace.put, jnp.ones(N), "pinned_host") == (0, BYTES, 0, 0)


@simulated_only
def test_shardings(four_devices):
    mesh = Mesh(four_devices, "x")
    rows, copies = NamedSharding(mesh, PartitionSpec("x")), NamedSharding(mesh, PartitionSpec())
    assert crossed(jax.device_put, data(), rows) == (0, 0, BYTES, 0)
    assert crossed(jax.device_put, data(), copies) == (0, 0, 4 * BYTES, 0)
    assert crossed(jax.device_put, jnp.ones(N), four_devices[1]) == (0, 0, 0, BYTES)
    assert crossed(jax.device_put, jnp.ones(N), rows) == (0, 0, 0, BYTES * 3 // 4)
    assert crossed(jax.device_put, jnp.ones(N), copies) == (0, 0, 0, BYTES * 3)
    assert crossed(np.asarray, jax.device_put(data(), rows)) == (1, BYTES, 0, 0)
    add, mapped = jax.jit(operator.add, in_shardings=(rows, copies)), jax.pmap(jnp.sin)
    for _ in ("first", "warm"):
        assert crossed(add, data(), data()) == (0, 0, 5 * BYTES, 0)
        assert crossed(mapped, data().reshape(4, -1)) == (0, 0, BYTES, 0)


def test_a_closed_over_constant_is_uploaded_once():
    table, x = data(), jnp.ones(N)
    function = jax.jit(lambda x: jax.jit(lambda y: y * table)(x))
    assert crossed(function, x) == (0, 0, BYTES, 0)
    assert crossed(function, x) == (0, 0, 0, 0)


def test_callbacks():
    x = jnp.ones(N)
    function = jax.jit(lambda x: jax.pure_callback(lambda x: np.asarray(x)[:2], jnp.ones(2), x))
    for _ in ("first", "warm"):
        assert crossed(lambda: function(x).block_until_ready()) == (1, BYTES, 8, 0)


def test_a_function_that_was_warmed_up_before_is_understood():
    crossed(int)  # On a real accelerator, compilations are noted from the first watch on.
    x = jnp.ones((512, 512))
    calls_back = jax.jit(lambda x: jax.pure_callback(lambda x: x[0, 0], x[0, 0], x))
    sorts = jax.jit(lambda x, unused: jnp.sort(x).sum())
    for _ in range(2):
        jax.block_until_ready([calls_back(x), sorts(x, data())])
    assert crossed(lambda: calls_back(x).block_until_ready()) == (1, MIB, 4, 0)
    assert crossed(sorts, x, data()) == (0, 0, 0, 0)
    assert memory(lambda: sorts(x, data()))[0] >= 1


def test_a_ref_stays_where_it_is_and_dies_when_it_should():
    reference = jax.new_ref(jnp.zeros(MIB))
    bump = jax.jit(lambda reference: jax.ref.set(reference, ..., reference[...] + 1))
    for _ in ("first", "warm"):
        assert crossed(bump, reference) == (0, 0, 0, 0)
    assert memory(lambda: bump(jax.new_ref(jnp.zeros(MIB))))[1] == 0


def test_all_threads_and_children_are_watched_and_charged_to_the_users_line():
    with jaxplace.watch() as trace:
        thread = threading.Thread(target=lambda: float(jnp.ones(())))
        line = this_line() - 1
        thread.start(), thread.join()
        assert trace.totals["syncs"] == 1
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(probes.jitter, (1.0, np.random.default_rng(0)))
    reads = {(t.site.file, t.site.function): t for _, t in trace._recording.tallies(Read)}
    assert reads.keys() == {(__file__, thread_function()), (probes.__file__, "jitter")}
    assert reads[__file__, thread_function()].site.line == line
    assert [finding.rule for finding in trace.findings] == ["worker-opened-accelerator"]


def thread_function():
    return "test_all_threads_and_children_are_watched_and_charged_to_the_users_line.<locals>.<lambda>"


def memory(action):
    """How far the first accelerator's peak and final level rose."""
    gc.collect()
    with jaxplace.watch() as trace:
        label = device_label(jax.local_devices()[0])
        anchor = jax.device_put(np.zeros(0))
        before = trace._recording.processes[0].memory[label].live
        kept = action()
    del kept, anchor
    after = trace._recording.processes[0].memory[label]
    return round((after.peak - before) / MIB, 1), round((after.live - before) / MIB, 1)


def mib(size):
    return jax.device_put(np.zeros(size * MIB, np.uint8))


def test_memory_counts_release_deletion_donation_and_sharing(accelerator):
    def chain(step):
        x = mib(1)
        for _ in range(3):
            x = step(x)
        return x

    def deleted():
        x = mib(2)
        shards = x.addressable_shards
        x.delete()
        return x, shards, mib(1)

    def shared():
        x = mib(1)
        whole = jax.make_array_from_single_device_arrays(x.shape, x.sharding, [x])
        return jax.device_put(x, accelerator), whole, x.addressable_data(0)

    assert memory(lambda: chain(jax.jit(lambda x: x + 1))) == (2, 1)
    assert memory(lambda: chain(jax.jit(lambda x: x + 1, donate_argnums=0))) == (1, 1)
    halve = jax.jit(lambda x: x[::2], donate_argnums=0)
    with warnings.catch_warnings(action="ignore"):  # Only some releases warn that it cannot be used.
        for _ in ("first", "warm"):
            assert memory(lambda: halve(mib(2))) == (3, 1)
    assert memory(deleted) == (2, 1)
    assert memory(shared) == (1, 1)
    assert memory(lambda: jax.device_put(mib(1), may_alias=False)) == (2, 1)


def test_temporaries_are_what_the_compiled_program_reports():
    x, function = jnp.ones((512, 512)), jax.jit(lambda x: jnp.sort(x).sum())
    reported = function.lower(x).compile().memory_analysis().temp_size_in_bytes
    assert reported >= MIB
    for _ in ("first", "warm"):
        assert memory(lambda: function(x)) == (round(reported / MIB, 1), 0)


def test_each_warm_call_has_the_temporaries_of_its_own_compilation():
    def total(x, copies=1):
        return jnp.sort(jnp.tile(x, copies)).sum()

    function, small, large = jax.jit(total, static_argnames="copies"), jnp.ones(8), jnp.ones(MIB)
    with jaxplace.watch():
        function(small), function(large), function(small, copies=MIB // 8)
    assert memory(lambda: function(small)) == (0, 0)
    assert memory(lambda: function(large))[0] >= 4
    assert memory(lambda: function(small, copies=MIB // 8))[0] >= 4
    assert memory(lambda: jax.vmap(function)(small[None])) == (0, 0)


@simulated_only
def test_a_replica_that_is_kept_frees_the_others(four_devices):
    def keep_one():
        x = jax.device_put(np.zeros(MIB, np.uint8), NamedSharding(Mesh(four_devices, "x"), PartitionSpec()))
        x = jaxplace.put(x, "gpu:1")
        gc.collect()
        return x

    assert memory(keep_one) == (1, 0)


def test_deleting_arrays_whose_shards_were_seen_takes_linear_work():
    def calls_to_delete(count):
        with jaxplace.watch():
            arrays = jax.device_put([np.zeros(1)] * count)
            shards = [array.addressable_shards for array in arrays]
            profile = cProfile.Profile()
            profile.runcall(lambda: [array.delete() for array in arrays])
        assert len(shards) == count
        return sum(entry.callcount for entry in profile.getstats())

    assert calls_to_delete(400) < 4.5 * calls_to_delete(100)


def test_programs_and_steps_are_in_the_trace():
    step = jax.jit(lambda state, x: {"w": state["w"] + x}, donate_argnums=0)
    state = {"w": jnp.ones(N)}
    with jaxplace.watch() as trace:
        for _ in range(5):
            state, line = step(state, data()), this_line()
    (process,) = trace._recording.processes
    (program,) = process.programs.values()
    assert (program.site.line, program.aliased_bytes, program.argument_bytes) == (line, BYTES, 2 * BYTES)
    assert [(a.path, a.shape, a.donated) for a in program.arguments] == [
        ("state['w']", (N,), True),
        ("x", (N,), False),
    ]
    assert [step.number for step in process.steps] == [1, 2, 3, 4, 5]
    assert (trace.totals.steps, trace.totals.compiles) == (5, 1)


@pytest.mark.integration
def test_the_watchs_memory_its_trace_and_its_page_are_bounded(tmp_path):
    """One object kept for each step or read would be 75,000 between the first count and the last."""
    steps = 100_000
    step, x = jax.jit(lambda x: x + 1), jnp.zeros(())
    blocks = []
    with jaxplace.watch(output=tmp_path) as trace:
        for index in range(steps):
            x = step(x)
            float(x)
            if index % (steps // 4) == steps // 4 - 1:
                blocks.append(sys.getallocatedblocks())
    assert trace.totals.steps == steps
    assert max(blocks) - min(blocks) < 50_000
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2 * MIB
    assert len(html.render(trace._recording).encode()) < 5_000_000


def test_a_function_that_lacks_what_jax_had_on_it_is_reported():
    step = jax.jit(lambda x: x + 1)
    x = step(step(jnp.ones(())))
    del step._jit_info
    with jaxplace.watch() as trace:
        step(x)
    assert re.match(r"jaxplace: An event could not be recorded.*has no .*_jit_info", str(trace))


def test_the_peak_names_its_holders():
    with jaxplace.watch() as trace:
        first, line = jnp.zeros(32 * MIB, jnp.uint8), this_line()
        second = jnp.zeros(16 * MIB, jnp.uint8)
        del first, second
    (peak,) = [m for m in trace._recording.processes[0].memory.values() if m.peak >= 48 * MIB]
    ours = [(h.site.line, h.nbytes // MIB) for h in peak.holders if h.site.file == __file__]
    assert ours == [(line, 32), (line + 1, 16)]


def test_watching_keeps_no_array_alive():
    with jaxplace.watch():
        host_array = np.ones(MIB, np.float32)
        arrays = [jnp.sin(host_array), jnp.cos(host_array)]
        np.asarray(arrays[0])
        references = [weakref.ref(array) for array in (*arrays, host_array)]
        del arrays, host_array
        # JAX releases a NumPy operand at its next call after one of XLA's threads has done with it.
        for _ in range(200):
            jnp.ones(1).block_until_ready()
            gc.collect()
            if all(reference() is None for reference in references):
                break
            time.sleep(0.05)
        assert [reference() is None for reference in references] == [True] * 3


def test_watches_nest_and_work_beside_debug_nans_and_the_guard():
    log, zero = jax.jit(jnp.log), jnp.zeros(())
    with jaxplace.watch() as outer:
        log(zero + 1), log(zero + 1)
        with jax.debug_nans(True), pytest.raises(FloatingPointError):
            log(zero - 1)
        with jax.transfer_guard("disallow"), pytest.raises(Exception, match="Disallowed host-to-device"):
            log(data())
        log(data())
        before = outer.totals.to_device_bytes
        with jaxplace.watch() as inner:
            log(data())
        log(data())
    assert (inner.totals.to_device_bytes, outer.totals.to_device_bytes - before) == (BYTES, 2 * BYTES)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        log(zero - 1)


def test_every_hook_is_taken_out_afterwards():
    owners = [
        *map(private.lookup, ["pjit", "dispatch", "callback", "xla_bridge", "interpreters.pxla"]),
        type(jnp.ones(1)),
        private.lookup("config", "StateContextManager"),
        private.lookup("interpreters.pxla", "ExecuteReplicated"),
    ]

    def state():
        return [dict(vars(owner)) for owner in owners]

    crossed(int)  # The notes on compilations stay, and change nothing.
    before = state()
    with jaxplace.watch() as trace:
        assert state() != before
    assert state() == before
    float(jnp.ones(()) + 1)
    assert trace.totals.syncs == trace.totals.accelerator_computations == 0


def test_a_hook_that_jax_has_moved_is_an_error(monkeypatch):
    monkeypatch.delattr(private.lookup("interpreters.pxla"), "shard_args")
    original = private.lookup("xla_bridge", "_init_backend")
    before = (
        dict(vars(private.lookup("dispatch"))),
        dict(vars(private.lookup("interpreters.pxla", "InputsHandler"))),
    )
    with pytest.raises(jaxplace.UnsupportedJaxError, match="shard_args"), jaxplace.watch():
        pass
    assert private.lookup("xla_bridge", "_init_backend") is original
    assert (
        vars(private.lookup("dispatch")),
        vars(private.lookup("interpreters.pxla", "InputsHandler")),
    ) == before


def test_undoing_repair_inside_a_watch_leaves_nothing_behind():
    manager = private.lookup("config", "StateContextManager")
    before = dict(vars(manager)), jnp.zeros
    repair = jaxplace.repair()
    with jaxplace.watch():
        repair.undo()
    assert (vars(manager), jnp.zeros) == before


def test_a_failure_to_record_is_reported_and_breaks_nothing(monkeypatch):
    monkeypatch.setattr(ledger.Ledger, "grow", lambda *_: 1 / 0)
    with jaxplace.watch() as trace:
        assert float(jnp.ones(()) + 1) == 2
    assert "could not be recorded: ZeroDivisionError" in str(trace)


def test_with_no_accelerator_a_watch_says_so_and_a_budget_refuses():
    program = """
import jax, jaxplace
with jaxplace.watch() as trace: float(jax.numpy.ones(()))
print(trace)
with jaxplace.budget(syncs=0): pass
"""
    result = python("-c", program, env={"JAX_PLATFORMS": "cpu"}, check=False)
    assert "nothing to see" in result.stdout
    assert "no findings" not in result.stdout
    assert re.search("PlaceError: .* no accelerator to watch.*--jaxplace-simulate", result.stderr)


def test_naming_a_librarys_arguments_keeps_none_of_the_users_variables_alive():
    step = equinox.filter_jit(lambda x: x + 1)
    with jaxplace.watch():
        x = jnp.ones(MIB)
        first = weakref.ref(x)
        x = step(x)
        assert first() is None


def test_a_static_argument_is_compared_only_with_its_own_type():
    class Config:
        size = 3

        def __hash__(self):
            return hash(self.size)

        def __eq__(self, other):
            return self.size == other.size

    step = jax.jit(lambda x, config: x + 1, static_argnums=1)
    with jaxplace.watch() as trace:
        results = [step(np.float32(0), config) for config in (3, Config(), 3, Config())]
    assert (results, trace._recording.problems) == ([1] * 4, [])


def test_the_search_for_a_leak_does_not_go_through_the_programs_data(monkeypatch):
    def visited(rows):
        corpus = [[[word] for word in range(100)] for _ in range(rows)]
        kept = {"runs": {"first": {"outputs": []}}}  # Deeper than the data, so the search meets that first.
        seen = []
        with monkeypatch.context() as patch, jaxplace.watch() as trace:
            patch.setattr(gc, "get_objects", None)
            patch.setattr(gc, "is_tracked", lambda item: seen.append(None) or is_tracked(item))
            for index in range(20):
                kept["runs"]["first"]["outputs"].append(step(index))
        (finding,) = trace.findings
        assert "list `kept['runs']['first']['outputs']`" in finding.message
        del corpus
        return len(seen)

    is_tracked = gc.is_tracked
    step = jax.jit(lambda index: jnp.ones(2**18) * index)
    assert visited(2000) < 1.5 * visited(100)


@pytest.mark.parametrize("keeper", ["in a dict", "on a class", "one each step"])
def test_a_bounded_deque_is_no_leak_wherever_it_is_kept(keeper):
    class Recent:
        outputs = collections.deque(maxlen=64)  # noqa: RUF012

    by_name = {name: collections.deque(maxlen=64) for name in "abcdef"}
    everything = []
    step = jax.jit(lambda index: jnp.ones(2**18) * index)
    with jaxplace.watch() as trace:
        for index in range(40):
            output = step(index)
            if keeper == "one each step":
                everything.append(collections.deque([output], maxlen=64))
            else:
                (Recent.outputs if keeper == "on a class" else by_name["c"]).append(output)
    Recent.outputs.clear()
    assert ("growing-memory" in [finding.rule for finding in trace.findings]) == (keeper == "one each step")
