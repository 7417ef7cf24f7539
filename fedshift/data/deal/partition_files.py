"""Partition files: which rows each node has, as JSON, as NumPy arrays or as a table."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedshift.data.arrays.npz import read_all_arrays
from fedshift.data.deal.scenarios import node_names
from fedshift.data.limits import check_size
from fedshift.data.sites import Site
from fedshift.errors import InputError
from fedshift.formats import Format, upgraded
from fedshift.support.arrays import Ints
from fedshift.support.spelling import key, listed, shown, tidy

PARTS = {
    "train": "train", "training": "train", "test": "test", "testing": "test",
    "validation": "validation", "valid": "validation", "val": "validation",
}  # fmt: skip
ROW_COLUMNS = ("row", "index", "idx")
NODE_COLUMNS = ("node", "client", "site", "partition")
PART_COLUMNS = ("part", "split")

Entry = tuple[str, str | None, Any]  # a part; a node, or None for all nodes; and its rows


@dataclass(frozen=True)
class Partition:
    """Rows by part and then by node, as sorted positions in the data's files."""

    source: str
    own: dict[str, dict[str, Ints]]
    common: dict[str, Ints]

    @classmethod
    def of(cls, source: str, entries: Sequence[Entry]) -> "Partition":
        names = _names([node for _, node, _ in entries if node is not None], source)
        if not names or any(entry[:2] == ("train", None) for entry in entries):
            raise InputError(f"{source} needs a list of training rows for each site.")
        partition = cls(source, {}, {})
        for part, node, values in entries:
            if node is None:
                lists, name, owner = partition.common, part, f"the common {part} set"
            else:
                lists, name = partition.own.setdefault(part, {}), names[node]
                owner = f"site {shown(name)}"
            if name in lists:
                raise InputError(f"{source} lists the {part} rows of {owner} twice.")
            lists[name] = _positions(values, f"{source}: {owner}")
        for name in sorted(set(names.values())):
            if not len(partition.own.get("train", {}).get(name, ())):
                raise InputError(f"{source}: site {shown(name)} has no training rows.")
        for part in partition.own.keys() & partition.common.keys():
            raise InputError(f"{source} has both common {part} rows and sites' own. Keep one kind.")
        return partition


def read_partition(path: Path) -> Partition:
    if not path.is_file():
        raise InputError(f"There is no partition file called {path}.")
    suffix = path.suffix.lower()
    if suffix in (".npy", ".pkl", ".pickle", ".pt", ".pth"):
        raise InputError(f"Cannot read {path}, a {suffix} file. Save it as JSON, .npz or CSV.")
    read = {".json": _json_entries, ".npz": _array_entries}.get(suffix, _table_entries)
    return Partition.of(str(path), read(path))


def partition_json(sites: Sequence[Site], validation: bool) -> str:
    """What `read_partition` takes to give these sites again, without periods or repeated rows."""
    common = len(sites) > 1 and all(site.test is sites[0].test for site in sites)
    scored = (
        sites[0].test.picked.tolist()
        if common
        else {site.name: list(dict.fromkeys(site.test.picked.tolist())) for site in sites}
    )
    values = {
        "format": Format.PARTITION.version,
        "train": {site.name: site.train.picked.tolist() for site in sites},
        "validation" if validation else "test": scored,
    }
    return json.dumps(values, separators=(",", ":")) + "\n"


def _json_entries(path: Path) -> list[Entry]:
    """Nodes within parts, parts within nodes, or nodes alone."""

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(values := dict(pairs)) < len(pairs):
            raise ValueError(f"it has a key twice among {listed(name for name, _ in pairs)}")
        return values

    check_size(path.stat().st_size, path)
    try:
        values = json.loads(path.read_bytes(), object_pairs_hook=mapping)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as JSON: {error}.") from None
    if isinstance(values, dict) and "format" in values:
        values = upgraded(Format.PARTITION, values, path)
        del values["format"]
    if isinstance(values, dict) and "train" in map(PARTS.get, map(key, values)):
        return [
            (_part(part, path), node, rows)
            for part, nodes in values.items()
            for node, rows in _by_node(nodes).items()
        ]
    return [
        (_part(part, path), node, rows)
        for node, parts in _by_node(values).items()
        for part, rows in (parts if isinstance(parts, dict) and parts else {"train": parts}).items()
    ]


def _by_node(values: Any) -> Mapping[str | None, Any]:
    if isinstance(values, list) and any(isinstance(each, list | dict) for each in values):
        return {str(number): each for number, each in enumerate(values)}
    return values if isinstance(values, dict) else {None: values}


def _array_entries(path: Path) -> list[Entry]:
    """Arrays called NODE, NODE_PART, PART_NODE or PART. Unnamed ones are numbered nodes."""
    entries: list[Entry] = []
    for name, rows in read_all_arrays(path).items():
        words = re.sub(r"^arr_(?=\d+$)", "", name).split("_")
        end = next((end for end in (-1, 0) if key(words[end]) in PARTS), None)
        part = "train" if end is None else PARTS[key(words.pop(end))]
        entries.append((part, "_".join(words) or None, rows))
    return entries


def _table_entries(path: Path) -> list[Entry]:
    from fedshift.data.tables.files.reading import read_table
    from fedshift.data.tables.loading import rows_of_sites

    raw = read_table(path)
    row, node, part = (
        [column for column in raw.header if re.sub(r"[ _-]?id$", "", key(column)) in names]
        for names in (ROW_COLUMNS, NODE_COLUMNS, PART_COLUMNS)
    )
    # Other columns are ignored, so one that marks test rows must be found under any name.
    others = [column for column in raw.header if column not in row + node]
    part = part or [column for column in others if key(raw.typed(column)[0].as_py()) in PARTS]
    if len(row) != 1 or len(node) != 1 or len(part) > 1:
        raise InputError(
            f"{path} needs the columns row and node, and may have split. "
            f"Its header has {listed(raw.header)}."
        )
    rows = raw.numbers(row[0])
    for bad in np.flatnonzero(rows % 1 != 0).tolist():
        raise InputError(f"{raw.where(bad)}: column {shown(row[0])} needs a whole number.")
    parts = np.full(len(raw), "train")
    if part:
        parts = np.array([_part(name, path) for name in raw.typed(part[0]).to_pylist()])
    return [
        (str(kind), name, rows[own[parts[own] == kind]])
        for name, own in rows_of_sites(raw, node[0]).items()
        for kind in np.unique(parts[own])
    ]


def _part(name: str, path: Path) -> str:
    if key(name) not in PARTS:
        raise InputError(f"{path} has {shown(name)} where train, test or validation belongs.")
    return PARTS[key(name)]


def _names(spellings: Sequence[str], source: str) -> dict[str, str]:
    """Each spelling's node. Numbered nodes get the names that a scenario would give them."""
    if not all(map(key, spellings)):
        raise InputError(f"{source} has a site without a name.")
    if spellings and all(re.fullmatch(r"[0-9]{1,18}", key(name)) for name in spellings):
        return dict(zip(spellings, node_names([int(key(n)) for n in spellings]), strict=True))
    first: dict[str, str] = {}
    return {name: first.setdefault(key(name), tidy(name)) for name in spellings}


def _positions(values: Any, owner: str) -> Ints:
    flat = not isinstance(values, list) or all(type(each) in (int, float) for each in values)
    rows = np.asarray(values if flat else None)
    if rows.ndim != 1 or rows.dtype.kind not in "iuf" or (rows != np.round(rows)).any():
        raise InputError(f"{owner} needs a list of whole numbers, the positions of its rows.")
    distinct, times = np.unique(
        rows.astype(float).clip(-1e18, 1e18).astype(np.int64), return_counts=True
    )
    for row in distinct[times > 1]:
        raise InputError(f"{owner} has row {row} twice.")
    return distinct
