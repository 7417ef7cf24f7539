"""The papers' single-node experiments: `fedshift compare` on a file with a `study` key."""

import pkgutil
from pathlib import Path
from typing import Any

from fedshift.errors import InputError

STUDIES = {"olsa": "olsa_study:run", "vrls-ratio": "ratio_study:run"}


def run_study(values: dict[str, Any], out: Path) -> None:
    """Run the draws that `out` does not hold yet, then write the tables and the report."""
    name = str(values["study"]).lower()
    if name not in STUDIES:
        raise InputError(f"There is no study called {name}. Choose from {', '.join(STUDIES)}.")
    pkgutil.resolve_name(f"{__name__}.{STUDIES[name]}")(values | {"study": name}, out)
