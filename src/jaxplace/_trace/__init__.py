"""What a run recorded, how it is stored, and its analysis into findings. Never imports JAX."""
