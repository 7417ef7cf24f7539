"""The process in which the installed app answers one run's messages.

It keeps rows and model loaded between them, and gives the memory back when the run ends. If it
dies, the site stays connected.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path

from flwr.app import Context, Message, RecordDict

from fedshift import protocol
from fedshift.deployment import wire
from fedshift.errors import RunError
from fedshift.support.versions import CURE
from fedshift_client.app import app
from fedshift_client.privacy.sent_log import log_sent

NodeConfig = Mapping[str, str | int]
# Queries import these only when they need them, since joining needs no PyTorch.
PRELOADED = ("fedshift.node.results", "fedshift.node.predictor", "pandas", "scipy.optimize")
DIED = "Its process died, perhaps for lack of memory."
UNKNOWN = f"It does not know this request. {CURE}"


def prepare() -> None:
    """Start the process from which workers fork, so that its imports are done before a run.

    None of them may start CUDA, which a fork cannot inherit.
    """
    os.environ["PYTHONSAFEPATH"] = "1"  # a file in the working folder must not pose as a library
    forkserver.set_forkserver_preload([__name__, *PRELOADED])
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for this process to act on
    try:
        forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, before)


def decline(message: Message, error: RunError, node_config: NodeConfig) -> Message:
    """The reply to a message that the app does not answer. It is logged like any other."""
    reply = Message(protocol.to_error(error), reply_to=message)
    log_sent(Path(str(node_config["folder"])), message, reply)
    return reply


class Worker:
    def __init__(self, run_id: int, node_id: int, node_config: NodeConfig) -> None:
        self._arguments = run_id, node_id, dict(node_config)
        self._process: multiprocessing.process.BaseProcess | None = None

    def answer(self, message: Message) -> Message:
        if not (self._process and self._process.is_alive()):
            self._start()
        try:
            self._pipe.send_bytes(wire.to_bytes(message))
            return wire.from_bytes(self._pipe.recv_bytes())
        except (EOFError, OSError):
            self.close()
            return decline(message, RunError(DIED), self._arguments[2])

    def _start(self) -> None:
        forking = multiprocessing.get_context("forkserver")
        self._pipe, theirs = forking.Pipe()
        with theirs:
            process = forking.Process(target=_serve, args=(theirs, *self._arguments))
            process.start()
        self._process = process

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Connection, run_id: int, node_id: int, node_config: NodeConfig) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    wire.act_as(node_id, run_id)
    context = Context(run_id, node_id, dict(node_config), RecordDict(), {})
    with suppress(EOFError, BrokenPipeError):
        while True:
            message = wire.from_bytes(pipe.recv_bytes())
            try:
                reply = app(message, context)
            except ValueError:  # Flower's word for a type that has no handler
                reply = decline(message, RunError(UNKNOWN), node_config)
            pipe.send_bytes(wire.to_bytes(reply))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
