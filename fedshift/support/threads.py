"""Work that Arrow and NumPy do without the interpreter's lock, shared among the cores."""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS = 4  # each holds a file, or a column, in several forms


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """As a loop would: in order, and with the first item's error. No thread outlives the call."""
    threads = min(len(items), os.cpu_count() or 1, MOST_THREADS)
    if threads < 2 or threading.current_thread() is not threading.main_thread():
        return list(map(work, items))
    # Threads that each silence warnings for a while would leave them silenced.
    with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))
