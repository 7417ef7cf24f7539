"""The Flower ClientApp: the same on the Ray grid, in Flower's runtime and at a real site."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedshift import protocol, secure_protocol
from fedshift.aggregation.census import census_sums
from fedshift.data import sources
from fedshift.data.description import describe
from fedshift.data.sites import Site
from fedshift.data.tables.options import Reading
from fedshift.errors import InputError, explained
from fedshift.protocol import Introduction, Plan
from fedshift.runs.store import FolderStore
from fedshift.settings import Settings
from fedshift.support.plugins import AT_SITES
from fedshift_client import private
from fedshift_client.files import stamp
from fedshift_client.inspection import telling
from fedshift_client.node import Node
from fedshift_client.outbox import Outbox
from fedshift_client.sent_log import log_sent
from fedshift_client.site_folder import run_folder
from fedshift_client.terms import Terms, check_text
from fedshift_client.visits import check_data, visit

Locate = Callable[[Context, Plan], Node]
Pairs = tuple[tuple[str, Any], ...]

# Named, not imported: Flower may start a process for each message, and joining needs no PyTorch.
HANDLERS = {
    protocol.JOIN: "fedshift_client.app:join",
    protocol.STATISTICS: "fedshift_client.app:join",
    protocol.CENSUS: "fedshift_client.app:census",
    protocol.ENCODE: "fedshift_client.encoding:encode_rows",
    protocol.RATIO: "fedshift_client.estimation:ratio",
    protocol.ASSESS: "fedshift_client.estimation:assess",
    protocol.CALIBRATE: "fedshift_client.estimation:calibrate",
    protocol.TRAIN: "fedshift_client.training:train_node",
    protocol.EVALUATE: "fedshift_client.evaluation:evaluate",
    protocol.FINISH: "fedshift_client.evaluation:finish",
    protocol.DELIVER: "fedshift_client.evaluation:deliver",
    protocol.NOTICE: "fedshift_client.visits:notice",
}
# The coordinator names no file at a real site.
OWN_PATHS = Settings(dataset=AT_SITES).model_dump(include={"dataset", "data_dir", "partition"})


def build_app(locate: Locate) -> ClientApp:
    """A ClientApp for nodes that `locate` finds."""
    client_app = ClientApp()
    for message_type in (*HANDLERS, protocol.SURVEY, *secure_protocol.STEPS):
        category, _, action = message_type.partition(".")
        getattr(client_app, category)(action or "default")(partial(_answer, locate))
    return client_app


def join(node: Node, content: RecordDict) -> RecordDict:
    site, size = Site(node.name, node.part().training, node.site.test), len(node.peers) or None
    disclosure, sums = describe(site, node.plan.data_schema is not None, telling(node))
    introduction = Introduction(name=node.name, disclosure=disclosure, federation_size=size)
    return RecordDict({**protocol.body_content(introduction), **protocol.sums_content(sums)})


def census(node: Node, content: RecordDict) -> RecordDict:
    rows = node.part(protocol.body_of(content, protocol.Request).early).training
    return protocol.sums_content(census_sums(node.class_counts(rows)))


def locate_by_config(context: Context, plan: Plan) -> Node:
    """A real site reads what its own operator named. Flower's runtime gives a partition instead."""
    config = context.node_config
    if _is_real_site(context):
        files = stamp(Path(str(config["data"])), Path(str(config["folder"])))
        return _real_node(tuple(config.items()), files, plan.model_dump_json())
    if "partition-id" not in config or plan.out is None:
        raise InputError("This node has no data. Start it with `fedshift client start`.")
    return _simulated_nodes(plan.model_dump_json(), int(config["num-partitions"]))[
        int(config["partition-id"])
    ]


def _is_real_site(context: Context) -> bool:
    return "data" in context.node_config


@lru_cache(maxsize=1)
def _real_node(node_config: Pairs, files: int, plan_text: str) -> Node:
    """Rows stay loaded and encoded for as long as the files and the plan stay the same."""
    config, plan = dict(node_config), protocol.read_plan(plan_text)
    site, read_as = _real_site(node_config, files, plan.settings.encoder is not None)
    check_text(read_as["text"], plan.settings.text)
    store = FolderStore(run_folder(Path(str(config["folder"])), plan.run))
    device, threads = str(config.get("device", "auto")), int(config.get("threads", 1))
    own = {**read_as, **OWN_PATHS, "device": device, "threads": threads}
    home, cap = Path(str(config["folder"])), Terms.of(config).max_epsilon
    return Node(site, plan, store, own_settings=own, home=home, max_epsilon=cap)


@lru_cache(maxsize=1)
def _real_site(node_config: Pairs, files: int, streamed: bool) -> tuple[Site, dict[str, Any]]:
    """With the settings that it was read by."""
    config = dict(node_config)
    table = {k: str(config.get(k, "")) or None for k in ("label", "id", "time", "test_from")}
    reading = Reading.model_validate_json(str(config.get("reading", "{}")))
    folder, name = Path(config["data"]), str(config["name"])
    site = sources.load_site(folder, name, **table, reading=reading, streamed=streamed)
    return site, table | dict(reading)


@lru_cache(maxsize=1)
def _simulated_nodes(plan_text: str, supernodes: int) -> list[Node]:
    plan = protocol.read_plan(plan_text)
    sites: list[Site] = sources.load_sites(Settings(**{**dict(plan.settings), "nodes": supernodes}))
    if len(sites) != supernodes:
        raise InputError(f"The data hold {len(sites)} sites: set num-supernodes to that number.")
    return [Node(site, plan, FolderStore(Path(plan.out or "")), sites) for site in sites]


def _answer(locate: Locate, message: Message, context: Context) -> Message:
    reply = _reply(locate, message, context)
    if _is_real_site(context):
        log_sent(Path(str(context.node_config["folder"])), message, reply)
    return reply


def _reply(locate: Locate, message: Message, context: Context) -> Message:
    kind, asked = message.metadata.message_type, message.content
    try:
        with _agreed(context, message) as plan:
            node = locate(context, plan)
            if _is_real_site(context):
                check_data(node, kind)
            outbox = Outbox.of(node, context.node_config)
            if kind in secure_protocol.STEPS:
                return Message(outbox.step(kind, asked), reply_to=message)
            handler = private.handler_for(node, kind) if node.private else HANDLERS[kind]
            reply = pkgutil.resolve_name(handler)(node, asked)
            return Message(outbox.outgoing(kind, asked, reply), reply_to=message)
    except Exception as error:
        if (told := explained(error)) is None:
            raise
        return Message(protocol.to_error(told), reply_to=message)


@contextmanager
def _agreed(context: Context, message: Message) -> Iterator[Plan]:
    if not _is_real_site(context):
        yield protocol.read_plan(protocol.config_of(message.content)["plan"])
        return
    with (
        visit(Path(str(context.node_config["folder"])), message) as plan_text,
        Terms.of(context.node_config).applied(plan_text) as plan,
    ):
        yield plan


app = build_app(locate_by_config)
