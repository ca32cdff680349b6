"""Every iteration runs. A loop that cannot be afforded is cut short, and counted at its real length."""

import pytest

from jaxplace._dry_run.program import loading, rewriting
from jaxplace._model import reasons

MIB = 2**20

COUNTED = {
    "range": "for i in range(10**9):\n    step()\n    {}",
    "stride": "for i in range(0, 8 * 10**9, 8):\n    step()\n    i //= 8\n    {}",
    "while": "i = 0\nwhile i < 10**9:\n    step()\n    {}\n    i += 1",
    "while, counted first": "i = -1\nwhile i < 10**9 - 1:\n    i = i + 1\n    step()\n    {}",
    "break": "i = 0\nwhile True:\n    step()\n    {}\n    i += 1\n    if i == 10**9:\n        break",
    "count": "for i in itertools.count():\n    if i >= 10**9:\n        break\n    step()\n    {}",
    "islice": "for i, _ in enumerate(itertools.islice(itertools.repeat(0), 10**9)):\n    step()\n    {}",
    "zip": "for i, _ in zip(range(10**9), itertools.repeat(0)):\n    step()\n    {}",
    "generator": "def data():\n    for j in range(10**9):\n        yield j * 0.0\n"
    "for i, _ in enumerate(data()):\n    step()\n    {}",
    "epochs": "i = 0\nfor epoch in range(10**6):\n  for _ in range(1000):\n    step()\n    {}\n    i += 1",
    "short epochs": "i = 0\nfor e in range(10**8):\n  for _ in range(10):\n    step()\n    {}\n    i += 1",
    "attribute": "class Run: count = 0\nfor _ in range(10**9):\n    step()\n    i = Run.count\n    {}\n"
    "    Run.count += 1",
}
COUNTED |= {
    "outer test": "i = 0\nwhile i < 10**9:\n  for _ in range(10**7):\n    step()\n    {}\n    i += 1",
    "both tests": "i = 0\nfor e in range(10**6):\n  for _ in range(3 * 10**8):\n"
    "    step()\n    {}\n    i += 1\n"
    "    if i >= 10**9: break\n  if i >= 10**9: break",
    "return": "def train(i=0):\n while True:\n  for _ in range(3 * 10**8):\n    step()\n    {}\n    i += 1\n"
    "    if i >= 10**9: return\ntrain()",
    "countdown": "left = 10**9\nwhile left:\n    step()\n    i = 10**9 - left\n    {}\n    left -= 1",
    "clock": "start, i = now(), 0\nwhile now() - start < 10**9 * 1.000001:\n    step()\n    {}\n    i += 1",
}
GUARDS = [
    "i % 50_000 == 0 and i > 0",
    "not (i + 1) & 65535",
    "i == 123_456",
    "i in (55_555, 10**10)",
    "i > 10**6 and i % 10 == 0",
    "i % 10 == 0 and i > 10**6",
    "random.random() < 1e-9",
]


@pytest.mark.parametrize("loop", COUNTED)
def test_a_loop_that_is_cut_short_has_its_real_length(rewritten, loop):
    accelerator, _ = rewritten(COUNTED[loop].format("pass") + "\nother()")
    assert accelerator.total("step") == pytest.approx(10**9, abs=1000 * (loop == "clock"))
    assert (len(accelerator.ran("other")), accelerator.is_unsure) == (1, False)


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("loop", COUNTED)
def test_a_branch_that_the_skipped_iterations_would_take_is_forced(rewritten, loop, guard):
    accelerator, _ = rewritten(COUNTED[loop].format(f"if {guard}: evaluate(i)"))
    assert accelerator.ran("evaluate")
    assert not accelerator.is_unsure


@pytest.mark.parametrize(
    "guard",
    ["every > 0", "i == 2 * 10**9", "i < 0", "every and i % every == 0", "i % 7 == 0 and every", "i is None"],
)
def test_a_branch_that_the_real_run_never_takes_is_not_forced(rewritten, guard):
    accelerator, _ = rewritten(f"every = 0\nfor i in range(10**9):\n    step()\n    if {guard}: evaluate()")
    assert (accelerator.ran("evaluate"), accelerator.is_unsure) == ([], False)


@pytest.mark.parametrize(
    "body",
    [
        "if now() - start > 10**5: evaluate()",
        "if {50_000}.__contains__(i): evaluate()",
        "if random.random() < 1e-9:\n    evaluate()\n    break",
        "match i:\n    case 50_000: evaluate()",
        "maybe(i)",
        "if i % 100 == 0: maybe(i)",
        "if i < 500_000: continue\n  evaluate()",
        "if i == 777_777: late = True\n  if late: evaluate()",
        "(evaluate if i > 500_000 else other)()",
        "[other, evaluate][i // 900_000]()",
    ],
    ids=["clock", "other code", "exit", "match", "callee", "nested", "continue", "flag", "choice", "table"],
)
def test_work_that_comes_late_is_run_however_it_is_guarded(rewritten, body):
    accelerator, _ = rewritten(
        "def maybe(i):\n  if i // 1000 == 777: evaluate()\n"
        f"start, late = now(), False\nfor i in range(10**6):\n  step()\n  {body}"
    )
    assert accelerator.ran("evaluate")
    assert (accelerator.total("step"), accelerator.is_unsure) == (10**6, False)


@pytest.mark.parametrize(
    "body",
    [
        "due = i % 50_000 == 49_999\n  if due: evaluate()",
        "maybe(i % 50_000 == 49_999)",
        "maybe(due=not (i + 1) % 50_000)",
        "phase = i // 50_000\n  if phase == 1: evaluate()",
        "run.count = i\n  if run.is_due: evaluate()",
        "state['count'] = i\n  if state.get('count') == 50_000: evaluate()",
        "if next(counter) == 50_000: evaluate()",
        "marks[0] = i == 50_000\n  if marks.any(): evaluate()",
        "if i == 50_000: cached()",
        "if i == 50_000: unset()",
    ],
)
def test_a_rare_branch_is_found_behind_a_flag_or_a_wrapper(rewritten, body):
    accelerator, _ = rewritten(
        "import functools\ndef maybe(due):\n  if due: evaluate()\n"
        "class Run:\n  is_due = property(lambda self: self.count == 50_000)\n"
        "def define():\n  return lambda: evaluate() or later\n  later = 0\n"
        "cached, unset = functools.cache(evaluate), functools.partial(lambda f: evaluate(), define())\n"
        "run, state, counter, marks, i = Run(), {}, itertools.count(), np.zeros(2), 0\n"
        f"while i < 10**6:\n  step()\n  {body}\n  i += 1"
    )
    assert accelerator.ran("evaluate")
    assert (accelerator.total("step"), accelerator.is_unsure) == (10**6, False)


@pytest.mark.parametrize(
    "body",
    [
        "i % 50_000 == 49_999 and evaluate()",
        "(i + 1) % 50_000 or evaluate()",
        "match i // 50_000:\n    case 0: pass\n    case 1: pass\n    case _: evaluate()",
        "for callback in callbacks: callback(i + 1)",
    ],
    ids=["and", "or", "wildcard", "callbacks of one class"],
)
def test_a_rare_branch_is_found_however_it_is_spelt(rewritten, body):
    accelerator, _ = rewritten(
        "def every(n, action):\n  def call(i):\n    if i % n == 0: action()\n  return call\n"
        "callbacks, i = [every(2, int), every(50_000, evaluate)], 0\n"
        f"while i < 10**6:\n  step()\n  {body}\n  i += 1"
    )
    assert accelerator.ran("evaluate")
    assert (accelerator.total("step"), accelerator.is_unsure) == (10**6, False)


@pytest.mark.parametrize(
    "source",
    [
        "n = 0\nfor _ in range(10**6):\n  step()\n  n += 1\nif n >= 10**6: evaluate()",
        "data = iter(range(10**6))\n"
        "try:\n  while True: step(0 * next(data))\nexcept StopIteration: evaluate()",
        "best, kept = 1, []\nfor _ in range(9):\n  if (loss := made_up(0.5)) < best:\n"
        "    best = loss\n    kept.append(step())",
        "for _ in itertools.takewhile(lambda _: made_up(0.5) > 0.9, range(99)): step()",
        "made_up(0.5) < 0.1 and evaluate()",
    ],
    ids=["count after the loop", "handler", "every best is kept", "takewhile", "and"],
)
def test_work_that_may_have_been_missed_leaves_the_verdict_open(rewritten, source):
    assert rewritten(source)[0].is_unsure


@pytest.mark.parametrize("leave", ["return", "done = True; break"])
def test_a_limit_that_is_tested_in_short_inner_loops_ends_the_outer(rewritten, leave):
    accelerator, _ = rewritten(f"""
        def train(n=0, done=False):
            for epoch in range(10**7):
                for _ in range(10):
                    step()
                    n += 1
                    if n >= 10**6: {leave}
                if done: break
        train()
    """)
    assert accelerator.total("step") == pytest.approx(10**6, abs=10)


def test_a_loop_that_serves_training_and_validation_keeps_their_lengths_apart(rewritten):
    accelerator, _ = rewritten("""
        def epoch(call, batches, seen=0):
            for _ in range(batches):
                if seen >= batches: break
                seen += 1
                call()
        for _ in range(3):
            epoch(step, 10**6)
            epoch(evaluate, 10)
    """)
    assert (accelerator.total("step"), accelerator.total("evaluate")) == (3 * 10**6, 30)


def test_a_loop_over_layers_runs_in_full_however_costly_it_is(rewritten):
    source = "from jaxplace._dry_run.meter import meter\n"
    source += "for layer in range(60):\n  meter.spent += 500\n  other(layer)"
    assert len(rewritten(source)[0].ran("other")) == 60


def test_rewriting_adds_no_variable(rewritten):
    source = "def f():\n  for i in range(2): pass\n  while not i: pass\n  return locals()\nfound = f()"
    assert rewritten(source)[1]["found"] == {"i": 1}


def test_an_assertion_about_what_a_cut_loop_changes_is_waived(rewritten):
    accelerator, _ = rewritten(
        "seen = []\nfor i in range(10**6): seen.append(step())\nassert len(seen) == 10**6"
    )
    assert accelerator.of(reasons.CheckWaived)


def test_any_other_assertion_still_fails(rewritten):
    with pytest.raises(AssertionError, match="odd"):
        rewritten("batch = 7\nfor i in range(10**6): step(batch)\nassert batch % 2 == 0, 'odd'")


def test_only_numbas_functions_are_left_alone():
    source = "import numba as nb\n@nb.njit\ndef a(): f()\ndef b(): f()\nnb.jit(b)\n@other\ndef c(): f()"
    functions = list(loading.code_in(rewriting.compile_rewritten(source, "program.py")))[1:]
    assert [code.co_name for code in functions if loading.is_rewritten(code)] == ["c"]


def test_a_loop_that_can_be_afforded_runs_in_full(rewritten):
    accelerator, variables = rewritten("""
        seen, due = [], 100
        for i in range(2500):
            step()
            seen.append(i)
            if i >= due:
                due += 700
                evaluate(i)
    """)
    assert accelerator.ran("evaluate") == [(100,), (800,), (1500,), (2200,)]
    assert (variables["seen"], accelerator.lengths) == (list(range(2500)), set())


def test_frequent_calls_are_counted_in_proportion(rewritten):
    accelerator, _ = rewritten("for i in range(10**6):\n    step()\n    if i % 10 == 0: other()")
    assert accelerator.total("other") == pytest.approx(10**5, rel=0.02)


def test_each_setting_of_a_sweep_is_reached_with_its_rare_work(rewritten):
    accelerator, _ = rewritten("""
        def train(size, check):
            for epoch in range(90):
                for i in range(5000):
                    step(size)
                    if i == 4000:
                        check(size)
        for size, seed in itertools.product([1, 2, 3], range(2)):
            train(size, evaluate if size < 3 else other)
    """)
    assert set(accelerator.ran("step")) == {(1,), (2,), (3,)}
    assert (accelerator.total("step"), accelerator.ran("other")[:1]) == (6 * 90 * 5000, [(3,)])


def test_an_endless_loop_is_left_by_its_own_way_out(rewritten):
    accelerator, variables = rewritten("""
        def solve():
            while True:
                step()
                if made_up(0.5) < 1:
                    return "solved"
        result = solve()
        while True:
            other()
    """)
    assert (variables["result"], accelerator.lengths) == ("solved", {(3, None), (8, None)})


def test_an_endless_async_loop_is_left(rewritten):
    accelerator, _ = rewritten("""
        import asyncio
        async def batches():
            while True:
                yield 0
        async def main():
            async for _ in batches():
                step()
        asyncio.run(main())
    """)
    assert accelerator.lengths == {(7, None)}


def test_a_loop_that_is_cut_short_ends_as_a_whole_one_does(rewritten):
    _, variables = rewritten("for i in range(10**6):\n    step()\nelse:\n    finished = True")
    assert (variables["i"], variables["finished"]) == (10**6 - 1, True)


@pytest.mark.parametrize(
    ("keeper", "statement", "mebibytes"),
    [
        ("[]", "kept.append(x)", 10_000),
        ("[]", "if i % 20 == 0: kept.append(x)", 500),
        ("collections.deque(maxlen=64)", "kept.append(x)", 64),
        ("[]", "kept = [*kept[-99:], x]", 100),
        ("None", "if i % 100 == 0: kept = x", 1),
    ],
)
def test_growth_is_carried_to_the_end_of_the_loop(rewritten, keeper, statement, mebibytes):
    source = f"kept = {keeper}\nfor i in range(10_000):\n    x = step(keeps=MIB)\n    {statement}"
    accelerator, _ = rewritten(source)
    assert accelerator.peak / MIB == pytest.approx(mebibytes, abs=2, rel=0.05)
    assert accelerator.lengths
    assert not accelerator.is_unsure


@pytest.mark.parametrize(("statement", "is_unsure"), [("kept.append(x)", True), ("kept = x", False)])
def test_a_rare_branch_that_keeps_memory_each_time_leaves_the_verdict_open(rewritten, statement, is_unsure):
    source = (
        f"kept = []\nfor i in range(10**7):\n    x = step(keeps=MIB)\n    if i % 5000 == 4999: {statement}"
    )
    assert bool(rewritten(source)[0].of(reasons.RareGrowth)) == is_unsure


def test_growth_with_no_end_in_sight_leaves_the_verdict_open(rewritten):
    accelerator, _ = rewritten("kept = []\nwhile True:\n    kept.append(step(keeps=MIB))")
    assert accelerator.of(reasons.GrowsWithoutEnd)[0].full_at == pytest.approx(20 * 1024, abs=2)


@pytest.mark.parametrize(
    "consumer",
    ["for batch in batches(90):\n    step()", "for e in range(90):\n  for batch in batches(1):\n    step()"],
)
def test_the_length_of_a_generator_is_known(rewritten, consumer):
    generator = (
        "def batches(epochs):\n  for epoch in range(epochs):\n    for start in range(5000):\n      yield 0\n"
    )
    assert rewritten(generator + consumer)[0].total("step") == 90 * 5000


def test_a_generator_never_ends_early_for_a_loop_that_counts_on_it(rewritten):
    accelerator, _ = rewritten("""
        def batches():
            for start in range(10**7):
                yield 0
        stream = batches()
        for _ in range(10**6):
            next(stream)
            step()
        next(stream)
    """)
    assert accelerator.total("step") == 10**6


def test_the_length_of_a_grain_dataset_is_known(rewritten):
    accelerator, _ = rewritten("""
        import grain
        rows = grain.MapDataset.range(100_001).to_iter_dataset(grain.ReadOptions(0, 0))
        for i, batch in enumerate(rows.map(float).batch(10)):
            step()
    """)
    assert accelerator.lengths == {(4, 10_001)}


UNCHANGED = '''
import enum
from dataclasses import dataclass

@dataclass
class Point:
    """A docstring."""
    x: int = 7 % 4
    for __name in "ab":
        pass

def odd(limit):
    number = 0
    while (number := number + 1) < limit:
        if number % 2 == 0:
            continue
        try:
            received = yield number
        finally:
            log.append(number)

log, text = [], "%d of %s" % (1, "2")
for outer in odd(9):
    for inner in zip(*[range(3)] * 2, strict=True):
        if 0 < inner[0] < 2 and text in (text,):
            break
    else:
        log.append("never")
    match outer:
        case 3 | 5 if outer // 2 > 1:
            log += [outer if outer > 4 else -outer]
log.append(Point())
log += [log[1:-1:2], {(1, 2): 3}[1, len(text) - 4], list[int], not log or 2 in log]
result = repr(log), text, Point.__doc__, sorted(name for name in dir() if not name.startswith("_"))
'''


def test_rewritten_code_does_what_the_original_does(rewritten):
    plain = dict.fromkeys(["step", "evaluate", "other", "made_up", "MIB", "np", "now"])
    exec("import collections, itertools, math, random, sys\n" + UNCHANGED, plain)
    assert rewritten(UNCHANGED)[1]["result"] == plain["result"]
