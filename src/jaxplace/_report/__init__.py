"""Puts recordings and verdicts into words, for a terminal, a program, a browser or Perfetto.

A run is recorded once and rendered many ways, so nothing here imports JAX. A verdict first becomes JSON, in
`verdicts`. The `text` and the `html` page both read that back, and share their phrases through `wording` and
`summary`, so they agree. `reasons` has the sentence for each type of doubt.
"""
