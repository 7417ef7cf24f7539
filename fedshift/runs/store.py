"""What a node keeps: its state by round, its own model and its predictions."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from fedshift.errors import RunError
from fedshift.support.files import file_stem, write_atomically


class Kept(NamedTuple):
    """The rounds whose state a node must keep, as the server names them. 0 is none."""

    accepted: int = 0
    pinned: int = 0  # accepted as of the last checkpoint


def state_path(node: str, round_number: int) -> str:
    """The coordinator names the round, so only a whole number may enter the path."""
    return f"state/{file_stem(node)}/{round_number:d}.safetensors"


def site_model_path(node: str) -> str:
    return f"sites/{file_stem(node)}.safetensors"


def site_result_path(node: str) -> str:
    return f"sites/{file_stem(node)}.json"


def site_tallies_path(node: str) -> str:
    return f"sites/tallies/{file_stem(node)}.safetensors"


def predictions_path(node: str) -> str:
    return f"predictions/{file_stem(node)}.csv"


class Store(Protocol):
    def read_state(self, node: str, round_number: int) -> bytes: ...

    def prune_states(self, node: str, kept: Kept) -> None:
        """Delete the node's state of all other rounds."""

    def write(self, path: str, content: bytes) -> None: ...


@dataclass(frozen=True)
class FolderStore:
    root: Path

    def read_state(self, node: str, round_number: int) -> bytes:
        path = self.root / state_path(node, round_number)
        if not path.is_file():
            raise RunError(f"{node} has lost its state of round {round_number}. Start a new run.")
        return path.read_bytes()

    def prune_states(self, node: str, kept: Kept) -> None:
        for path in (self.root / state_path(node, 0)).parent.glob("[0-9]*.safetensors"):
            if int(path.stem) not in kept:
                path.unlink()

    def write(self, path: str, content: bytes) -> None:
        write_atomically(self.root / path, content)


@dataclass
class CarriedStore:
    """For a worker that shares no disk with the run: state comes with a call, files go back."""

    states: dict[str, bytes] = field(default_factory=dict)
    written: dict[str, bytes] = field(default_factory=dict)

    def read_state(self, node: str, round_number: int) -> bytes:
        return self.states[node]

    def prune_states(self, node: str, kept: Kept) -> None:
        """The driver does, since it holds the files."""

    def write(self, path: str, content: bytes) -> None:
        self.written[path] = content
