"""Workers forked from a command's own process, on Linux.

They share its imports and its rows, so they are ready at once, while Ray takes seconds to start.
"""

import os
import pickle
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

import torch
from flwr.app import ArrayRecord
from threadpoolctl import threadpool_limits

import fedshift_client.evaluation  # noqa: F401 - once here, and not in each worker
from fedshift.data.sites import Site
from fedshift.support.plugins import Objects
from fedshift_sim.forking import Fork, fork
from fedshift_sim.machine import keep_memory
from fedshift_sim.remote import RemotePool, WorkerDiedError
from fedshift_sim.worker import Answer, Call, Worker


class ForkPool(RemotePool):
    def __init__(self, size: int) -> None:
        self.size, self._worker = size, Worker()
        self._forks: list[Fork] = []

    def load(self, sites: Sequence[Site], code: Objects) -> None:
        self.close()
        self._worker.load(sites, code)
        for _ in range(self.size):
            self._forks.append(self._fork())

    def close(self) -> None:
        while self._forks:
            self._forks.pop().end()

    def _share(self, arrays: dict[str, ArrayRecord], calls: int) -> bytes:
        return pickle.dumps(arrays)

    def _send(self, worker: int, call: Call, shared: bytes) -> Connection:
        pipe = self._forks[worker].pipe
        with suppress(ConnectionError):  # its end shows when it is read
            pipe.send(call)
            pipe.send_bytes(shared)
        return pipe

    def _receive(self, pending: Connection) -> Answer:
        try:
            answer: Answer | str = pending.recv()
        except (EOFError, OSError):
            raise WorkerDiedError("its process ended") from None
        if isinstance(answer, str):
            raise RuntimeError(f"A worker failed:\n{answer}")
        return answer

    def _replace(self, worker: int) -> None:
        dead, self._forks[worker] = self._forks[worker], self._fork()
        dead.end()

    def _fork(self) -> Fork:
        return fork(partial(_serve, self._worker))


def _serve(worker: Worker, driver: Connection) -> None:
    # No pool of threads survives a fork, so none may be used.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    threadpool_limits(1)
    keep_memory()
    while True:
        call, arrays = driver.recv(), driver.recv()
        try:
            answer: Answer | str = worker.answer(call, arrays)
        except Exception:
            answer = traceback.format_exc()
        driver.send(answer)
