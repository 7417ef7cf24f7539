"""What a real site does around each message: it logs it, and checks that its data still hold."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flwr.app import Message, RecordDict

from fedshift import protocol
from fedshift.errors import FedshiftError, InputError, RunError, explained
from fedshift.runs.store import FolderStore
from fedshift.support.files import CannotWrite
from fedshift.support.versions import CURE, check_version
from fedshift_client.node import Node
from fedshift_client.site_folder import Journal, run_folder
from fedshift_client.unchanged import check_unchanged

DOINGS = {
    protocol.JOIN: "Joining",
    protocol.SURVEY: "Describing the data, with noise",
    protocol.CENSUS: "Counting labels",
    protocol.RATIO: "Estimating the class mix",
    protocol.CALIBRATE: "Calibrating",
    protocol.ASSESS: "Assessing the model",
    protocol.EVALUATE: "Evaluating",
    protocol.FINISH: "Working out this site's answer",
    protocol.DELIVER: "Working out this site's answer, having missed the end of the run",
}


def run_of(message: Message) -> str | None:
    """The run's name, which a resumed run keeps, unlike Flower's id for it."""
    try:
        return str(json.loads(protocol.config_of(message.content)["plan"])["run"])
    except (KeyError, TypeError, ValueError):
        return None


@contextmanager
def visit(site_folder: Path, message: Message) -> Iterator[str]:
    """Yields the plan. Any error leaves the block in the form that the coordinator may see."""
    if (run := run_of(message)) is None:
        raise RunError(f"It cannot read this request. {CURE}")
    config = protocol.config_of(message.content)
    plan = json.loads(config["plan"])  # as plain JSON, since another version's may not validate
    journal, kind = Journal(run_folder(site_folder, run), run), message.metadata.message_type
    try:
        check_version(plan.get("version"))
        if kind == protocol.TRAIN:
            number = json.loads(config["instruction"])["server_round"]
            journal.write("stage", f"Training in round {number} of {plan['settings']['rounds']}")
        # A site that is left out is asked to join in every round, which must not bury the reason.
        elif kind in DOINGS and not (kind == protocol.JOIN and journal.path.exists()):
            journal.write("stage", DOINGS[kind])
        yield config["plan"]
    except Exception as error:
        raise _for_the_coordinator(explained(error) or error, journal) from None


def check_data(node: Node, kind: str) -> None:
    joining = kind in (protocol.JOIN, protocol.NOTICE)
    using = not joining and node.plan.data_schema is not None
    journal = journal_of(node)
    try:
        check_unchanged(node.as_read, journal.path, joining, using)
    except RunError:
        if kind != protocol.DELIVER:
            raise
        journal.write("warning", "The data changed since the run. This answer is for today's rows.")


def notice(node: Node, content: RecordDict) -> RecordDict:
    reason = protocol.body_of(content, protocol.Notice).text
    journal_of(node).write(
        "failed", f"{reason} Once that is mended, this site joins at the next round."
    )
    return RecordDict()


def journal_of(node: Node) -> Journal:
    assert isinstance(node.store, FolderStore)
    return Journal(node.store.root, node.plan.run)


def _for_the_coordinator(error: Exception, journal: Journal) -> FedshiftError:
    """Other errors may quote a cell, so their text stays at the site."""
    expected = isinstance(error, FedshiftError | CannotWrite)
    if not expected:
        traceback.print_exception(error)
    journal.write("failed", str(error) if expected else f"{type(error).__name__}: {error}")
    if isinstance(error, RunError):
        return error
    if isinstance(error, CannotWrite):
        return RunError(f"It cannot write to its folder: {error.strerror}.")
    if expected:
        return InputError("It could not use its data or these settings: its own log says why.")
    return RunError("It met an unexpected fault: its own log says why.")
