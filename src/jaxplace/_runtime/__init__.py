"""What jaxplace does to the Python process: patches, the stack, and what threads and children inherit.

Nothing here imports JAX.
"""
