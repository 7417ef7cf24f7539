"""The server's whole state after a round, in one file that is replaced atomically."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedshift.aggregation.sums import prefixed, under
from fedshift.data.schema.agreed import Schema
from fedshift.errors import InputError
from fedshift.formats import Format, upgraded
from fedshift.shift.safeguards.backtest import Backtest
from fedshift.support.arrays import Weights
from fedshift.support.files import write_atomically


class Progress(BaseModel):
    """All that is not an array. Dictionaries are keyed by node name."""

    format: int = Format.CHECKPOINT.version
    run: str
    data_schema: Schema
    settings: dict[str, Any] = {}  # these two for `runs.resuming`
    data: dict[str, str] = {}  # simulated nodes' fingerprints
    read_alike: bool = True  # whether the fedshift that began the run read rows as this one does
    round: int = 0
    seconds: float = 0.0
    bytes_sent: int = 0
    nodes: dict[str, str] = {}  # a digest of the label counts that each joined with
    counted: list[str] = []  # those that have trained toward the method's state
    test_prior_sum: list[float] = []  # of the nodes' estimates
    test_priors: dict[str, list[float]] = {}  # each of those, if disclosed for the report
    censuses: dict[bool, list[list[float]]] = {}  # of a masked run, which must not count again
    backtest: Backtest | None = None
    accepted: dict[str, int] = {}
    concluded: list[str] = []  # those that took `after_training`, as a round after the last
    dropped: dict[str, int] = {}


def read_arrays(path: Path) -> tuple[Weights, dict[str, str]]:
    """A safetensors file's arrays and metadata."""
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (SafetensorError, OSError):
        raise InputError(f"{path} is missing or damaged. Copy the run folder again.") from None


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    model: Weights
    state: Weights  # the method's, and the optimiser's

    def write(self, path: Path) -> None:
        arrays = prefixed("model", self.model) | prefixed("strategy", self.state)
        write_atomically(path, save(arrays, {"ledger": self.progress.model_dump_json()}))

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        arrays, metadata = read_arrays(path)
        values = json.loads(metadata.get("ledger", "{}"))
        values = upgraded(Format.CHECKPOINT, values | {"arrays": arrays}, path)
        arrays = values.pop("arrays")
        return cls(Progress(**values), under("model", arrays), under("strategy", arrays))
