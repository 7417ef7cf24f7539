"""Starting Flower's processes and nginx so that none outlives the command that started it."""

import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from fedshift.errors import InputError

LOOPBACK = "127.0.0.1"
GRACE_SECONDS = 10
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# The shell leaves a keeper in the child's process group, then becomes the child. The keeper
# stops the group when our end of its pipe closes, which happens even if we are killed outright.
KEEPER = f"""
exec 3<&0 </dev/null
(trap '' TERM; read _ <&3; kill -TERM 0; sleep {GRACE_SECONDS}; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-
"""


@contextmanager
def child(
    command: Sequence[str | Path], output: IO[bytes] | int | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command`, and stop it and its descendants on leaving the block."""
    with subprocess.Popen(
        ["sh", "-c", KEEPER, "sh", *command],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=GRACE_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def interrupt_on_signals() -> None:
    """Make SIGTERM, and SIGINT even in a shell's background job, raise KeyboardInterrupt."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)


def confine_flower(home: Path) -> None:
    """Prepare the environment for Flower, here and in children. Call this before importing it."""
    os.environ["FLWR_HOME"] = str(home.absolute())
    os.environ.setdefault("FLWR_LOG_LEVEL", "WARNING")
    # Its processes talk to each other over HTTP, which must not go through a web proxy.
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt != "*":
        os.environ["no_proxy"] = ",".join(filter(None, [exempt, LOOPBACK]))


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def exclusive(lock: Path, complaint: str, patience: float = 1) -> Iterator[None]:
    """Hold `lock`, which ends with this process. The patience outlasts a look by `is_held`."""
    try:
        held = FileLock(lock, timeout=patience).acquire()
    except Timeout:
        raise InputError(complaint) from None
    with held:
        yield


def is_held(lock: Path) -> bool:
    try:
        with FileLock(lock, timeout=0.2):
            return False
    except Timeout:
        return True
