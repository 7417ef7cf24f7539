"""A worker answers for many nodes with one model. It keeps no state that a run depends on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict

from fedshift import protocol, queries
from fedshift.data.sites import Site
from fedshift.errors import explained
from fedshift.node.node import Node
from fedshift.privacy.noise import Noise
from fedshift.runs.store import CarriedStore
from fedshift.support.plugins import Objects, handing
from fedshift_client.app import build_app
from fedshift_client.privacy.outbox import Outbox
from fedshift_client.simulated import Simulation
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
        self.code: Objects = {}
        self.store = CarriedStore()
        self.app = build_app(self._answer)

    def load(self, sites: Sequence[Site], code: Objects) -> None:
        """`code` comes from the driver: the user's objects, which no import here would find."""
        # While the driver imports PyTorch, and not after it in the first round.
        from fedshift.models.flat import working_model
        from fedshift_sim.batching.batcher import Batcher

        working_model.cache_clear()  # its name may now stand for another model
        self.simulation, self.code = Simulation(sites, self.store), code
        self.batcher = Batcher()

    def answer(self, call: Call, arrays: dict[str, ArrayRecord]) -> Answer:
        self.store.states, self.store.written = call.states, {}
        with handing(self.code):
            try:
                return Answer(self._replies(call, arrays), self.store.written)
            except Exception as error:
                if told := explained(error):
                    return Answer([protocol.to_error(told)], self.store.written)
                raise

    def _replies(self, call: Call, arrays: dict[str, ArrayRecord]) -> list[RecordDict | Error]:
        """By the ClientApp, after or in place of any work that is quicker for many at once."""
        first, kind, shared = call.configs[0], call.message_type, RecordDict({**arrays})
        pace: Iterable[object] = call.node_ids
        if kind in (queries.TRAIN.kind, queries.RATIO.kind) and len(call.node_ids) > 1:
            plan = protocol.read_plan(first["plan"])
            nodes = [self._outbox(node_id, first).node for node_id in call.node_ids]
            configs = dict[Node, protocol.Config](zip(nodes, call.configs, strict=True))
            if kind == queries.RATIO.kind:
                if plan.settings.predictor == "local" and plan.settings.estimator != "oracle":
                    pace = self.batcher.with_predictors(nodes)
            elif not isinstance(nodes[0].privacy, Noise):  # whose steps are not batched
                if not self._outbox(call.node_ids[0], first).masker:
                    return [self.batcher.merged(configs, shared).content()]
                pace = self.batcher.with_updates(configs, shared)
        replies: list[RecordDict | Error] = []
        for _, node_id, config in zip(pace, call.node_ids, call.configs, strict=True):
            content = RecordDict({**arrays, "config": ConfigRecord(config)})
            context = Context(RUN_ID, node_id, {}, RecordDict(), {})
            reply = self.app(Message(content, node_id, kind), context)
            replies.append(reply.error if reply.has_error() else reply.content)
        return replies

    def _answer(self, message: Message, context: Context) -> RecordDict:
        outbox = self._outbox(context.node_id, protocol.config_of(message.content))
        return outbox.answer(message.metadata.message_type, message.content)

    def _outbox(self, node_id: int, config: protocol.Config) -> Outbox:
        return self.simulation.outbox(node_id - FIRST_NODE_ID, protocol.read_plan(config["plan"]))
