"""Reads of results that have already arrived, which stall nothing."""

import threading
from typing import Any

import jax
import numpy as np


class _Polling(threading.local):
    now = False


polling = _Polling()


def read_ready(array: jax.Array) -> np.ndarray[Any, Any]:
    """The value of an array whose `is_ready()` was true. A watch counts a wait if it was not."""
    polling.now = True
    try:
        return np.asarray(array)
    finally:
        polling.now = False
