"""Runs a saved notebook's cells as one program, as `python -m jaxplace._notebook train.ipynb`."""

from jaxplace._notebook.running import main

main()
