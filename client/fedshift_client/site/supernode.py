"""A site's side of Flower's Fleet API, in place of Flower's SuperNode.

That one fetches each run's bundle and installs it. This one never asks for a bundle, and listens
on no port.
"""

import hashlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.proto.run_pb2 import GetRunRequest
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_pull_object_fn_protobuf,
    make_push_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, ObjectPushError
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedshift.deployment import signing, wire
from fedshift_client.site.authority import trusting

Response = TypeVar("Response")

HEARTBEAT_SECONDS = 10
PROMISED_SECONDS = 15  # the server counts a site as offline after twice this
OUTAGE_SECONDS = 120  # a site rides out a shorter outage, and keeps the reply it has ready
RETRY_SECONDS = 1
UPLOAD_POLL_SECONDS = 0.2
PASSING = (429, 502, 503, 504)
RUN_IS_OVER = (ApiErrorCode.FLEET_RUN_STATUS_NOT_ALLOWED, ApiErrorCode.FLEET_GET_RUN_FAILED)


class SuperNode:
    """Its methods raise httpx's errors when the server is gone, or no longer knows this site."""

    def __init__(self, address: str, authority: str, key: ec.EllipticCurvePrivateKey) -> None:
        trust = trusting(authority, key)
        signed = [NodeAuthHttpInterceptor(key, key.public_key())]
        self._fleet, self._brief = (
            FleetHttpClient(f"https://{address}", interceptors=signed, verify=trust, timeout=wait)
            for wait in (60, 5)
        )
        for client in (self._fleet, self._brief):
            client._client.follow_redirects = False  # the site talks to this address alone
        self._public_key = signing.public_bytes(key.public_key())
        self._node = Node()
        self._new_ticket()

    @property
    def node_id(self) -> int:
        return self._node.node_id

    def is_known(self) -> bool:
        """The SuperLink refuses an unknown key and a key in use in the same words. But it checks
        the key before the heartbeat interval, so an impossible interval tests the key alone.
        """
        with _unless(ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL):
            return self._activate(interval=0)
        return True

    @contextmanager
    def online(self) -> Iterator[bool]:
        """Yields False if the key is in use."""
        if not self._activate(PROMISED_SECONDS):
            yield False
            return
        left = threading.Event()
        threading.Thread(target=self._beat, args=(self._node, left), daemon=True).start()
        try:
            yield True
        finally:
            left.set()
            with suppress(httpx.HTTPError):
                self._brief.DeactivateNode(fleet.DeactivateNodeRequest(node_id=self.node_id))

    def receive(self) -> Message | None:
        """fedshift's server holds this request until it has a message, or for some seconds."""
        pulled = _retried(self._fleet.PullMessages, fleet.PullMessagesRequest(node=self._node))
        if not pulled.messages_list:
            return None
        self._new_ticket()
        arrival = wire.Arrival(pulled.messages_list[0], pulled.message_object_trees[0])
        run_id = arrival.head.metadata.run_id
        wire.act_as(self.node_id, run_id)
        ask = partial(_retried, self._fleet.PullObject)
        pull = make_pull_object_fn_protobuf(ask, self._node, run_id)
        with _unless(*RUN_IS_OVER), suppress(ObjectPullError):
            while not (message := arrival.collect(pull)):
                time.sleep(UPLOAD_POLL_SECONDS)
            if arrival.in_parts:
                _retried(self._fleet.ConfirmMessageReceived, arrival.receipt(self._node, run_id))
            return message
        return None

    def send(self, reply: Message) -> None:
        """A reply that is no longer wanted is dropped."""
        head, tree, parts = wire.parcel(wire.packed(reply))
        request = fleet.PushMessagesRequest(
            node=self._node, messages_list=[head], message_object_trees=[tree]
        )
        with _unless(*RUN_IS_OVER), suppress(ObjectPushError):
            pushed = _retried(self._fleet.PushMessages, request)
            ask, run_id = partial(_retried, self._fleet.PushObject), reply.metadata.run_id
            push = make_push_object_fn_protobuf(ask, self._node, run_id, pushed.session_id)
            # One by one: Flower's threads would keep the site from stopping until they are done.
            for name in parts.keys() & set(pushed.objects_to_push):
                push(name, parts[name].deflate())

    def runs_fedshift(self, run_id: int) -> bool | None:
        """Whether the run's bundle is the one that only names fedshift. None once it has ended."""
        with _unless(*RUN_IS_OVER):
            run = _retried(self._fleet.GetRun, GetRunRequest(node=self._node, run_id=run_id)).run
            return run.fab_hash == _own_bundle()
        return None

    def _new_ticket(self) -> None:
        self._fleet._client.headers[wire.TICKET_HEADER] = secrets.token_hex()

    def _activate(self, interval: float) -> bool:
        asked = fleet.ActivateNodeRequest(public_key=self._public_key, heartbeat_interval=interval)
        with _unless(ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED):
            self._node = Node(node_id=self._fleet.ActivateNode(asked).node_id)
            return True
        return False

    def _beat(self, node: Node, left: threading.Event) -> None:
        beat = SendNodeHeartbeatRequest(node=node, heartbeat_interval=PROMISED_SECONDS)
        pause = HEARTBEAT_SECONDS
        while not left.wait(pause):
            try:
                self._brief.SendNodeHeartbeat(beat)
                pause = HEARTBEAT_SECONDS
            except httpx.HTTPError:
                pause = RETRY_SECONDS


@cache
def _own_bundle() -> str:
    return hashlib.sha256(wire.app_bundle()).hexdigest()


def _retried(call: Callable[[Any], Response], request: object) -> Response:
    deadline = time.monotonic() + OUTAGE_SECONDS
    while True:
        try:
            return call(request)
        except httpx.HTTPError as error:
            final = (
                isinstance(error, httpx.HTTPStatusError)
                and error.response.status_code not in PASSING
            )
            if final or time.monotonic() > deadline:
                raise
        time.sleep(RETRY_SECONDS)


@contextmanager
def _unless(*codes: ApiErrorCode) -> Iterator[None]:
    """Leave the block if the SuperLink refuses for one of these reasons."""
    try:
        yield
    except httpx.HTTPStatusError as error:
        refusal = FlowerError.from_json(error.response.text)
        if not refusal or refusal.code not in codes:
            raise
