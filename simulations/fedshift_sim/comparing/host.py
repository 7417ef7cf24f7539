"""The process that imports PyTorch once, and then forks a lane whenever it is asked for one.

It is a new process, so neither the caller's threads nor its script are copied.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import Self

# What a run would import midway, once in each lane and within its time.
SHARED_MODULES = (
    "fedshift_client.training", "fedshift_client.evaluation", "fedshift_server.coordinator",
    "fedshift_sim.grid",
)  # fmt: skip


class Host:
    def __init__(self) -> None:
        self._started: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._lanes: list[Connection] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> socket.socket:
        """The imports take seconds, so call this as early as lanes are likely."""
        if self._started is None:
            ours, theirs = socket.socketpair()
            with theirs:
                # In a session of its own, Ctrl-C reaches only us, and one signal ends all lanes.
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                    env=os.environ
                    | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
                )
            self._started = process, ours
        return self._started[1]

    def new_lane(self) -> Connection:
        """If the host has died, so has this lane."""
        ours, theirs = Pipe()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self.start(), [b"."], [theirs.fileno()])
        self._lanes.append(ours)
        return ours

    def close(self) -> None:
        """A run's files are whole at every moment, so its lane can be killed."""
        if self._started is None:
            return
        (process, requests), self._started = self._started, None
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        requests.close()
        while self._lanes:
            with self._lanes.pop() as lane, suppress(EOFError, OSError):
                while True:  # until it is gone, and its run's lock with it
                    lane.recv_bytes()


def main(requests: socket.socket) -> None:
    gc.disable()  # what the imports make lives on, so collecting it would only cost time
    from fedshift_sim.comparing.lane import serve

    for module in SHARED_MODULES:
        import_module(module)
    gc.freeze()
    gc.enable()
    while handles := socket.recv_fds(requests, 1, 1)[1]:
        with Connection(handles[0]) as caller:
            if os.fork() == 0:
                requests.close()
                serve(caller)
                return


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
