"""Renders a recording for a terminal, a program, a browser or Perfetto. Never imports JAX."""
