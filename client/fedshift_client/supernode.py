"""Flower's SuperNode, as a program that reports plainly and ends when its connection does."""

import logging
import os
import sys
from pathlib import Path

from flwr.supernode.cli import flower_supernode


class Progress(logging.Handler):
    """Flower's log is the only place that tells of a connection or a request."""

    def __init__(self, connected: Path) -> None:
        super().__init__(logging.INFO)
        self.connected = connected

    def emit(self, record: logging.LogRecord) -> None:
        match record.getMessage().split():
            case ["SuperNode", "ID:", _]:
                self.connected.touch()
                print("Connected. Ctrl-C leaves the federation.", file=sys.stderr)
            case ["Receiving:", request, *_]:
                print(f"Working on {request}", file=sys.stderr)


if __name__ == "__main__":
    logging.getLogger("flwr").addHandler(Progress(Path(sys.argv.pop(1))))
    logging.getLogger("uvicorn.error").addFilter(lambda record: record.levelno > logging.INFO)
    try:
        flower_supernode()
    except Exception:
        logging.getLogger("flwr").exception("The SuperNode failed")
    # After an unexpected error Flower leaves the federation, but a thread keeps it alive.
    os._exit(1)
