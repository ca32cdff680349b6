"""Describes a platform that is chosen after JAX has read it. Only the linter finds this."""

from jaxplace._findings.rule import Rule

RULE = Rule(
    name="late-platform-setting",
    summary="The platform was chosen too late to have any effect.",
    why="JAX reads `JAX_PLATFORMS` when it is imported, and `jax_platforms` when its first backend "
    "starts. Later changes are ignored without a word.",
    remedy="Set the variable before `import jax`, or call `jaxplace.cpu_only()` before the first array.",
    bad='import jax\nos.environ["JAX_PLATFORMS"] = "cpu"',
    good="import jax\njaxplace.cpu_only()",
    lint=True,
)
