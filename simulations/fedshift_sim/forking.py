"""A fork of a command's own process, on Linux, with a pipe to it."""

import ctypes
import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

PR_SET_PDEATHSIG = 1


class Fork(NamedTuple):
    pid: int
    pipe: Connection

    def end(self) -> None:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self.pipe.close()


def fork(work: Callable[[Connection], object]) -> Fork:
    """The fork ends silently when `work` returns or fails, which closes the pipe."""
    (ours, theirs), parent = Pipe(), os.getpid()
    gc.freeze()  # or a collection would touch, and so copy, every shared page
    if pid := os.fork():
        theirs.close()
        return Fork(pid, ours)
    try:
        _settle_in()
        if os.getppid() == parent:
            work(theirs)
    finally:
        os._exit(0)  # the parent's own clean-up, further up this stack, must not run here


def _settle_in() -> None:
    """The command handles Ctrl-C and the terminal, and the kernel ends us with our parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115, PTH123
