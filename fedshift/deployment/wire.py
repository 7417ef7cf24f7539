"""How a run and its messages travel through Flower's SuperLink.

Flower sends each record and array as an object of its own, at one request apiece. The SuperLink
also passes on content that lies inside a message, so a small one travels whole, in one request.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import tomli_w
from flwr.app import Array, ArrayRecord, Error, Message, RecordDict
from flwr.app.message import make_message, remove_content_from_message
from flwr.cli.build import build_fab_from_files
from flwr.common import serde, serde_utils
from flwr.proto import message_pb2, node_pb2, recorddict_pb2
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_object import InflatableObject
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectUnavailableError,
    inflate_object_from_contents,
)
from flwr.supercore.task_identity import TaskIdentity

LARGEST_WHOLE = 4_000_000  # bytes. Flower cuts larger arrays into chunks of 5 MB
PACKED = "packed content"
# A site changes this secret header once a message has reached it. Until then, it is sent again.
TICKET_HEADER = "fedshift-ticket"
COMPONENTS = {"serverapp": "fedshift_server.app:app", "clientapp": "fedshift_client.app:app"}


def app_bundle() -> bytes:
    """A Flower app that only names fedshift's. A site knows it by its hash: it must not change."""
    project = {
        "project": {"name": "fedshift", "version": "1.0.0"},
        "tool": {"flwr": {"app": {"publisher": "fedshift", "components": COMPONENTS}}},
    }
    return build_fab_from_files({"pyproject.toml": tomli_w.dumps(project).encode()})[0]


def act_as(node_id: int, run_id: int, task_id: int = 1) -> None:
    """No Message can be built until Flower knows its sender."""
    TaskIdentity.node_id, TaskIdentity.run_id, TaskIdentity.task_id = node_id, run_id, task_id


def to_bytes(message: Message) -> bytes:
    return bytes(serde.message_to_proto(message).SerializeToString())


def from_bytes(data: bytes) -> Message:
    return serde.message_from_proto(message_pb2.Message.FromString(data))


class Parcel(NamedTuple):
    """A message to push, and the objects that must follow it."""

    head: message_pb2.Message
    tree: message_pb2.ObjectTree
    objects: dict[str, InflatableObject]


def parcel(message: Message, largest_whole: int = LARGEST_WHOLE) -> Parcel:
    """Also gives `message` its id."""
    if _size(message) <= largest_whole:
        name = message.metadata.__dict__["_message_id"] = secrets.token_hex(32)
        return Parcel(serde.message_to_proto(message), message_pb2.ObjectTree(object_id=name), {})
    with objects.no_object_id_recompute():
        message.metadata.__dict__["_message_id"] = message.object_id
        head = serde.message_to_proto(remove_content_from_message(message))
        return Parcel(
            head, objects.get_object_tree(message), objects.get_all_nested_objects(message)
        )


def packed(message: Message) -> Message:
    """A large message as one array. Flower cuts only arrays, and nginx limits each request."""
    if _size(message) <= LARGEST_WHOLE:
        return message
    data = serde.recorddict_to_proto(message.content).SerializeToString()
    record = ArrayRecord({PACKED: Array("uint8", (len(data),), PACKED, data)})
    return make_message(message.metadata, RecordDict({PACKED: record}))


@dataclass
class Arrival:
    """A message that was pulled, and as many of its objects as have come."""

    head: message_pb2.Message
    tree: message_pb2.ObjectTree
    _contents: dict[str, bytes] = field(default_factory=dict)

    @property
    def in_parts(self) -> bool:
        return bool(self.tree.children)

    def collect(self, pull: Callable[[str], bytes]) -> Message | None:
        """The message, or None while its sender is still uploading. It never waits."""
        if not self.in_parts:
            return serde.message_from_proto(self.head)
        try:
            for part in objects.iterate_object_tree(self.tree):
                if part.object_id not in self._contents:
                    self._contents[part.object_id] = pull(part.object_id)
        except ObjectUnavailableError:
            return None
        whole = inflate_object_from_contents(self.tree.object_id, self._contents)
        if not isinstance(whole, Message):
            raise ValueError("the objects are not a message")
        content = whole.content
        if PACKED in content:
            data = content.array_records[PACKED][PACKED].data
            content = serde.recorddict_from_proto(recorddict_pb2.RecordDict.FromString(data))
        # The SuperLink has checked the head's metadata, and not the copy among the objects.
        return make_message(serde_utils.metadata_from_proto(self.head.metadata), content)

    def receipt(self, node: node_pb2.Node, run: int) -> message_pb2.ConfirmMessageReceivedRequest:
        """On which the SuperLink forgets the objects."""
        return message_pb2.ConfirmMessageReceivedRequest(
            node=node, run_id=run, message_object_id=self.tree.object_id
        )

    def failed(self, error: Error) -> Message:
        """The same message, with `error` in place of its content."""
        return make_message(serde_utils.metadata_from_proto(self.head.metadata), error=error)


def _size(message: Message) -> int:
    records = message.content.values() if message.has_content() else ()
    return sum(record.count_bytes() for record in records)
