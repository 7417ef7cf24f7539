"""The monitor at a real site: its table as it stands today, and its own copy of a run's model."""

from pathlib import Path

from fedshift.data.options import Reading
from fedshift.data.tables.table import FeatureTable
from fedshift.errors import Refusal
from fedshift.monitoring import folder
from fedshift.monitoring.by_run import by_run
from fedshift.monitoring.network import Findings
from fedshift.monitoring.reading import Asked, Read
from fedshift.node.node import Node
from fedshift.report.monitor import write_monitor_page
from fedshift.runs.card import read_card
from fedshift.runs.folder import MODEL_CARD
from fedshift.runs.store import FolderStore

FOLDER = "monitor"  # in the site's folder for the run


def paths(node: Node) -> tuple[Path, Path]:
    """Of the run and the table. No refusal here depends on a row."""
    store, table = node.home.store, node.home.site.test.pool
    if not (isinstance(store, FolderStore) and (store.root / MODEL_CARD).exists()):
        raise Refusal("It lacks this run's model. Hand it over with `fedshift server deliver`.")
    if not (isinstance(table, FeatureTable) and node.settings.time):
        raise Refusal("It has no table with dates. Its operator can name them with --time.")
    return store.root, Path(table.path)


def read(node: Node, asked: Asked) -> Read:
    """With the columns that its operator names now."""
    (run, table), own = paths(node), node.settings
    columns = {"label": own.label, "id": own.id, "time": own.time, "reading": Reading.of(own)}
    card = read_card(run).model_copy(update=columns)
    return by_run(run, card, table, asked, node.name, device=own.device)


def write_page(node: Node, findings: Findings) -> None:
    out = paths(node)[0] / FOLDER
    folder.check(out)
    folder.write(out, findings)
    write_monitor_page(out, findings, node.settings.label)
    for warning in findings.warnings:
        node.home.log("warning", warning)
    node.home.log("stage", f"This site's figures by period are in {out}: open report.html")
