import json


def test_an_assert_in_an_indented_cell_is_found_and_left_unfixed(findings):
    source = "  import jax\n  step = jax.jit(abs)\n  for i in range(100):\n      assert step(i) < 5\n"
    notebook = json.dumps({"cells": [{"cell_type": "code", "source": source}], "nbformat": 4})
    (found,) = findings(files={"n.ipynb": notebook})
    assert (found["rule"], found["line"], found["fix"]) == ("sync-in-loop", 4, None)
