import jax
import jax.numpy as jnp
import pytest

from jaxplace._compile import hlo
from jaxplace._cost import sizes

KIB = 1024


@pytest.mark.parametrize(
    ("kind", "start", "done", "nbytes"),
    [
        ("all-reduce", "f32[256]{0}", "f32[256]{0}", KIB),
        ("all-reduce", "((f32[256]{0}), f32[256]{0})", "f32[256]{0}", KIB),
        ("reduce-scatter", "((f32[256]{0}), f32[32]{0})", "f32[32]{0}", KIB),
        ("all-to-all", "((f32[256]{0}), f32[256]{0})", "f32[256]{0}", KIB),
        ("all-gather", "(f32[256]{0}, f32[2048]{0})", "f32[2048]{0}", 8 * KIB),
        ("collective-permute", "(f32[256]{0}, f32[256]{0}, u32[], u32[])", "f32[256]{0}", KIB),
    ],
)
def test_an_asynchronous_collective_counts_once(module, kind, start, done, nbytes):
    text = f"""
    ENTRY %main (x: f32[256]) -> f32[256] {{
      %x = f32[256]{{0}} parameter(0)
      %start = {start} {kind}-start(%x), replica_groups=[1,8]<=[8], @3
      ROOT %done = {done} {kind}-done(%start)
    }}"""
    (found,) = sizes.collectives(module(text))
    assert (found.kind, found.site.line, found.nbytes, found.runs) == (kind, 3, nbytes, 1)


BRANCHES_IN_A_LOOP = """
%small (a: f32[256]) -> f32[256] {
  %a = f32[256]{0} parameter(0)
  ROOT %p = f32[256]{0} collective-permute(%a), source_target_pairs={{0,1},{1,0}}, @1
}
%large (b: f32[256]) -> f32[512] {
  %b = f32[256]{0} parameter(0)
  ROOT %g = f32[512]{0} all-gather(%b), replica_groups={{0,1}}, @2
}
%body (c: f32[256]) -> f32[256] {
  %c = f32[256]{0} parameter(0)
  ROOT %either = f32[256]{0} conditional(%c, %c, %c), branch_computations={%small, %large}
}
%test (d: f32[256]) -> pred[] {
  ROOT %d = f32[256]{0} parameter(0)
}
ENTRY %main (x: f32[256]) -> f32[256] {
  %x = f32[256]{0} parameter(0)
  ROOT %w = f32[256]{0} while(%x), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"5"}}
}"""


def test_only_the_costliest_branch_counts_at_each_trip(module):
    (found,) = sizes.collectives(module(BRANCHES_IN_A_LOOP))
    assert (found.kind, found.nbytes, found.runs) == ("all-gather", 5 * 2 * KIB, 5)


@pytest.mark.parametrize(
    ("shape", "nbytes"),
    [
        ("s4[1001]{0:E(4)}", 501),
        ("s4[1000]{0}", 1000),
        ("f4e2m1fn[1000]{0:E(4)}", 500),
        ("u2[1000]{0:T(1024)(128)(16,1)E(2)}", 250),
        ("f8e4m3b11fnuz[1000]{0}", 1000),
        ("pred[1000]{0}", 1000),
        ("(c64[10,<=100]{1,0}, token[], /*index=2*/bf16[])", 8002),
    ],
)
def test_the_bytes_of_each_type(module, shape, nbytes):
    read = module(f"ENTRY %main () -> f32[] {{\n  ROOT %x = {shape} parameter(0)\n}}")
    assert read.computations["main"].instructions["x"].nbytes == nbytes


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_largest_temporary_is_listed_and_no_result_is(outputs):
    def function(x):
        square = x @ x.T
        result = square @ x
        return result if outputs == 1 else (result, x[0])

    compiled = jax.jit(function).lower(jnp.ones((1024, 64))).compile()
    found = sizes.largest_temporaries(hlo.read(compiled.as_text()), 4 * 2**20)
    assert [(each.site.source, each.shape) for each in found] == [("square = x @ x.T", "f32[1024,1024]")]


def test_a_backend_that_gives_no_text_has_nothing_to_list():
    assert (sizes.collectives(hlo.read("")), sizes.largest_temporaries(hlo.read(""), 1)) == ((), ())
