"""Notebooks: `magic` is for a live one, and `__main__` runs a saved one for `fit` and `run`."""
