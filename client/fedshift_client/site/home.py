"""A real site's home: the files that its operator named, and its folder for the run."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fedshift.data import sources
from fedshift.data.inputs import label_positions
from fedshift.data.options import SITE_COLUMNS, Layout, Reading, RowByRow
from fedshift.data.schema.agreed import Schema
from fedshift.data.sites import Site
from fedshift.data.tables.encoding import Telling
from fedshift.node.inspection import data_cautions
from fedshift.node.node import Answer, Home, Node
from fedshift.privacy.small_counts import FEWEST_ROWS, FEWEST_ROWS_FOR_A_NAME
from fedshift.protocol import Plan
from fedshift.runs.records import EventKind
from fedshift.runs.store import FolderStore
from fedshift.settings import Settings
from fedshift.shift.cautions import Caution
from fedshift.support.plugins import AT_SITES
from fedshift_client.privacy.outbox import Outbox, site_outbox
from fedshift_client.privacy.terms import check_text
from fedshift_client.site.answer import write_answer
from fedshift_client.site.files import stamp
from fedshift_client.site.folder import RunLog, run_folder

Pairs = tuple[tuple[str, Any], ...]

MIX = "state/estimated-mix.json"
# The coordinator names no file at a real site.
OWN_PATHS = Settings(dataset=AT_SITES).model_dump(include={"dataset", "data_dir", "partition"})


@dataclass(eq=False)
class SiteHome(Home):
    run_log: RunLog = field(kw_only=True)

    def rows(self, schema: Schema) -> Site:
        """Without the classes that it was too small to name, unless another site has."""
        rows = self.site.train
        unknown = np.array(label_positions(rows, schema)) == len(schema.classes)
        held_back = np.flatnonzero(unknown & ~self._nameable())
        return replace(self.site, train=rows.parted(np.isin(rows.labels, held_back))[0])

    def telling(self, told: Telling) -> Telling:
        names = {self.site.train.classes[at] for at in np.flatnonzero(self._nameable())}
        return replace(told, classes=names, hides_others=True)

    def cautions(self, node: Node) -> list[Caution]:
        return data_cautions(node, in_full=False)

    def note_mix(self, mix: list[float]) -> None:
        self.store.write(MIX, json.dumps(mix).encode())

    def noted_mix(self) -> list[float] | None:
        return json.loads(path.read_bytes()) if (path := self.run_log.path / MIX).exists() else None

    def log(self, kind: EventKind, text: str) -> None:
        self.run_log.write(kind, text)

    def keep(self, node: Node, answer: Answer) -> None:
        write_answer(node, answer, self.run_log)

    def _nameable(self) -> Any:
        """By class. A site with very few rows names none, and so is not asked to train."""
        counts = self.site.train.class_counts()
        return (counts >= FEWEST_ROWS_FOR_A_NAME) & (counts.sum() >= FEWEST_ROWS)


def outbox_for(config: Mapping[str, Any], plan: Plan) -> Outbox:
    """Rows stay loaded and encoded for as long as the files and the plan stay the same."""
    files = stamp(Path(config["data"]), Path(config["folder"]))
    return _outbox(tuple(config.items()), files, plan.model_dump_json())


@lru_cache(maxsize=1)
def _outbox(node_config: Pairs, files: int, plan_text: str) -> Outbox:
    config, plan = dict(node_config), Plan.model_validate_json(plan_text)
    settings = plan.settings
    site, read_as = _site(node_config, files, settings.encoder is not None, settings.noised)
    check_text(read_as["text"], settings.text)
    folder = run_folder(Path(config["folder"]), plan.run)
    machine = {"device": config.get("device", "auto"), "threads": int(config.get("threads", 1))}
    own, run_log = read_as | OWN_PATHS | machine, RunLog(folder, plan.run)
    return site_outbox(SiteHome(site, FolderStore(folder), own, run_log=run_log), plan, config)


@lru_cache(maxsize=1)
def _site(
    node_config: Pairs, files: int, streamed: bool, noised: bool
) -> tuple[Site, dict[str, Any]]:
    """With the settings that it was read by."""
    config = dict(node_config)
    table = {k: str(config.get(k, "")) or None for k in SITE_COLUMNS}
    reading = Reading.model_validate_json(str(config.get("reading", "{}")))
    own = table | dict(reading)
    layout = (RowByRow if noised else Layout).model_validate(own)
    return sources.load_site(Path(config["data"]), config["name"], layout, streamed), own
