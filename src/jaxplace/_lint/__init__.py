"""The linter. It reads source as text, and never imports JAX or the code that it reads.

`files` finds the paths, `source` and `notebook` read them, and `check` runs `rules` and applies their fixes.
The rules ask their questions of a `module.Module`, which builds on `names` and `tree`.
"""
