"""Return freed memory to the operating system."""

import ctypes
import sys


def release_free_memory() -> None:
    """Trim glibc's per-thread arenas, so that torch can use memory that TensorFlow freed."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
