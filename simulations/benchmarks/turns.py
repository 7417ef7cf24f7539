"""Contestants in turns. Within a turn they meet much the same noise, so ratios are taken there."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import click

from fedshift.report.table import Table

Result = TypeVar("Result")
Turns = dict[str, list[dict[str, Result]]]  # by row: each turn's results, by contestant


def in_turns(
    rows: Mapping[str, Mapping[str, Callable[[], Result]]], most: int, minutes: float
) -> Turns[Result]:
    """A row takes no turn that would end after `minutes`. Each result is printed at once."""
    deadline, took = time.monotonic() + 60 * minutes, dict.fromkeys(rows, 0.0)
    turns: Turns[Result] = {row: [] for row in rows}
    for turn in range(1, most + 1):
        for row, contestants in rows.items():
            if (began := time.monotonic()) + took[row] > deadline:
                continue
            turns[row].append(results := {})
            for name in list(contestants)[:: 1 if turn % 2 else -1]:  # a drift then favours nobody
                try:
                    results[name] = contestants[name]()
                    click.echo(f"Turn {turn}; {row}; {name}: {results[name]}")
                except SystemExit as failure:  # the others' minutes are not to be lost
                    click.echo(f"Turn {turn}; {row}; {name} FAILED: {failure}")
            took[row] = time.monotonic() - began
    return turns


def medians(
    title: str, turns: Turns[Result], ours: str, seconds: Callable[[Result], float], digits: int
) -> Table:
    """Each contestant's median, and the median of its multiples of `ours`, with their range."""
    everyone = (name for row in turns.values() for turn in row for name in turn)
    others = [name for name in dict.fromkeys(everyone) if name != ours]
    rows: list[list[str | None]] = []
    for row, results in turns.items():
        rows.append([row, str(len(results))])
        for name in (ours, *others):
            times = [seconds(turn[name]) for turn in results if name in turn]
            rows[-1].append(f"{statistics.median(times):.{digits}f}" if times else None)
        for name in others:
            ratios = [
                seconds(t[name]) / seconds(t[ours]) for t in results if name in t and ours in t
            ]
            rows[-1].append(_with_range(ratios) if ratios else None)
    return Table(["", "Turns", ours, *others, *(f"{n} ÷ {ours}" for n in others)], rows, title)


def _with_range(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
