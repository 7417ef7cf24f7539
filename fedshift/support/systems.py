"""Training needs POSIX: process groups, forks and signals. Using a finished run does not."""

import sys

from fedshift.errors import InputError


def refuse_windows() -> None:
    if sys.platform.startswith("win"):
        raise InputError("fedshift cannot train on Windows itself: run it in WSL 2 or in Docker.")
