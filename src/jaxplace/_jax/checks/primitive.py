"""Defines a check as a primitive with no outputs, and gives its rules under JAX's transforms.

The operands are the predicate and the values to report. Each `vmap` adds one leading axis to all of
them, and `lanes` counts those axes. `site` is the caller's own description, which is only passed along.
"""

from collections.abc import Sequence
from typing import NoReturn

from jax import lax

from jaxplace._jax import private
from jaxplace._jax.jaxprs import Values
from jaxplace._jax.private import Internal, Wrapped
from jaxplace._runtime.patches import Patch
from jaxplace._types import PyTree

core = private.lookup("core")
_effects = private.lookup("effects")
_ad = private.lookup("interpreters.ad")
_batching = private.lookup("interpreters.batching")


class _CheckEffect(_effects.Effect):  # type: ignore[misc,name-defined]
    def __repr__(self) -> str:
        return "JaxplaceCheck"


EFFECT = _CheckEffect()
# JAX refuses an effect inside each of these unless its type is on that one's list.
for _allowed in ("control_flow_allowed", "custom_derivatives_allowed", "remat_allowed", "lowerable"):
    private.lookup("effects", f"{_allowed}_effects").add_type(_CheckEffect)

check_p = core.Primitive("jaxplace_check")
check_p.multiple_results = True
check_p.def_effectful_abstract_eval(lambda *operands, **params: ([], {EFFECT}))


def has_checks(jaxpr_or_equation: Internal) -> bool:
    """Return whether a jaxpr or an equation has a check in it, at any depth."""
    return EFFECT in jaxpr_or_equation.effects


def refuse(site: object, transform: str, remedy: str = "Move the check outside it.") -> NoReturn:
    """Raise the error for a check inside a transform that cannot carry it."""
    raise NotImplementedError(f"The check at {site} cannot be carried through {transform}. {remedy}")


def _batch(
    axis: Internal, operands: Sequence[Internal], dims: Sequence[int | None], *, site: object, lanes: int
) -> tuple[list[Internal], list[Internal]]:
    """Batch a check by giving every operand the mapped axis in front."""
    if any(dim is not None for dim in dims):
        lanes += 1
        operands = [
            _batching.bdim_at_front(operand, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
            for operand, dim in zip(operands, dims, strict=True)
        ]
    return check_p.bind(*operands, site=site, lanes=lanes), []


def _transpose(*_: object, site: object, lanes: int) -> NoReturn:
    refuse(site, "reverse-mode differentiation, as it reads a tangent", "Use a custom_vjp's backward rule.")


def _lower(*_: object, site: object, lanes: int) -> NoReturn:
    refuse(site, "a transform that compiles its function apart from the program")


_batching.fancy_primitive_batchers[check_p] = _batch
_ad.primitive_jvps[check_p] = lambda primals, tangents, **params: (check_p.bind(*primals, **params), [])
_ad.primitive_transposes[check_p] = _transpose
private.lookup("interpreters.mlir", "register_lowering")(check_p, _lower)


def keep_through_partial_evaluation() -> list[Patch]:
    """Return patches that stop `grad(scan)` from dropping an equation whose only use is a check.

    JAX has a list for such effects, but its rules for `cond`, `remat` and `shard_map` do not consult it.
    """
    handle = private.lookup("interpreters.partial_eval", "EffectHandle")

    def wrap(new_recipe: Internal) -> Internal:
        def new_kept_recipe(trace: Internal, *args: PyTree, **kwargs: PyTree) -> PyTree:
            recipe = new_recipe(trace, *args, **kwargs)
            if has_checks(recipe):
                trace.effect_handles.append(handle(list(recipe.in_tracers), recipe))
            return recipe

        return new_kept_recipe

    def wrap_transpose(refuse_while: Wrapped) -> Wrapped:
        def transpose_while(cotangents: Values, *args: object, **params: object) -> object:
            # A loop that is only here for its checks has run them in the forward pass. JAX would refuse it.
            kept = has_checks(params["cond_jaxpr"]) or has_checks(params["body_jaxpr"])
            if kept and all(type(cotangent) is _ad.Zero for cotangent in cotangents):
                return [None] * len(args)
            return refuse_while(cotangents, *args, **params)

        return transpose_while

    return [
        private.patch("interpreters.partial_eval", "new_eqn_recipe", wrap),
        Patch(_ad.primitive_transposes, lax.while_p, wrap_transpose),
    ]
