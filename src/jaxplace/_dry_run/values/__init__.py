"""Answers a program's read of a hollow array, with the real value if that is affordable."""

from jaxplace._dry_run.recipes import Recipe
from jaxplace._dry_run.values import made_up, recompute
from jaxplace._types import HostArray


def read(recipe: Recipe) -> HostArray:
    """Return a recipe's real value, or else make up a believable one and set `recipe.is_made_up`."""
    if recipe.value is None and not recipe.is_made_up:
        recompute.compute_if_affordable(recipe)
    value = recipe.value
    if value is None:
        recipe.is_made_up = True
        return made_up.believable(recipe)
    return value
