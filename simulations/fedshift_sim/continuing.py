"""Going on in the folder of an earlier call, for comparisons and studies alike.

One JSON file, the record, marks the folder as theirs and holds the settings of the work so far.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from fedshift.errors import InputError
from fedshift.runs.folder import LOCK, RunFolder
from fedshift.settings import dashed
from fedshift.support.spelling import shown_value


def claimed(record: Path) -> AbstractContextManager[None]:
    """Lock the record's folder, which must hold it or be empty."""
    out = record.parent
    if not record.is_file() and out.is_dir() and any(e.name != LOCK for e in out.iterdir()):
        raise InputError(f"{out} holds other files. Choose a new or empty --out.")
    return RunFolder(out).locked()


def check_same(before: Mapping[str, object], now: Mapping[str, object], subject: str) -> None:
    changes = [
        f"{dashed(key)} {shown_value(before.get(key))}, not {shown_value(value)}"
        for key, value in now.items()
        if before.get(key) != value
    ]
    if changes:
        raise InputError(
            f"{subject} had other settings: {'; '.join(changes)}. "
            "Give the same settings, or choose another --out."
        )
