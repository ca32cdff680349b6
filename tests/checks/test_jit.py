"""`jaxplace.jit` means what `jax.jit` means, and other compilers carry checks too."""

import contextlib
import functools
import pickle

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxplace
from jaxplace import check

from support import flax_nnx, python


def double(x):
    check(x > 0, "{x} is not positive", x=x)
    return 2 * x


def unchecked(x, scale, name):
    return {name: jnp.einsum("i,->i", jax.checkpoint(jax.nn.relu)(x), scale) + np.arange(4.0)}


@pytest.fixture
def mesh(four_devices):
    return Mesh(four_devices, ("i",))


def test_with_no_check_the_program_is_that_of_jax_jit(mesh):
    split = NamedSharding(mesh, jax.P("i"))
    for options in {}, {"donate_argnames": "x", "in_shardings": (split, None), "out_shardings": {"y": split}}:
        ours, theirs = (
            jit(unchecked, static_argnames="name", **options).lower(np.ones(4, "f"), 2, "y")
            for jit in (jaxplace.jit, jax.jit)
        )
        assert isinstance(ours, jax.stages.Lowered)
        assert ours.as_text() == theirs.as_text()
        assert ours.compile()(np.ones(4, "f"), 2)["y"].tolist() == [2, 3, 4, 5]


def test_static_arguments_and_one_trace_for_all_uses(failure):
    traces = []

    @jaxplace.jit(static_argnums=0, static_argnames="careful")
    def step(label, x, *, careful, offset):
        """Doc."""
        traces.append(label)
        return (double(x) if careful else x) + offset

    x = jnp.float32(-1)
    assert step("a", x, careful=False, offset=x) == -2
    assert "call 2 of step()" in failure(step, "a", x, offset=x, careful=True)
    assert step.eval_shape("a", x, careful=True, offset=x).shape == ()
    assert step.trace("a", x, careful=True, offset=x).out_info.shape == ()
    assert (traces, step.__name__, step.__doc__) == (["a", "a"], "step", "Doc.")
    step.clear_cache()
    step("a", x, careful=False, offset=x)
    assert len(traces) == 3


@pytest.mark.parametrize("compiler", [jaxplace.jit, jax.jit])
def test_donation_and_a_raising_call_donates_nothing(compiler):
    step, x = compiler(double, donate_argnums=0), -jnp.ones(1000)
    pointer = x.unsafe_buffer_pointer()
    y = step(x).block_until_ready()
    assert x.is_deleted()
    assert y.unsafe_buffer_pointer() == pointer
    with pytest.raises(jaxplace.CheckError):
        step(y)
    assert y[0] == -2


def test_shardings_are_kept(mesh, failure):
    split, whole = NamedSharding(mesh, jax.P("i")), NamedSharding(mesh, jax.P())
    step = jaxplace.jit(lambda x: (double(x), x), in_shardings=split, out_shardings=(whole, split))
    assert [x.sharding for x in step(np.ones(8))] == [whole, split]
    assert "index [7]" in failure(step, np.arange(7.0, -1, -1))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_failure_on_a_sharded_input_raises_and_the_next_call_works(axis_type, four_devices, failure):
    mesh = Mesh(np.reshape(four_devices, (2, 2)), ("i", "j"), axis_types=(axis_type,) * 2)
    good = np.ones((40, 40), np.float32)
    bad = good.copy()
    bad[33, 5] = -1
    good, bad = jax.device_put((good, bad), NamedSharding(mesh, jax.P("i", "j")))

    def rows(x):
        def one(row):
            jax.lax.cond(row.sum() > 0, lambda: double(row).sum(), lambda: 0.0)

        return jax.vmap(one)(x if axis_type is AxisType.Auto else jax.sharding.reshard(x, jax.P("i")))

    def shards(x, **options):
        def one(x):
            return jax.lax.scan(lambda c, row: (c, double(row) + jax.lax.psum(row, "i")), None, x)[1]

        return jax.shard_map(one, in_specs=jax.P("i", "j"), out_specs=jax.P("i", "j"), **options)(x)

    def nested(x):
        inner = jax.shard_map(double, in_specs=jax.P(None, "j"), out_specs=jax.P(None, "j"), axis_names={"j"})
        return jax.shard_map(inner, in_specs=jax.P("i"), out_specs=jax.P("i"), axis_names={"i"})(x)

    with jax.set_mesh(mesh):
        for function, where in (
            (double, "index [33, 5]; 1 of 1,600"),
            (jaxplace.jit(rows), "vmap lane 33\n  first at index [5]"),
            (jaxplace.jit(shards), "shard 2, scan iteration 13\n  first at index [5]"),
            (jax.jit(functools.partial(shards, check_vma=False)), "shard 2, scan iteration 13"),
            (jaxplace.jit(nested), "shard 1, shard 0\n  first at index [13, 5]"),
        ):
            assert where in failure(function, bad)
            assert failure(function, good) is None


def test_a_check_gathers_no_shard(mesh):
    x = jax.device_put(np.ones((400, 123), "f"), NamedSharding(mesh, jax.P("i")))
    text = jaxplace.jit(double).lower(x).compile().as_text()
    assert "[100,123]" in text
    assert "[400,123]" not in text


@pytest.mark.parametrize("compiler", [jaxplace.jit, jax.jit])
def test_ahead_of_time(compiler, failure):
    lowered = compiler(double).lower(jax.ShapeDtypeStruct((1000,), jnp.float32))
    compiled = lowered.compile()
    assert isinstance(compiled, jax.stages.Compiled)
    assert "custom_call" not in lowered.as_text()
    assert lowered.out_info.shape == compiled.out_info.shape == (1000,)
    assert compiled.out_tree == jax.tree.structure(0)
    assert isinstance(compiled.output_shardings, jax.sharding.Sharding)
    assert compiled(jnp.ones(1000))[0] == 2
    assert "call 2 of double()" in failure(compiled, jnp.zeros(1000))


def test_the_program_for_a_gpu_has_no_branch_to_wait_for():
    traced = jaxplace.jit(double).trace(np.ones(1000, "f"))
    branches = {
        platform: traced.lower(lowering_platforms=(platform,)).as_text().count("stablehlo.case")
        for platform in ("cpu", "cuda")
    }
    assert branches["cuda"] == branches["cpu"] - 1  # Any that both have are on a constant: the platform.


def test_warm_calls_stay_in_cpp():
    def norm(x):
        return jnp.einsum("i,i", x, double(x))

    step, control, x = jaxplace.jit(norm), jax.jit(norm), jnp.ones(3)
    step(x), control(x)
    with jax.no_tracing():  # Refuses any call that comes to JAX's Python path.
        step(x)
        with pytest.raises(RuntimeError, match="no_tracing"):
            control(x)


def test_remat_keeps_its_barrier_and_custom_derivatives_their_rule():
    def loss(x):
        return jax.checkpoint(lambda x: jnp.sin(jax.nn.relu(double(x + 1) - 2)))(x)

    gradient = jaxplace.jit(jax.grad(loss))
    assert "optimization_barrier" in gradient.lower(0.0).as_text()
    assert gradient(0.0) == 0  # The rule of relu gives 0 here, and that of maximum would give 1.


@pytest.mark.parametrize("compiler", [jaxplace.jit, jax.jit])
def test_beside_the_high_level_primitives_of_newer_releases(compiler, failure):
    def solve(x):
        matvec = lambda v: (double(x), 2 * v)[1]  # noqa: E731
        return jnp.einsum("i,i", jax.nn.softmax(x), jax.scipy.sparse.linalg.cg(matvec, x)[0])

    step, x = compiler(solve), jnp.ones(3)
    assert step(x) == pytest.approx(0.5)
    assert "not positive" in failure(step, -x)
    assert "not positive" in failure(step.lower(x).compile(), -x)


def test_strict_promotion_rules(failure):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        step = jaxplace.jit(jax.vmap(lambda xs: jax.lax.map(double, xs)))
        assert "scan iteration 1, vmap lane 0" in failure(step, np.array([[1, 0], [1, 0]]))
        assert "1 < 1" in failure(jaxplace.asserts.less, jnp.ones(3, "uint8"), 1)


def test_methods(failure):
    class Model:
        @functools.partial(jaxplace.jit, static_argnums=0)
        def apply(self, x):
            return double(x)

    assert Model().apply(2) == Model.apply(Model(), 2) == 4
    assert "call 3 of apply()" in failure(Model().apply, -2)


def test_pickling(failure):
    step = pickle.loads(cloudpickle.dumps(jaxplace.jit(lambda x, n: double(x) * n, static_argnums=1)))
    assert "not positive" in failure(step, -1, 3)


def test_references_are_written_through(failure):
    total = jax.new_ref(0.0)

    @jaxplace.jit
    def add(total, xs):
        def one(_, x):
            total[...] += double(x)
            return None, None

        jax.lax.scan(one, None, xs)

    assert "scan iteration 1" in failure(add, total, jnp.array([3.0, -1.0]))
    assert total[...] == 4


def test_jaxs_debugging_modes(failure):
    with jax.disable_jit():
        assert "not positive" in failure(jaxplace.jit(double), -jnp.ones(1000))
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="log"):
        jaxplace.jit(lambda x: jnp.log(-double(x)))(1.0)


def test_a_tracer_error_names_the_argument():
    with pytest.raises(jax.errors.TracerBoolConversionError, match="the argument count"):
        jaxplace.jit(lambda count: 1 if count + 1 else 0)(3)


def under_nnx():
    nnx = flax_nnx()
    return nnx.jit(lambda layer, x: layer(double(x))), nnx.Linear(2, 2, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("make", "lowers"),
    [(under_nnx, True), (lambda: [eqx.filter_jit(double)], True), (lambda: [jax.pmap(double)], False)],
    ids=["nnx", "equinox", "pmap"],
)
def test_other_libraries_compilers(make, lowers, failure):
    step, *state = make()
    x = jnp.ones((1, 2))
    assert failure(step, *state, x) is None
    assert "-1.0 is not positive\n  in call 2 of " in failure(step, *state, -x)
    with contextlib.nullcontext() if lowers else pytest.raises(AttributeError, match="enable_checks"):
        assert "not positive" in failure(step.lower(*state, x).compile(), *state, -x)


def test_turning_checks_off_reaches_compiled_functions_and_leaves_nothing(script):
    python(
        script("""
        import jax, jaxplace, pytest

        def step(x):
            if careful:
                jaxplace.check(x.sum() > 0, "no")
                jaxplace.asserts.finite(x)
            return x + 1

        careful, x = True, -jax.numpy.ones(3)
        steps = [step, jax.jit(step), jaxplace.jit(step)]
        for run in steps:
            run(x)
        jaxplace.flush()  # Off from the environment.

        jaxplace.enable_checks(True)
        steps.append(steps[-1].lower(x).compile())
        for run in steps:
            with pytest.raises(jaxplace.CheckError):
                run(x), jaxplace.flush()

        jaxplace.enable_checks(False)
        for run in steps:
            run(x), jaxplace.flush()
        texts = {run.lower(x).as_text() for run in steps[1:3]}
        careful = False
        jax.clear_caches()
        assert texts == {jax.jit(step).lower(x).as_text()}
        """),
        env={"JAXPLACE_CHECKS": "0"},
    )


def test_the_persistent_cache_serves_a_checked_function(script, tmp_path):
    program = script("""
        import sys, jax, jaxplace
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        for message, x in ("one", 1), ("two", -1):
            print("compiling")
            jaxplace.jit(lambda x: jaxplace.check(x > 0, message))(x)
            jax.clear_caches()
    """)
    result = python(program, tmp_path / "cache", check=False)
    assert ["cache_hits" in events for events in result.stdout.split("compiling")[1:]] == [False, True]
    assert "check failed: two" in result.stderr
