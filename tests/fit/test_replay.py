"""A replayed call does all that a whole one would, and the program lives by the predicted clock."""

import json

import pytest

from support import fit

MIB = 2**20
START = """import datetime, json, queue, sys, threading, time
import jax, jax.numpy as jnp, numpy as np
step = jax.jit(lambda w: w @ w)
w = jnp.ones((4096, 4096))  # 64 MiB.
def tell(*values): print("told", json.dumps(values), file=sys.stderr)
"""


def run(script, source, hardware="h100", **options):
    """Return the result of `fit`, and what the program told."""
    process, result = fit(script(START + source), hardware=hardware, **options)
    assert "Traceback" not in process.stderr, process.stderr
    lines = (line for line in process.stderr.splitlines() if line.startswith("told "))
    return result, [value for line in lines for value in json.loads(line.removeprefix("told "))]


def test_replayed_calls_keep_the_ledger_the_counters_and_donation_exact(script):
    source = """
train = jax.jit(lambda w, n: (w @ w, n + 1), donate_argnums=0)
n, kept, old = jnp.int32(0), [], None
for i in range(3000):
    old = w if i % 100 == 99 else None
    w, n = train(w, n)
    result = step(w)
    assert old is None or old.is_deleted()
    if i % 10 == 0:
        kept.append(result)
tell(int(n), len({id(array) for array in kept}), any(array.is_deleted() for array in kept))
"""
    result, told = run(script, source)
    assert told == [3000, 300, False]
    # Those that are kept, the weights, the latest result, and the next. Temporaries are less than one more.
    assert result["peak_bytes"] // (64 * MIB) in (303, 304)
    assert result["condition"] is None


@pytest.mark.integration
def test_a_program_that_keeps_every_result_runs_out_at_the_right_step(script):
    def result_for(steps):
        return run(script, f"kept = [step(w) for _ in range({steps})]")[0]

    few = result_for(100)
    room = (few["limit_bytes"] - few["peak_bytes"]) // (64 * MIB)
    assert [result_for(100 + room + more)["fits"] for more in (-2, 1)] == [True, False]


def test_another_thread_may_free_what_a_cut_loop_kept_while_it_is_being_counted(script):
    source = """
from jaxplace._dry_run.holdings import Holdings
kept, most_items = [], Holdings._most_items
def free_meanwhile(*arguments):  # As Keras's callbacks do, at a moment that only this can choose.
    tell(len(kept))
    kept.clear()
    return most_items(*arguments)
Holdings._most_items = free_meanwhile
total = jax.jit(jnp.sum)
for _ in range(10**7):
    kept.append(total(step(w)))
"""
    result, (freed,) = run(script, source)
    assert result["fits"]
    assert freed > 0


def test_the_clock_is_the_predicted_one_but_timeouts_are_real(script):
    source = """
begun, date, steps = time.time(), datetime.datetime.now(), 0
while time.time() - begun < 20:
    w = step(w)
    steps += 1
time.sleep(7200)
tell(steps, (datetime.datetime.now() - date).total_seconds())

answers = queue.Queue()
threading.Timer(0.2, answers.put, ["in time"]).start()
time.sleep(3600)
tell(answers.get(timeout=30))
"""
    result, (steps, seconds, answer) = run(script, source, env={"JAXPLACE_EFFORT": "1"})
    assert steps == pytest.approx(20 / result["step_seconds"], rel=0.02)
    assert (seconds, answer) == (pytest.approx(7220, abs=1), "in time")
    assert result["run_seconds"] == pytest.approx(20 + 7200, abs=2)


@pytest.mark.integration
@pytest.mark.parametrize(
    "schedule",
    [
        "threading.Timer(20, due.set).start()",
        "threading.Thread(target=lambda: (time.sleep(20), due.set())).start()",
    ],
    ids=["timer", "thread"],
)
def test_a_schedule_in_another_thread_keeps_up_with_the_predicted_clock(script, schedule):
    source = f"due, begun = threading.Event(), time.time()\n{schedule}\nwhile not due.is_set(): w = step(w)\n"
    _, (seconds,) = run(script, source + "tell(time.time() - begun)", env={"JAXPLACE_EFFORT": "1"})
    assert 20 <= seconds < 60


@pytest.mark.integration
def test_a_limit_in_dates_gives_a_run_its_length(script):
    source = """
end = datetime.datetime.now() + datetime.timedelta(hours=12)
while datetime.datetime.now() < end: w = step(w)
"""
    assert run(script, source)[0]["run_seconds"] == pytest.approx(12 * 3600, rel=0.02)


@pytest.mark.integration
def test_a_progress_bar_shows_the_predicted_rate(script):
    source = "import tqdm\nfor _ in (bar := tqdm.trange(5000)): w = step(w)\ntell(bar.format_dict['elapsed'])"
    result, (elapsed,) = run(script, source)
    assert elapsed == pytest.approx(result["run_seconds"], rel=0.02)


@pytest.mark.integration
def test_a_progress_bar_that_another_thread_updates_shows_the_predicted_time(script):
    source = """
import keras, tqdm
bar, keras_bar = tqdm.tqdm(total=2), keras.utils.Progbar(2)
time.sleep(7200)
def update():
    keras_bar.update(1)
    print(flush=True)  # Ends the bars' line.
    tell(bar.format_dict["elapsed"], keras_bar._last_update - keras_bar._start)
(thread := threading.Thread(target=update)).start()
thread.join()
"""
    assert run(script, source, env={"KERAS_BACKEND": "jax"})[1] == pytest.approx([7200, 7200], abs=1)


@pytest.mark.integration
def test_a_progress_bar_left_open_is_closed_at_the_exit_as_in_plain_python(script):
    source = "import tqdm\nbar = tqdm.tqdm(total=3)\nfor _ in range(3):\n    w = step(w)\n    bar.update()"
    process, _ = fit(script(START + source), hardware="h100")
    assert "3/3" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.integration
def test_a_librarys_early_stopping_does_not_end_the_run(script):
    source = """
from flax.training.early_stopping import EarlyStopping
stopper = EarlyStopping(patience=2)
for epoch in range(60):
    w = step(w)
    stopper = stopper.update(float(jnp.ones((2**15, 2**15)).sum()))
    if stopper.should_stop:
        break
tell(epoch)
"""
    result, told = run(script, source)
    assert (result["fits"], told) == (True, [59])


@pytest.mark.integration
def test_a_shape_that_follows_a_loop_that_was_cut_short_is_not_trusted(script):
    source = """
rows = []
for _ in range(10**7):
    w = step(w)
    rows.append(np.ones(8, np.float32))
jax.jit(lambda x: x @ x.T)(np.stack(rows))
"""
    result, _ = run(script, source, env={"JAXPLACE_EFFORT": "0.02"})
    assert (result["fits"], "follows the loop" in result["reason"]) == (None, True)


@pytest.mark.integration
def test_keras_callbacks_do_not_end_the_run_on_a_made_up_loss(script):
    source = """
import keras
model = keras.Sequential([keras.Input((2048,)), keras.layers.Dense(2**16), keras.layers.Dense(1)])
model.compile("sgd", "mse")
x = np.ones((8192, 2048), np.float32)
callbacks = [keras.callbacks.EarlyStopping("loss", patience=0), keras.callbacks.TerminateOnNaN()]
tell(model.fit(x, x[:, 0], batch_size=2048, epochs=9, verbose=0, callbacks=callbacks).epoch[-1])
"""
    result, told = run(script, source, env={"KERAS_BACKEND": "jax"})
    assert (result["fits"], told) == (True, [8])


@pytest.mark.integration
def test_a_pmapped_step_keeps_its_counter_and_a_forced_evaluation_is_no_part_of_it(script):
    source = """
scale = None
def train(w, n, x):
    if scale:  # It is traced again at the second step, when `n` has become an array.
        w = jnp.tanh(w * scale)
    return w @ w + x.sum(), n + 1
train = jax.pmap(train, in_axes=(None, None, 0), out_axes=None)
n = 0
for i in range(10**6):
    w, n = train(w, n, np.ones((1, 8)))
    if i == 100:
        tell(int(n))
    if i % 500_000 == 499_999:
        for _ in range(4000):
            jax.device_put(np.zeros(2**16))
"""
    result, told = run(script, source)
    assert (result["fits"], told[0]) == (True, 101)
    assert 20 not in [part["line"] for part in result["time"]]


@pytest.mark.integration
def test_a_librarys_deadline_is_the_same_in_every_thread(script):
    source = """
library = {"time": time}
exec(compile("def read(): return time.monotonic()", "<a library>", "exec"), library)
time.sleep(7200)
readings = [library["read"]()]
thread = threading.Thread(target=lambda: readings.append(library["read"]()))
thread.start(), thread.join()
tell(readings[1] >= readings[0], time.monotonic() - readings[1] > 3600)
"""
    assert run(script, source)[1] == [True, True]


SLOW_AND_SMALL = """
import jax, jax.numpy as jnp
swing = jax.jit(lambda x: jax.lax.fori_loop(0, 1000, lambda _, x: x + 0.01 * jnp.sin(x), x))
x = jnp.linspace(0, 1, 2**18)
for _ in range(5000):
    x = swing(x)
"""


@pytest.mark.integration
def test_a_slow_program_on_small_arrays_is_replayed_to_its_end(script):
    _, result = fit(script(SLOW_AND_SMALL))
    assert (result["fits"], result["condition"], result["run_steps"]) == (True, None, 5000)
