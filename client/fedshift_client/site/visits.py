"""What a real site does around each message: it logs it, and checks that its data still hold."""

import json
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import Message, RecordDict

from fedshift import protocol, queries
from fedshift.errors import FedshiftError, InputError, RunError, explained
from fedshift.node.node import Node
from fedshift.queries.monitor import Monitoring
from fedshift.support.files import CannotWrite
from fedshift.support.versions import CURE, check_version
from fedshift_client.privacy.terms import Terms
from fedshift_client.site.folder import RunLog, keep_answer, run_folder
from fedshift_client.site.home import outbox_for
from fedshift_client.site.unchanged import check_unchanged


def run_of(message: Message) -> str | None:
    """The run's name, which a resumed run keeps, unlike Flower's id for it."""
    try:
        return str(json.loads(protocol.config_of(message.content)["plan"])["run"])
    except (KeyError, TypeError, ValueError):
        return None


def visit(message: Message, node_config: Mapping[str, Any]) -> RecordDict:
    """The reply. Any error leaves in the form that the coordinator may see."""
    if (run := run_of(message)) is None:
        raise RunError(f"It cannot read this request. {CURE}")
    config = protocol.config_of(message.content)
    plan = json.loads(config["plan"])  # as plain JSON, since another version's may not validate
    run_log = RunLog(run_folder(Path(node_config["folder"]), run), run)
    query = queries.BY_KIND.get(kind := message.metadata.message_type)
    try:
        check_version(plan.get("version"))
        # A site that is left out is asked to join in every round, which must not bury the reason.
        if query and query.doing and not (query is queries.JOIN and run_log.path.exists()):
            request = json.loads(config.get("body", "{}"))
            run_log.write("stage", query.doing.format_map(plan["settings"] | request))
        with (terms := Terms.of(node_config)).applied(config["plan"]) as agreed:
            outbox = outbox_for(node_config, agreed)
            if isinstance(query, Monitoring):  # it is about today's rows
                terms.check_columns(query.request_of(message.content).columns)
            elif query:  # the other steps of a masked sum read no row
                _check_data(outbox.node, query, run_log)
            return outbox.answer(kind, message.content)
    except Exception as error:
        raise _for_the_coordinator(explained(error) or error, run_log) from None


def _check_data(node: Node, query: object, run_log: RunLog) -> None:
    joining = query in (queries.JOIN, queries.NOTICE)
    using = not joining and node.plan.data_schema is not None
    if query is queries.DELIVER and (copy := keep_answer(run_log.path)):
        run_log.write("stage", f"The answer that this site had is kept in {copy}")
    try:
        check_unchanged(node.home.site, run_log.path, joining, using)
    except RunError:
        if query is not queries.DELIVER:
            raise
        run_log.write("warning", "The data changed since the run. This answer is for today's rows.")


def _for_the_coordinator(error: Exception, run_log: RunLog) -> FedshiftError:
    """Other errors may quote a cell, so their text stays at the site."""
    expected = isinstance(error, FedshiftError | CannotWrite)
    if not expected:
        traceback.print_exception(error)
    run_log.write("failed", str(error) if expected else f"{type(error).__name__}: {error}")
    if isinstance(error, RunError):
        return error
    if isinstance(error, CannotWrite):
        return RunError(f"It cannot write to its folder: {error.strerror}.")
    if expected:
        return InputError("It could not use its data or these settings: its own log says why.")
    return RunError("It met an unexpected fault: its own log says why.")
