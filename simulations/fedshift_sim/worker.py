"""A worker answers for many nodes with one model. It keeps no state that a run depends on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict

from fedshift import protocol
from fedshift.data.sites import Site
from fedshift.errors import explained
from fedshift.protocol import Plan
from fedshift.runs.store import CarriedStore
from fedshift.secure_protocol import is_step
from fedshift.support.plugins import Objects, handing
from fedshift_client.app import build_app
from fedshift_client.node import Node
from fedshift_sim.flower_internals import RUN_ID, allow_messages

FIRST_NODE_ID = 2


@dataclass(frozen=True)
class Call:
    """One worker's share of messages that have the same type and arrays."""

    message_type: str
    node_ids: list[int]
    configs: list[dict[str, Any]]
    states: dict[str, bytes]


@dataclass(frozen=True)
class Answer:
    """A reply for each node of the call, or one merged reply for all."""

    replies: list[RecordDict | Error]
    files: dict[str, bytes]


class Worker:
    def __init__(self) -> None:
        allow_messages()
        self.sites: Sequence[Site] = ()
        self.code: Objects = {}
        self.nodes: dict[int, Node] = {}
        self.store = CarriedStore()
        self.app = build_app(lambda context, plan: self._node(context.node_id, plan))

    def load(self, sites: Sequence[Site], code: Objects) -> None:
        """`code` comes from the driver: the user's objects, which no import here would find."""
        # While the driver imports PyTorch, and not after it in the first round.
        from fedshift.models.flat import working_model
        from fedshift_client.training import trainer_for

        trainer_for.cache_clear()  # it holds the last run's rows on the device
        working_model.cache_clear()  # its name may now stand for another model
        self.sites, self.code, self.nodes = sites, code, {}

    def answer(self, call: Call, arrays: dict[str, ArrayRecord]) -> Answer:
        with handing(self.code):
            return self._answer(call, arrays)

    def _answer(self, call: Call, arrays: dict[str, ArrayRecord]) -> Answer:
        self.store.states, self.store.written = call.states, {}
        mergeable = "mergeable" in call.configs[0] and not is_step(call.configs[0])
        if call.message_type == protocol.TRAIN and mergeable:
            return Answer([self._train_together(call, arrays)], self.store.written)
        replies = []
        for node_id, config in zip(self._prepared(call, arrays), call.configs, strict=True):
            content = RecordDict({**arrays, "config": ConfigRecord(config)})
            context = Context(RUN_ID, node_id, {}, RecordDict(), {})
            reply = self.app(Message(content, node_id, call.message_type), context)
            replies.append(reply.error if reply.has_error() else reply.content)
        return Answer(replies, self.store.written)

    def _prepared(self, call: Call, arrays: dict[str, ArrayRecord]) -> Iterator[int]:
        """The call's node ids, each after any work that is quicker for many nodes at once."""
        if call.message_type not in (protocol.TRAIN, protocol.RATIO) or len(call.node_ids) == 1:
            return iter(call.node_ids)
        from fedshift_client.predictor import with_predictors
        from fedshift_client.training import with_updates

        plan = protocol.read_plan(call.configs[0]["plan"])
        ids = {self._node(node_id, plan): node_id for node_id in call.node_ids}
        settings, nodes = plan.settings, iter(ids)
        if call.message_type == protocol.TRAIN:
            if settings.secure and settings.epsilon is None:
                nodes = with_updates(list(ids), call.configs, RecordDict({**arrays}))
        elif settings.predictor == "local" and settings.estimator != "oracle":
            nodes = with_predictors(list(ids))
        return map(ids.__getitem__, nodes)

    def _train_together(self, call: Call, arrays: dict[str, ArrayRecord]) -> RecordDict | Error:
        """What the ClientApp does for one node, for all of them at once."""
        from fedshift_client.training import train_nodes

        plan = protocol.read_plan(call.configs[0]["plan"])
        try:
            nodes = [self._node(node_id, plan) for node_id in call.node_ids]
            return train_nodes(nodes, call.configs, RecordDict({**arrays})).content()
        except Exception as error:
            if told := explained(error):
                return protocol.to_error(told)
            raise

    def _node(self, node_id: int, plan: Plan) -> Node:
        if node_id not in self.nodes or self.nodes[node_id].plan is not plan:
            site = self.sites[node_id - FIRST_NODE_ID]
            self.nodes[node_id] = Node(site, plan, self.store, self.sites)
        return self.nodes[node_id]
