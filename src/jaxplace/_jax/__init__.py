"""The only package that uses JAX's private names."""

import jax  # noqa: F401  First, for `when_imported`.
