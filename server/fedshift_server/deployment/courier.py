"""A running server hands a site that comes back the model of the run whose end it missed."""

import subprocess
import sys
from collections.abc import Set
from contextlib import ExitStack

from fedshift.deployment.processes import child, is_held
from fedshift_server.deployment.folder import ServerFolder

DELIVER = (sys.executable, "-P", "-m", "fedshift", "server", "deliver")


class Courier:
    """It starts `fedshift server deliver`, so that a slow site does not hold up the server."""

    def __init__(self, folder: ServerFolder) -> None:
        self._folder, self._stack = folder, ExitStack()
        self._job: subprocess.Popen[bytes] | None = None
        self._tried: set[str] = set()  # since the site connected, or the last run

    def step(self, online: Set[str]) -> None:
        self._tried &= online
        if self._job and self._job.poll() is None:
            return
        self.close()
        owed = {name: run for name, run in self._folder.registry().owed.items() if name in online}
        if owed and is_held(self._folder.run_lock):
            self._tried.clear()
        elif due := sorted(owed.keys() - self._tried):
            run = owed[due[0]]
            names = [name for name in due if owed[name] == run]
            self._tried.update(names)
            command = [*DELIVER, f"--dir={self._folder.path}", "--", run, *names]
            self._job = self._stack.enter_context(child(command))

    def close(self) -> None:
        self._stack.close()
        self._job = None
