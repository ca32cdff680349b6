"""How a recording is stored, summed, cut into steps and compared with another. Never imports JAX."""
