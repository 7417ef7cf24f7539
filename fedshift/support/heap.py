"""Returning freed memory to the system."""

import ctypes
from contextlib import suppress


def trim_heap() -> None:
    """glibc keeps freed blocks that lie between others, such as a node's rows once they moved."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
