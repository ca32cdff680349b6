"""The linter. It reads source as text, and never imports JAX or the code that it reads.

`files` finds the paths, `check` runs the `rules` on one file and applies their fixes, `batch` does that for
many, and `formats` prints the outcomes. A rule inspects a `Module` of `jaxplace._source`, which resolves
names, with the help of `api` and `values`.
"""
