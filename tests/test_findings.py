"""Each kind of fault in several spellings, and the good practice that looks most like it."""

import gc
import importlib
import inspect
import io
import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import equinox
import flax.serialization
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxplace
from jaxplace._findings import RULES
from jaxplace._model.events import Read

import probes
from support import blamed_lines, marked_lines, run_and_report, this_line

BIG = (1024, 1024)
step = jax.jit(lambda weights: (weights * 0.5, weights.sum()))
CASES = []


def case(function):
    CASES.append(function)
    return function


def cpu():
    return jax.local_devices(backend="cpu")[0]


@case
def reads_at_each_step():
    weights = jnp.ones(4)
    for _ in range(20):
        weights, loss = step(weights)
        assert loss < 10  # finding: sync-in-loop
        loss.item()  # finding: sync-in-loop
        np.asarray(weights)  # finding: sync-in-loop
        weights.block_until_ready()  # finding: sync-in-loop
        jax.device_put(weights, cpu())  # Cached by now, as on a GPU.
        jax.device_put(weights + 1, cpu())  # finding: sync-in-loop
        float(loss)  # Cached by now.
        bool(loss > 0)  # jaxplace: ignore[sync-in-loop]
        bool(loss > 0)  # jaxplace: ignore[round-trip]  # finding: sync-in-loop


@case
def reads_in_an_eager_loop():
    params = [jnp.ones(4)] * 5
    for _ in range(20):
        loss, gradients = jax.value_and_grad(lambda p: sum(jnp.sum(jnp.sin(w)) for w in p[:1]))(params)
        params = jax.tree.map(lambda p, g: p - g, params, gradients)
        float(loss)  # finding: sync-in-loop


@case
def reads_beside_a_jitted_update_for_each_leaf():
    gradients_of = jax.jit(lambda params: (params[0].sum(), [p * 0.1 for p in params]))
    params, update, evaluate = [jnp.ones(4)] * 5, jax.jit(lambda p, g: p - g), jax.jit(lambda p: p.mean())
    for index in range(50):
        loss, gradients = gradients_of(params)
        params = jax.tree.map(update, params, gradients)
        float(loss)  # finding: sync-in-loop
        if index % 5 == 0:
            float(evaluate(params[0]))


@case
def reads_in_an_evaluation_loop_inside_a_long_run():
    weights, evaluate = jnp.ones(4), jax.jit(lambda weights: weights.mean())
    for _ in range(2):
        for _ in range(300):
            weights, _ = step(weights)
        for _ in range(10):
            float(evaluate(weights))  # finding: sync-in-loop


@case
def reads_rarely_late_or_one_step_behind():
    weights, losses, eager = jnp.ones(4), [], jnp.ones(4)
    for index in range(300):
        weights, loss = step(weights)
        losses.append(loss)
        if index % 10 == 0:
            float(loss.mean())
        if index < 10:
            float(weights[0])
    assert sum(float(loss) for loss in losses) > 0
    stacked = jnp.stack(losses[:20])
    for index in range(20):
        float(stacked[index])
    for _ in range(20):
        previous, (weights, loss) = loss, step(weights)
        float(previous)
    for index in range(100):
        eager = eager * 0.5
        if index % 10 == 0:
            float(eager.sum())


@case
def reduces_a_few_metrics_now_and_then():
    weights = jnp.ones(4)
    for index in range(100):
        weights, loss = step(weights)
        if index % 10 == 0:
            [float(metric.mean()) for metric in (weights, loss, weights, loss)]


@case
def validates_briefly_after_each_epoch():
    def log(value):
        return float(value)

    weights = jnp.ones(4)
    for _ in range(12):
        for _ in range(10):
            weights, loss = step(weights)
        log(loss)
        log(step(weights)[1])


@case
def reads_in_a_pool():
    weights, pending = jnp.ones(4), []
    with ThreadPoolExecutor(1) as pool:
        for _ in range(20):
            weights, loss = step(weights)
            pool.submit(float, loss).result()  # finding: sync-in-loop
        for _ in range(20):
            weights, loss = step(weights)
            pending.append(pool.submit(float, loss))
            pending[-2:][0].result()  # One step behind.
        for batch in pool.map(lambda _: np.asarray(weights[:2]), range(20)):
            step(batch)


@case
def works_on_the_cpu_on_purpose():
    with jax.default_device("cpu"):
        buffer = jnp.zeros(BIG)
        for _ in range(10):
            buffer, total = step(buffer)
            assert total < 1
    step(jax.device_put(np.ones(BIG), cpu()))
    with jaxplace.on("cpu"):
        jax.jit(lambda a, b: a + b)(jax.device_put(buffer, cpu()), buffer)


def brighten(image):
    image = jnp.asarray(image)  # finding: scope-lost
    return np.asarray(jnp.clip(image * 1.2, 0, 1))


@case
def loses_a_scope_in_grain():
    with jax.default_device("cpu"):
        list(grain.MapDataset.source(np.ones((40, 4))).map(brighten).to_iter_dataset(grain.ReadOptions(1)))


@case
def loses_a_scope_in_a_thread_and_an_old_pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with jax.default_device(cpu()):
            thread = threading.Thread(target=lambda: jax.device_put(np.ones(2)))  # finding: scope-lost
            thread.start(), thread.join()
        with jax.default_device("cpu"):  # finding: scope-lost
            pool.submit(jnp.ones, 2).result()  # No line of the user's is on this task's stack.
        pool.submit(lambda: jnp.ones(3)).result()


@case
def keeps_its_scope_or_overrides_it():
    committed = jax.device_put(np.ones(2), jax.local_devices()[0])
    with ThreadPoolExecutor(1) as pool:
        with jaxplace.on("cpu"):
            pool.submit(lambda: jnp.ones(2)).result()
        with jax.default_device("cpu"):
            pool.submit(lambda: committed + 1).result()
            pool.submit(jaxplace.on("accelerator")(lambda: jnp.ones(2))).result()
            list(jaxplace.pipeline(grain.MapDataset.range(4).map(lambda _: jnp.ones(2))))
        with jax.default_device(jax.local_devices()[0]):
            pool.submit(lambda: jnp.ones(2)).result()


@case
def starts_workers():
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # finding: worker-opened-accelerator
        pool.apply(jax.device_count)
    for place in ("cpu", "accelerator"):
        with jaxplace.on(place), multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(probes.probe)


@case
def stages_arrays():
    jnp.full(BIG, 1.0, device=cpu())  # finding: staged-allocation
    jnp.eye(BIG[0], device=cpu())  # finding: staged-allocation
    jnp.zeros_like(jaxplace.numpy.ones(BIG, device="cpu"))  # finding: staged-allocation
    jax.device_put(jnp.asarray(np.ones(BIG)), cpu())  # finding: staged-allocation
    weights = jax.random.normal(jax.random.key(0), BIG) * 0.1  # finding: staged-allocation
    jax.device_put(weights, cpu())


@case
def stages_a_sharded_model():
    if jax.local_device_count() < 2:
        pytest.skip("needs two accelerators")
    mesh = Mesh(jax.local_devices()[:2], "x")
    rows, copies = NamedSharding(mesh, PartitionSpec("x")), NamedSharding(mesh, PartitionSpec())
    init = jax.jit(lambda key: jax.random.normal(key, BIG))
    jax.device_put(init(jax.random.key(0)), rows)  # finding: staged-allocation
    jax.device_put(init(jax.random.key(0)), copies)
    jnp.zeros((2048, 1024), device=rows)
    jaxplace.create(init, jax.random.key(0), to=rows)


@case
def moves_results_and_small_things():
    jnp.zeros(16, device=cpu())
    jaxplace.numpy.eye(BIG[0], device="cpu")
    weights = jnp.ones(BIG)
    backup = jax.device_put(weights, cpu())
    weights, _ = step(weights)
    jax.device_put(weights, cpu())
    product = jnp.ones(BIG)
    product = product @ product
    jax.device_put(product, backup.device)


@case
def uploads_the_same_data():
    table, params = np.ones(BIG), [np.full(2**18, i, np.float32) for i in range(12)]
    total = jax.jit(lambda arrays: sum(array.sum() for array in arrays))
    with jaxplace.on("cpu"):
        on_cpu = jnp.ones(BIG)
    for _ in range(5):
        jnp.sum(table)  # finding: repeated-upload
        total(params)  # finding: repeated-upload
        total([on_cpu])  # finding: repeated-upload


@case
def uploads_fresh_data():
    reused, batches = np.zeros(BIG, np.float32), [np.full(BIG, i, np.float32) for i in range(6)]
    for index in range(6):
        reused[0, 1] = index
        step(reused)
    for batch in batches * 4:
        step(batch)
    everywhere = NamedSharding(Mesh(jax.local_devices(), "x"), PartitionSpec())
    jax.make_array_from_callback(BIG, everywhere, lambda _: reused)


@case
def uploads_different_arrays_of_zeros():
    moments = [np.zeros(BIG, np.float32) for _ in range(12)]
    for moment in moments:
        jnp.sum(moment)
    [jax.device_put(np.zeros(BIG, np.float32)) for _ in range(12)]


@case
def uploads_a_table_that_jax_converts_first():
    table = np.random.default_rng(0).random(BIG)
    for _ in range(5):
        step(jnp.asarray(table))  # finding: repeated-upload


@case
def uploads_something_else_of_a_downloads_size():
    other = np.ones(BIG, np.float32)
    result = np.asarray(jnp.ones(BIG))
    jnp.sin(other)
    result = np.asarray(jnp.ones(BIG))
    jnp.sin(np.zeros(result.shape, result.dtype))
    result = np.asarray(jnp.ones(BIG))
    result = other * 2
    jnp.sin(result)


@case
def makes_round_trips_in_several_statements():
    def fetch(array):
        return np.asarray(array)  # finding: round-trip

    parts = []
    parts.append(fetch(jnp.ones(BIG)))
    if parts:
        scaled = parts[0] * 2
    jnp.sin(
        scaled,
    )


@case
def makes_round_trips():
    jnp.tanh(np.maximum(jnp.ones(BIG), 0))  # finding: round-trip
    hidden = jnp.ones(BIG)
    for index in range(10):
        detour = np.asarray(hidden)  # finding: round-trip
        hidden, _ = step(detour + index)


@case
def saves_and_loads():
    def save_weights(weights):
        return jax.device_get(weights)

    file = io.BytesIO()
    np.save(file, jnp.ones(BIG))
    file.seek(0)
    jnp.asarray(np.load(file))
    pickle.loads(pickle.dumps(jnp.ones(BIG)))
    jnp.sin(flax.serialization.from_bytes(None, flax.serialization.to_bytes(jnp.ones(BIG))))
    kept = save_weights(jnp.ones(BIG))
    jnp.sin(kept)
    loaded = np.asarray(jnp.ones(BIG))  # finding: round-trip
    jnp.sin(loaded)


@case
def uploads_batches_and_reads_predictions():
    for index in range(4):
        np.asarray(step(np.full(BIG, index, np.float32))[0])


@case
def follows_a_batch_to_the_host():
    train, weights = jax.jit(lambda weights, batch: weights + batch["x"].sum()), jnp.ones(BIG)
    for _ in range(3):
        batch = {"x": jax.device_put(np.ones(4), cpu())}
        weights = train(weights, batch)  # finding: step-on-host


def found_in(function):
    gc.collect()
    with jaxplace.watch() as trace:
        function()
    assert not trace._recording.problems
    return trace.findings


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_exactly_the_marked_lines_are_blamed(function):
    expected = set()
    for part in (function, brighten) if function is loses_a_scope_in_grain else (function,):
        source, first = inspect.getsourcelines(part)
        expected |= {(n, rule) for _, n, rule in marked_lines(__file__) if first <= n < first + len(source)}
    findings = found_in(function)
    assert {(finding.line, finding.rule) for finding in findings} == expected
    assert {finding.file for finding in findings} <= {__file__}


def test_step_on_host_names_the_argument_and_the_line_that_committed_it():
    (finding,) = found_in(follows_a_batch_to_the_host)
    assert "3 times, because `batch['x']` was committed" in finding.message
    assert "jax.device_put(np.ones(4), cpu())" in finding.related[0].source


def test_an_assert_is_pointed_to_check_and_findings_are_ranked_by_cost():
    remedies = {f.source.split()[0]: "jaxplace.check" in f.remedy for f in found_in(reads_at_each_step)}
    assert (remedies["assert"], remedies["loss.item()"]) == (True, False)
    sizes = [finding.nbytes for finding in found_in(uploads_the_same_data)]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] > sizes[-1]


def test_waits_are_counted_once_a_step_with_or_without_jit():
    def loops():
        weights = jnp.ones(4)
        for _ in range(20):
            weights, loss = step(weights)
            [float(metric.mean()) for metric in (weights, loss, weights)]
        for _ in range(30):
            weights = jnp.sin(weights)
            np.asarray(weights)

    eager, jitted = (finding.count for finding in found_in(loops))
    assert (eager, jitted) == (29, 20)  # The eager loop's first wait follows many steps.


LIBRARY = """\
def update(loss):
    return float(loss)

def fit(step, weights):
    for _ in range(20):
        weights, loss = step(weights)
        update(loss)

def update_later(pool, loss):
    return pool.submit(update, loss).result()

def update_in_pool(pool, losses):
    for loss in losses:
        update_later(pool, loss)
"""


@pytest.fixture
def progress(script, monkeypatch):
    """An installed library."""
    monkeypatch.syspath_prepend(script(LIBRARY, "site-packages/progress.py").parent)
    monkeypatch.delitem(sys.modules, "progress", raising=False)
    return importlib.import_module("progress")


def test_a_cause_in_a_library_names_both_frames(progress):
    def train():
        for _ in range(20):
            progress.update(optax.l2_loss(step(jnp.ones(4))[1]))

    (finding,) = found_in(train)
    assert (finding.file, finding.library) == (__file__, "progress.py:2 in update")
    assert finding.remedy == RULES["sync-in-loop"].remedy


def test_a_librarys_own_loop_gets_a_remedy_that_its_caller_can_follow(progress):
    (finding,) = found_in(lambda: progress.fit(step, jnp.ones(4)))
    assert "inside a library" in finding.remedy
    filtered, weights = equinox.filter_jit(step), jnp.ones(4)
    (finding,) = found_in(lambda: [filtered(weights) for _ in range(20)])
    assert "`jax.jit`" in finding.remedy
    assert "filter_jit" in finding.remedy
    outermost = jax.jit(filtered)
    assert not found_in(lambda: [outermost(weights) for _ in range(20)])


def test_a_librarys_threads_are_charged_to_the_line_that_set_them_to_work(progress):
    with jaxplace.watch() as trace, ThreadPoolExecutor(1) as pool:
        first = this_line() + 1
        progress.update_later(pool, jnp.ones(()))
        progress.update_later(pool, jnp.ones(()))
        thread = threading.Thread(target=progress.update_in_pool, args=(pool, [jnp.ones(())]))
        thread.start(), thread.join()
    reads = [tally.site for _, tally in trace._recording.tallies(Read)]
    assert [site.line - first for site in reads] == [0, 1, 3]
    assert {(site.file, str(site.library)) for site in reads} == {(__file__, "progress.py:2 in update")}


def test_a_threads_own_attributes_are_not_taken_for_ours(progress):
    with jaxplace.watch() as trace:
        thread = threading.Thread(target=progress.update, args=(jnp.ones(()),))
        thread.started_at = thread.origin = 1.5
        thread.start(), thread.join()
    assert [tally.site.line for _, tally in trace._recording.tallies(Read)] == [this_line() - 1]


def test_a_scope_lost_in_a_librarys_thread_hides_no_other_finding():
    def train():
        with jax.default_device("cpu"), ThreadPoolExecutor(1) as pool:
            pool.submit(jnp.ones, 2).result()
        for _ in range(20):
            float(step(jnp.ones(4))[1])

    assert [finding.rule for finding in found_in(train)] == ["scope-lost", "sync-in-loop"]


def test_an_import_time_array_comes_with_its_chain(script):
    colours = script(
        "import jax.numpy as jnp\nclass Grey:\n    weights = jnp.ones(3)  # finding: import-time-array\n",
        "colours.py",
    )
    script("\nimport os\nimport colours", "images.py")
    _, report = run_and_report(script("import images"), "--simulate")
    assert blamed_lines(report) == marked_lines(colours)
    assert "program.py:1 > images.py:2." in report["findings"][0]["message"]


def test_a_child_that_is_meant_to_train_gets_findings_of_its_own(script):
    program = script("""
        import multiprocessing, jax

        def train():
            x = jax.numpy.ones(())  # jaxplace: ignore[worker-opened-accelerator]
            for _ in range(20):
                x = x + 1
                float(x)  # finding: sync-in-loop

        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=train).start()
    """)
    assert blamed_lines(run_and_report(program, "--simulate")[1]) == marked_lines(program)


@pytest.mark.integration
def test_a_transform_that_cloudpickle_took_to_grains_workers(script):
    program = script("""
        import grain, jax, jax.numpy as jnp, numpy as np
        from absl import flags

        def shrink(image):
            return np.asarray(jnp.sin(image))  # finding: worker-opened-accelerator  # finding: scope-lost

        if __name__ == "__main__":
            flags.FLAGS.mark_as_parsed()
            dataset = grain.MapDataset.source(np.ones((40, 4))).map(shrink)
            dataset = dataset.to_iter_dataset(grain.ReadOptions(1))
            with jax.default_device("cpu"):
                print(len(list(dataset.mp_prefetch(grain.MultiprocessingOptions(1)))))
    """)
    assert blamed_lines(run_and_report(program, "--simulate")[1]) == marked_lines(program)
    result, report = run_and_report(program, "--simulate", "--repair")
    assert (result.stdout, report["findings"]) == ("40\n", [])
    assert "no findings: the program never opened the simulated accelerator" in result.stderr
    assert [process["accelerators"] for process in report["processes"] if process["worker"]] == [[]]


# These need a process of their own, and have their tests beside the features that they concern.
ELSEWHERE = {"import-time-array", "remote-device", "out-of-memory", "captured-constant"}
ELSEWHERE |= {"idle-devices"}
ELSEWHERE |= {"incompatible-devices", "offloaded-operand", "missing-cpu-backend", "absent-device"}


@pytest.mark.parametrize("name", [name for name in RULES if RULES[name].run and name not in ELSEWHERE])
def test_the_catalogues_examples(name, script):
    if name in ("replicated-state", "reshard-in-loop") and jax.local_device_count() < 2:
        pytest.skip("needs two accelerators")

    def rules(example):
        names = {"ThreadPoolExecutor": ThreadPoolExecutor, "get_context": multiprocessing.get_context}
        code = compile(example, script(example), "exec")
        return {f.rule for f in found_in(lambda: exec(code, globals() | names))}

    assert (rules(RULES[name].bad), rules(RULES[name].good)) == ({name}, set())


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("import-time-array", []),
        ("remote-device", ["--processes", 2]),
        ("out-of-memory", ["--memory", "64MiB"]),
        ("idle-devices", ["--as", "h100x2"]),
    ],
)
def test_the_catalogues_examples_that_need_a_process(name, flags, script):
    def rules(example):
        source = f"import jax, jax.numpy as jnp, numpy as np, jaxplace\n{example}\n"
        if name == "import-time-array":
            script(source, "constants.py")
            source = "import constants, jax\njax.numpy.ones(1)"
        _, report = run_and_report(script(source), "--simulate", *flags, check=False)
        return {finding["rule"] for finding in report["findings"]}

    assert (rules(RULES[name].bad), rules(RULES[name].good)) == ({name}, set())
