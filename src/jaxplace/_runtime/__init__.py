"""Patches the Python process, reads its stack, and hands the context down to threads and children.

Nothing here imports JAX.
"""
