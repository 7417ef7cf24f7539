"""The time and the run's name, which begin each line of a deployment's logs."""

from datetime import datetime

from fedshift.support.files import printable

LONGEST_NAME = 80


def now() -> str:
    """Local, with its offset: sites and coordinator may be in different zones."""
    return datetime.now().astimezone().isoformat(timespec="seconds")


def stamp(run: str | None = None, time: str | None = None) -> str:
    return (time or now()) + (f" [{printable(run[:LONGEST_NAME])}]" if run else "")


def stamped(text: str, run: str | None = None) -> str:
    return f"{stamp(run)} {printable(text)}"
