"""The one way out of a node: here its own figures are held back, and its sums masked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from flwr.app import RecordDict

from fedshift import protocol, secure_protocol
from fedshift.aggregation.group import FEWEST_SITES
from fedshift.aggregation.sums import prefixed
from fedshift.data.description import by_name
from fedshift.errors import Refusal
from fedshift.protocol import FinishRequest, Introduction, Outcome, Score, Update
from fedshift.runs.store import FolderStore, site_result_path
from fedshift.runs.totals import result_sums
from fedshift.support.arrays import Weights
from fedshift_client.identity import Identity
from fedshift_client.keyring import site_masker
from fedshift_client.node import Node
from fedshift_client.secure import Masker, simulated_masker
from fedshift_client.terms import Terms

RESULTS = (protocol.EVALUATE, protocol.FINISH)
_NO_DIGEST, _NO_TERMS = {"digest": ""}, Terms()
_maskers = WeakKeyDictionary[Node, Masker]()


@dataclass(frozen=True)
class Outbox:
    node: Node
    terms: Terms
    identity: Identity | None = None  # of a real site

    @classmethod
    def of(cls, node: Node, node_config: Mapping[str, Any]) -> "Outbox":
        if node.peers:
            return cls(node, _NO_TERMS)
        identity = Identity.of(node_config) if node.settings.secure else None
        return cls(node, Terms.of(node_config), identity)

    def outgoing(self, message_type: str, asked: RecordDict, reply: RecordDict) -> RecordDict:
        """What may leave of a handler's reply."""
        node, settings = self.node, self.node.settings
        if message_type == protocol.RATIO and not settings.secure:
            self.terms.check_open_ratio()
        if message_type in RESULTS and self.terms.keep_results_private:
            reply = RecordDict()
        elif settings.withholds and not node.private:  # whose handlers give only noised sums
            reply = _withheld(node, message_type, asked, reply)
        return _masked(self._masker(), message_type, asked, reply) if settings.secure else reply

    def step(self, message_type: str, asked: RecordDict) -> RecordDict:
        masker, config = self._masker(), protocol.config_of(asked)
        return (masker.deal if message_type == secure_protocol.DEAL else masker.reveal)(config)

    def _masker(self) -> Masker:
        node, run = self.node, self.node.plan.run
        if node not in _maskers:
            if node.peers:
                _maskers[node] = simulated_masker(run, node.name)
            elif self.identity and isinstance(node.store, FolderStore):
                fewest = self.terms.min_sites or FEWEST_SITES
                _maskers[node] = site_masker(node.store.root, run, self.identity, fewest)
            else:
                raise Refusal("It has no key for secure sums. Use `fedshift client start`.")
        return _maskers[node]


def _withheld(node: Node, message_type: str, asked: RecordDict, reply: RecordDict) -> RecordDict:
    """The reply with no figure that is one site's. Those of the report become sums."""
    if message_type == protocol.JOIN:
        told = protocol.body_of(reply, Introduction)
        told = told.model_copy(update={"disclosure": told.disclosure.model_copy(update=_NO_DIGEST)})
        return RecordDict({**reply, **protocol.body_content(told)})
    if message_type == protocol.RATIO:
        return protocol.sums_content(protocol.sums_of(reply))
    if message_type == protocol.EVALUATE:
        return protocol.sums_content(protocol.body_of(reply, Score).sums())
    if message_type == protocol.FINISH:
        own, request = protocol.body_of(reply, Outcome), protocol.body_of(asked, FinishRequest)
        if node.peers:  # a real site has a whole folder of its own
            node.store.write(site_result_path(node.name), own.model_dump_json(indent=2).encode())
        sums = result_sums(own.result, request.pooled_mix, own.cautions, own.alone, own.real)
        return protocol.sums_content(protocol.sums_of(reply) | prefixed("results", sums))
    return reply


def _masked(masker: Masker, message_type: str, asked: RecordDict, reply: RecordDict) -> RecordDict:
    """Apart from names on joining, nothing but the masked sums gets through."""
    config = protocol.config_of(asked)
    if message_type == protocol.JOIN:
        shapes = {name: array.shape for name, array in _sums(message_type, reply).items()}
        more = {"voucher": masker.voucher(), "shapes": shapes}
        return protocol.body_content(protocol.body_of(reply, Introduction).model_copy(update=more))
    if not reply and not secure_protocol.is_step(config):
        return reply
    return masker.mask(message_type, config, _sums(message_type, reply))


def _sums(message_type: str, reply: RecordDict) -> Weights:
    if message_type == protocol.TRAIN:
        return Update.read(reply).sums()
    sums = protocol.sums_of(reply)
    if message_type in (protocol.JOIN, protocol.STATISTICS) and sums:
        return by_name(protocol.body_of(reply, Introduction).disclosure, sums)
    return sums
