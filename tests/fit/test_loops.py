"""How loops are shortened. Programs run rewritten in this process, on an accelerator that is only a tally."""

import builtins
import collections
import random
import sys
import textwrap
import weakref

import pytest

from jaxplace._dry_run.loops import conditions, policy, rewriting, runtime, state
from jaxplace._dry_run.loops.doubts import doubts
from jaxplace._dry_run.loops.history import CALLS, Effect, History, Iteration
from jaxplace._dry_run.source.flow import Kind
from jaxplace._model import events
from jaxplace._model.sites import Site

MIB, GIB = 2**20, 2**30
MOST_CALLS = 20_000


class ArrayImpl:
    """Has the name by which the runtime knows a `jax.Array`."""

    shape = (1,)

    def __init__(self, nbytes):
        self.nbytes = nbytes


class Jitted:
    lower = trace = True

    def __init__(self, name, accelerator):
        self.call = events.Call(Site(), name, "gpu:0", jitted=True)
        self.accelerator = accelerator

    def __call__(self, *args, keeps=0):
        self.accelerator.calls.append((self.call.function, *args))
        assert len(self.accelerator.calls) < MOST_CALLS, "the loop was not shortened"
        state.thread.calls += 1
        iteration = state.thread.iteration
        iteration.work += 1
        iteration.has_step = True
        iteration.effects[Effect(CALLS, self.call)] += 1
        if self.call.function not in self.accelerator.compiled:
            self.accelerator.compiled.add(self.call.function)
            iteration.is_new = True
            doubts.note_new_program(Site(), False)
        array = ArrayImpl(keeps)
        self.accelerator.arrays[self.call.function].add(array)
        return array


class Accelerator:
    limit = 20 * GIB

    def __init__(self):
        self.calls = []
        self.compiled = set()
        self.arrays = collections.defaultdict(weakref.WeakSet)
        self.carried = collections.Counter()
        self.events = collections.Counter()

    @property
    def peak(self):
        return sum(self.held().values())

    def held(self):
        return {name: sum(x.nbytes for x in made) + self.carried[name] for name, made in self.arrays.items()}

    def hold(self, line, nbytes, permanently):
        self.carried[line] += nbytes

    def record(self, event, count=1):
        self.events[event] += count

    def large_arrays(self):
        return set()

    def may_shorten(self, history):
        return True

    def ran(self, function):
        return [call[1:] for call in self.calls if call[0] == function]

    def total(self, function):
        """The calls that were made, and those that were skipped."""
        skipped = (n for event, n in self.events.items() if getattr(event, "function", "") == function)
        return len(self.ran(function)) + sum(skipped)

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def lengths(self):
        return {(loop.site.line, loop.length) for loop in self.of(events.ShortenedLoop)}

    @property
    def is_unsure(self):
        return any(gap.decisive for gap in self.of(events.Unsized))


def made_up(value):
    kind = {float: Kind.FLOAT, bool: Kind.MASK, int: Kind.INTEGER}[type(value)]
    doubts.note_read(sys._getframe(1), kind)
    return value


@pytest.fixture
def run(script, monkeypatch):
    """Runs a program, and returns its accelerator and its variables."""
    monkeypatch.setattr(builtins, rewriting.RUNTIME, runtime, raising=False)

    def run(source):
        for shared in (state.thread, state.process, doubts):
            shared.__init__()
        accelerator = state.process.accelerator = Accelerator()
        path = script(
            "import collections, itertools, math, random, time\n" + textwrap.dedent(source).lstrip()
        )
        variables = {name: Jitted(name, accelerator) for name in ("step", "evaluate", "other")}
        variables |= {"made_up": made_up, "MIB": MIB}
        exec(rewriting.compile_rewritten(path.read_bytes(), str(path)), variables)
        doubts.conclude()
        return accelerator, variables

    return run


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
GUARDS = {
    "i % 50_000 == 0 and i > 0": 50_000,
    "not (i + 1) % 70_001": 70_000,
    "i % 50_000 == 777": 777,
    "i == 123_456": 123_456,
    "i in (55_555, 10**10)": 55_555,
    "i > 10**6 and i % 1000 == 0": 1_001_000,
    "i % 1000 == 0 and i > 10**6": 1_001_000,
    "i == 10**9 - 1": 10**9 - 1,
    "i == 2 * 10**9": None,
}


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("loop", COUNTED)
def test_a_loop_is_taken_to_what_a_counter_guards_and_then_to_its_end(run, loop, guard):
    accelerator, _ = run(COUNTED[loop].format(f"if {guard}: evaluate(i)") + "\nother()")
    expected = GUARDS[guard]
    assert accelerator.ran("evaluate")[:1] == ([] if expected is None else [(expected,)])
    assert accelerator.total("step") == 10**9
    assert len(accelerator.ran("step")) < 2500
    assert (len(accelerator.ran("other")), accelerator.is_unsure) == (1, False)


def test_a_guard_in_a_callee_or_inside_another_is_reached_and_counted(run):
    accelerator, _ = run("""
        def is_due(i, period):
            return i % period == 0
        for i in range(1, 10**6 + 1):
            step()
            if is_due(i, 100):
                other()
                if is_due(i, 20_000):
                    evaluate(i)
    """)
    assert [accelerator.total(name) for name in ("step", "other", "evaluate")] == [10**6, 10**4, 50]
    assert accelerator.lengths == {(4, 10**6)}


@pytest.mark.parametrize(
    "loop",
    [
        "last = time.time()\nfor i in range(10**6):\n    step()\n    if time.time() - last > 600: evaluate()",
        "for i in range(10**6):\n    step()\n    if random.random() < 1e-9: evaluate()",
        "n = [0]\nfor i in range(10**6):\n  step()\n  n = [n[0] + 1]\n  if n[0] % 5000 == 0: evaluate()",
        "for i in range(10**6):\n    step()\n    if made_up(1) % 5000 == 0: evaluate()",
        "for i in range(10**6):\n    step()\n    if {5000}.__contains__(i): evaluate()",
        "for i in range(10**6):\n  step()\n  if random.random() < 1e-9:\n    evaluate()\n    break",
        "for i in range(10**6):\n  step()\n  match i:\n    case 5000: evaluate()",
    ],
    ids=[
        "clock",
        "chance",
        "counter that cannot be moved",
        "counter that is made up",
        "other code",
        "exit",
        "match",
    ],
)
def test_a_branch_that_skipping_cannot_reach_is_forced_once(run, loop):
    accelerator, _ = run(loop)
    assert (len(accelerator.ran("evaluate")), accelerator.total("step")) == (1, 10**6)
    assert not accelerator.is_unsure


def test_a_branch_that_a_setting_turns_off_stays_off(run):
    accelerator, _ = run("every = 0\nfor i in range(10**6):\n    step()\n    if every > 0: evaluate()")
    assert accelerator.ran("evaluate") == []


def test_an_endless_loop_is_left_by_its_own_way_out(run):
    accelerator, variables = run("""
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


def test_counters_lists_and_else_end_as_they_really_would(run):
    _, variables = run("""
        losses, seen, pending = [], 0, []
        for i in range(100_000):
            step()
            losses.append(0.5)
            seen += 32
            batch = []
            batch.append(i)
        else:
            finished = True
        n = 10**7
        while n:
            step()
            n -= 1
        else:
            also_finished = True
    """)
    assert [variables[name] for name in ("i", "seen", "batch", "n")] == [99_999, 3_200_000, [99_999], 0]
    assert (len(variables["losses"]), variables["finished"], variables["also_finished"]) == (
        10**5,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("keeper", "statement", "mebibytes"),
    [
        ("[]", "kept.append(x)", 10_000),
        ("[]", "if i % 20 == 0: kept.append(x)", 500),
        ("{}", "if i % 1000 == 999: kept[i] = x", 10),
        ("collections.deque(maxlen=64)", "kept.append(x)", 64),
        ("collections.deque(maxlen=3000)", "kept.append(x)", 3000),
        ("[]", "kept = [*kept[-99:], x]", 100),
        ("[]", "if i % 100 == 0: kept = [*kept[-4:], x]", 5),
        ("None", "if i % 100 == 0: kept = x", 1),
    ],
)
def test_growth_is_carried_to_the_end_of_the_loop(run, keeper, statement, mebibytes):
    accelerator, _ = run(
        f"kept = {keeper}\nfor i in range(10_000):\n    x = step(keeps=MIB)\n    {statement}"
    )
    assert accelerator.peak / MIB == pytest.approx(mebibytes, abs=2, rel=0.01)
    assert len(accelerator.ran("step")) < 500


@pytest.mark.parametrize(
    ("empty", "statement"),
    [
        ("[]", "out += [1]"),
        ("{}", "out[i] = 1"),
        ("[None] * 10_000", "out[i] = 1"),
        ("[]", "out.append(out[i - 1] if i else 1)"),
    ],
)
def test_what_a_loop_fills_has_all_its_items(run, empty, statement):
    accelerator, variables = run(f"out = {empty}\nfor i in range(10_000):\n    step()\n    {statement}")
    assert [variables["out"][i] for i in range(10_000)] == [1] * len(variables["out"])
    assert len(accelerator.ran("step")) < 100


def test_a_loop_that_builds_something_is_run_in_full(run):
    accelerator, variables = run("layers = {}\nfor i in range(500):\n    layers[i] = step(keeps=MIB)")
    assert (len(variables["layers"]), accelerator.lengths) == (500, set())


def test_growth_with_no_end_in_sight_leaves_the_verdict_unknown(run):
    accelerator, _ = run("kept = []\nwhile True:\n    kept.append(step(keeps=MIB))")
    assert "full at iteration 20,48" in accelerator.of(events.Unsized)[0].message


@pytest.mark.parametrize(
    "items",
    [
        "[[0] * 20] * 9000 + [[0] * 999] + [[0] * 20] * 9000",
        "([0] * (999 if i == 3000 else 20 + i % 3) for i in range(4000))",
        "(lambda: (yield from stages()))()",
    ],
    ids=["list", "ragged loader", "curriculum"],
)
def test_a_larger_item_is_found_among_many(run, items):
    accelerator, _ = run(f"""
        def stages():
            for length in (20, 30, 40, 50, 999):
                for _ in range(10**6):
                    yield [0] * length
        for batch in {items}:
            step(len(batch))
    """)
    assert (999,) in accelerator.ran("step")
    assert len(accelerator.ran("step")) < 200


def test_the_length_of_a_generator_of_epochs_is_known(run):
    accelerator, _ = run("""
        def batches():
            for epoch in range(90):
                for start in range(0, 50_000, 100):
                    yield 0.0
        for batch in batches():
            step()
    """)
    assert accelerator.total("step") == 45_000
    assert len(accelerator.ran("step")) < 100


def test_the_length_of_a_generator_is_known_in_later_epochs_too(run):
    accelerator, _ = run("""
        def batches():
            for start in range(1000):
                yield 0.0
        for epoch in range(3):
            for batch in batches():
                step()
    """)
    assert accelerator.total("step") == 3000
    assert len(accelerator.ran("step")) < 100


LONGEST = "import numpy\nn = 0\nfor i in range({}):\n  step()\n  n = max(n, i % 7)\nevaluate(numpy.zeros(n))"


@pytest.mark.parametrize(
    ("source", "is_unsure"),
    [
        ("loss = made_up(0.5)\nif loss < 0.1:\n    evaluate()", True),
        ("def score():\n    return made_up(0.5), 3\nloss, n = score()\nif loss > 0.9:\n    evaluate()", True),
        ("def score():\n    return made_up(0.5), 3\nloss, n = score()\nif n > 9:\n    evaluate()", False),
        ("def go():\n    evaluate()\nif made_up(False):\n    go()", True),
        ("for i in range(9):\n  step()\n  if made_up(0.5) < 0.9:\n    evaluate()\n    break", True),
        ("import sys\nif made_up(0.5) < 0.9:\n    evaluate()\n    sys.exit(0)", True),
        ("def sample(model):\n    model.decode()\nif made_up(0.5) < 0.1:\n    sample(1)", True),
        ("def pick():\n  for c in range(5):\n    if made_up(0.5) > 0.1:\n      return c\npick() + 1", False),
        ("while made_up(0.5) < 0.1:\n    evaluate()", True),
        ("loss = made_up(0.5)\nwhile loss < 1:\n    pass", True),
        ("if made_up(0.5) < 0.1:\n    print('low')", False),
        ("assert made_up(0.5) > 0.9", False),
        ("if not made_up(False):\n    raise ValueError", False),
        ("import numpy\nn = int(made_up(0.5) * 8)\nevaluate(numpy.zeros((n, 3)))", True),
        ("import numpy\nn = made_up(1)\nevaluate(numpy.ones(9)[:n])", True),
        ("import numpy\nevaluate(numpy.ones(9)[numpy.ones(9) > made_up(0.5)])", True),
        ("import numpy\ntoken = made_up(1)\nevaluate(numpy.array([token]), 'ab'[token])", False),
        ("import numpy\nn = made_up(1)\nn = 5\nevaluate(numpy.zeros(n))", False),
        (LONGEST.format(10**6), True),
        (LONGEST.format(1000), False),
        ("for i in range(10**6):\n    step()\n    loss = math.exp(-i * 0)\nassert loss < 0.1", False),
    ],
)
def test_a_doubtful_value_fails_no_check_and_decides_no_verdict(run, source, is_unsure):
    assert run(source)[0].is_unsure == is_unsure


def test_a_check_of_a_real_value_still_fails(run):
    with pytest.raises(AssertionError, match="divide"):
        run("loss = made_up(0.5)\nbatch = 7\nassert batch % 2 == 0, 'does not divide'")


def test_a_made_up_value_does_not_end_a_loop_early(run):
    accelerator, _ = run("for i in range(5000):\n    step()\n    if made_up(1) == 1:\n        break")
    assert accelerator.total("step") == 5000


def test_early_stopping_on_a_made_up_value_does_not_end_a_loop(run):
    accelerator, _ = run("""
        best, patience = 1.0, 0
        for epoch in range(500):
            step()
            loss = made_up(0.5)
            if loss < best:
                best, patience = loss, 0
            else:
                patience += 1
            if patience > 3:
                break
    """)
    assert accelerator.total("step") == 500


def test_the_length_of_a_grain_dataset_is_known(run):
    accelerator, _ = run("""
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
result = repr(log), text, Point.__doc__, sorted(name for name in dir() if not name.startswith("__"))
'''


def test_rewritten_code_does_what_the_original_does(run):
    plain = dict.fromkeys(["step", "evaluate", "other", "made_up", "MIB"])
    exec("import collections, itertools, math, random, time\n" + UNCHANGED, plain)
    assert run(UNCHANGED)[1]["result"] == plain["result"]


@pytest.mark.parametrize("seed", range(40))
def test_a_guards_firings_are_those_of_a_loop_that_is_run(seed):
    draw = random.Random(seed)
    first, slope, modulus = draw.randrange(-99, 99), draw.choice([-6, -1, 1, 4, 32]), draw.randrange(33, 200)
    remainder = draw.choice([0, 1, modulus - 1])
    guard = conditions.Condition("%")
    for index in range(3):
        guard.observe(index, conditions.Operands(first + slope * index, modulus, remainder), after_skip=False)
    fired = [index for index in range(3, 2000) if (first + slope * index) % modulus == remainder]
    assert (guard.next_change(3), guard.firings(3, 2000)) == (min(fired, default=None), len(fired))


@pytest.mark.parametrize(
    ("length", "news_at", "decision"),
    [
        (10**6, None, policy.SkipTo(10**6 - 1, None)),
        (10**6, 15, policy.Run()),
        (80, None, policy.Run()),
        (None, None, policy.Leave()),
    ],
)
def test_the_policy_is_a_function_of_the_history(length, news_at, decision):
    history = History(1, length)
    for index in range(1, 25):
        history.add(Iteration(index, work=1, has_step=True, is_new=index == news_at))
    assert policy.decide(history, is_full=False, is_varied=False) == decision
