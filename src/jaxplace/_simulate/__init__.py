"""Simulates an accelerator on the CPU. Nothing here imports JAX until the program does."""
