"""Workers forked from a command's own process, on Linux.

They share its imports and its rows, so they are ready at once, while Ray takes seconds to start.
"""

import pickle
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection

from flwr.app import ArrayRecord

from fedshift.data.sites import Site
from fedshift.support.plugins import Objects
from fedshift_sim.machine import preload, settle_as_a_worker
from fedshift_sim.pools.child import Child
from fedshift_sim.pools.remote import Pending, WorkerDiedError, answered
from fedshift_sim.worker import Answer, Call, Worker


class ForkPool:
    def __init__(self, size: int) -> None:
        self.size, self._worker = size, Worker()
        self._forks: list[Child] = []

    def load(self, sites: Sequence[Site], code: Objects) -> None:
        self.close()
        preload()
        self._worker.load(sites, code)
        if any(site.real for site in sites):  # each is scored beside a regression of its own
            import_module("sklearn.linear_model")
        for _ in range(self.size):
            self._forks.append(self._fork())

    def close(self) -> None:
        while self._forks:
            self._forks.pop().end()

    def answer(self, calls: dict[int, Call], arrays: dict[str, ArrayRecord]) -> list[Answer]:
        return answered(calls, partial(self._send, pickle.dumps(arrays)), self._replace)

    def _send(self, arrays: bytes, worker: int, call: Call) -> Pending:
        pipe = self._forks[worker].pipe
        with suppress(ConnectionError):  # its end shows when it is read
            pipe.send(call)
            pipe.send_bytes(arrays)
        return partial(_receive, pipe)

    def _replace(self, worker: int) -> None:
        dead, self._forks[worker] = self._forks[worker], self._fork()
        dead.end()

    def _fork(self) -> Child:
        return Child(partial(_serve, self._worker))


def _receive(pipe: Connection) -> Answer:
    try:
        answer: Answer | str = pipe.recv()
    except (EOFError, OSError):
        raise WorkerDiedError("its process ended") from None
    if isinstance(answer, str):
        raise RuntimeError(f"A worker failed:\n{answer}")
    return answer


def _serve(worker: Worker, driver: Connection) -> None:
    settle_as_a_worker()
    while True:
        call, arrays = driver.recv(), driver.recv()
        try:
            answer: Answer | str = worker.answer(call, arrays)
        except Exception:
            answer = traceback.format_exc()
        driver.send(answer)
