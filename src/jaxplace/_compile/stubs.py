"""Recognises stubs, which keep the same arrays alive as a kernel that a CPU cannot run, and compute junk."""

from jaxplace._jax.jaxprs import Equation

STUB = "jaxplace_stub"  # Given to `checkpoint_name`, it marks a program whose values are worthless.


def is_stubbed(equation: Equation) -> bool:
    """Return whether an equation is a stub's mark, or a Pallas kernel, which is lowered as a stub."""
    if equation.primitive.name == "name":
        return bool(equation.params["name"] == STUB)
    return equation.primitive.name == "pallas_call" and not equation.params["interpret"]
