"""A run's grid of real sites. Unlike Flower's, it never waits for one site's upload."""

import threading
from collections.abc import Iterable
from contextlib import suppress

import httpx
from flwr.app import Error, Message
from flwr.common.serde import run_from_proto
from flwr.proto import runtime_pb2 as runtime
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_pull_object_fn_protobuf,
    make_push_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, push_objects
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.superlink.grid import HttpGrid

from fedshift.deployment import wire
from fedshift.errors import RunError
from fedshift.protocol import to_error
from fedshift.support.flower_constants import ErrorCode

HEARTBEAT_SECONDS = 15
LARGEST_PUSH = 64_000_000  # bytes of whole messages. As objects, one model serves all sites


class SiteGrid(HttpGrid):
    def __init__(self, client: RuntimeHttpClient, token: str) -> None:
        super().__init__(token=token)
        self._client = client
        task = client.PullTaskInput(runtime.PullTaskInputRequest())
        self._run_id = task.run.run_id
        self.set_run(run_from_proto(task.run))
        wire.act_as(self.node.node_id, self._run_id, task.task_id)
        self._arriving: list[wire.Arrival] = []
        self._closed = threading.Event()
        threading.Thread(target=self._beat, args=(client,), daemon=True).start()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        if not (messages := list(messages)):
            return []
        largest = min(wire.LARGEST_WHOLE, LARGEST_PUSH // len(messages))
        heads, trees, parts = zip(*(wire.parcel(m, largest) for m in messages), strict=True)
        client = self._runtime_client
        pushed = client.PushMessages(
            runtime.PushAppMessagesRequest(messages_list=heads, message_object_trees=trees)
        )
        push_objects(
            {name: part for each in parts for name, part in each.items()},
            make_push_object_fn_protobuf(
                client.PushObject, self.node, self._run_id, pushed.session_id
            ),
            object_ids_to_push=set(pushed.objects_to_push),
        )
        return list(pushed.message_ids)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """The replies that are complete. An upload that is no longer asked for is discarded."""
        wanted = set(message_ids)
        unanswered = wanted - {reply.head.metadata.reply_to_message_id for reply in self._arriving}
        request = runtime.PullAppMessagesRequest(message_ids=unanswered)
        pulled = self._runtime_client.PullMessages(request)
        if not pulled.messages_list:  # the doorman has held that answer, perhaps until a reply came
            pulled = self._runtime_client.PullMessages(request)
        new = map(wire.Arrival, pulled.messages_list, pulled.message_object_trees)
        arrivals, self._arriving, replies = [*self._arriving, *new], [], []
        online = set(self.get_node_ids()) if any(each.in_parts for each in arrivals) else set()
        for arrival in arrivals:
            if arrival.head.metadata.reply_to_message_id in wanted:
                if not (reply := self._collect(arrival, online)):
                    self._arriving.append(arrival)
                    continue
                replies.append(reply)
            if arrival.in_parts:
                self._runtime_client.ConfirmMessageReceived(
                    arrival.receipt(self.node, self._run_id)
                )
        return replies

    def close(self) -> None:
        self._closed.set()
        super().close()

    def _collect(self, arrival: wire.Arrival, online: set[int]) -> Message | None:
        ask = self._runtime_client.PullObject
        try:
            reply = arrival.collect(make_pull_object_fn_protobuf(ask, self.node, self._run_id))
        except httpx.HTTPError:
            raise
        except ObjectPullError:
            return arrival.failed(Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE))
        except Exception:  # damaged bytes can raise nearly anything
            return arrival.failed(to_error(RunError("its reply is malformed")))
        if not reply and arrival.head.metadata.src_node_id not in online:
            return arrival.failed(Error(ErrorCode.NODE_UNAVAILABLE))
        return reply

    def _beat(self, client: RuntimeHttpClient) -> None:
        """Without it, the SuperLink ends the run within a minute."""
        while not self._closed.wait(HEARTBEAT_SECONDS):
            with suppress(httpx.HTTPError, RuntimeError):  # the latter, if it was just closed
                client.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())
