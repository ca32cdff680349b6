"""Says where computation runs."""

import jax  # noqa: F401  First, for `when_imported`.
