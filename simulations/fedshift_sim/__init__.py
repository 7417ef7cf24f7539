"""Whole federations on one machine or a Ray cluster."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedshift.runs.records import Summary

__all__ = ["simulate"]


def simulate(
    *, out: str | Path | None = None, overwrite: bool = False, **settings: Any
) -> "Summary":
    """Run one federation, quietly, and return the keys of its summary.json as attributes.

    `settings` are the flags of `fedshift simulate`, with underscores. Bad input raises a
    ValueError, and a failed run a RuntimeError.

    >>> simulate(out="runs/first", nodes=5, scenario="dirichlet").accuracy  # doctest: +SKIP
    """
    from fedshift_sim.launch import start

    return start(settings, Path(out) if out else None, overwrite).summary()
