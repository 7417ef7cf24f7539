"""Talking to nodes: instructions out, checked replies in, with a timeout and a quorum."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.serverapp import Grid

from fedshift import protocol
from fedshift.aggregation.sums import Shapes, add
from fedshift.errors import FedshiftError, RunError
from fedshift.protocol import ERROR_CODES, Config, MergedReply, Plan, Voucher
from fedshift.queries.query import Asked, Query, Reply
from fedshift.support.arrays import Sums, Weights
from fedshift.support.files import printable
from fedshift.support.flower_constants import ErrorCode

Read = TypeVar("Read")
POLL_SECONDS = 0.2
POLLS_PER_ROLL_CALL = 10
LONGEST_REASON = 600
MOST_TRIES = 3
LATE, OFFLINE = "no reply in time", "it is offline"
FLOWERS_REASONS = {
    ErrorCode.MESSAGE_UNAVAILABLE: LATE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: LATE,
    ErrorCode.NODE_UNAVAILABLE: OFFLINE,
}


class GivenUp(RunError):
    """A total is lost, and its question will be answered again only by the very same sites."""


@dataclass(eq=False)
class Member:
    name: str
    node_id: int | None = None  # None after a resume, until the node has joined again
    digest: str | None = None  # of its label counts
    labelled: bool = True
    has_test_rows: bool = True
    timed: bool = False
    revoked: bool = False
    voucher: Voucher | None = None


Faults = dict[Member, FedshiftError]
Replies = Sequence[Message] | None  # None for a question that has yet to go out
Reader = Callable[[list[Member], RecordDict], Read]
Accepted = list[tuple[list[Member], Read]]


class Total(NamedTuple):
    sums: Sums
    senders: list[Member]
    own: dict[Member, Any]  # what they disclosed, as the query's `Own`


@dataclass
class Question:
    """Instructions that went out together. A member that is offline has no message."""

    message_type: str
    topic: str
    configs: Mapping[Member, Config]
    records: Mapping[str, ArrayRecord]
    online: Set[Member]
    common_config: Config
    ttl: float | None
    shapes: Shapes | None = None  # of the sums that a reply may hold, where the server knows them
    hear: Callable[[Member, RecordDict], object] = lambda *_: None  # what comes beside masked sums

    @property
    def members(self) -> list[Member]:
        return list(self.configs)

    @cached_property
    def messages(self) -> dict[Member, Message]:
        """Equal instructions share their content, as in Flower's own strategies."""
        messages = {}
        for config, alike in groupby(self.configs, self.configs.__getitem__):
            record = ConfigRecord({**self.common_config, **config})
            content = RecordDict({**self.records, "config": record})
            for member in alike:
                if member.node_id is not None and member in self.online:
                    messages[member] = Message(
                        content, member.node_id, self.message_type, ttl=self.ttl
                    )
        return messages


@dataclass
class Federation:
    grid: Grid
    timeout: float | None = None
    quorum: float = 0.5
    warn: Callable[[str], None] = logging.getLogger("flwr").warning
    exact: bool = True  # whether sums come without noise
    plan: Plan | None = None
    common_config: Config = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)
    bytes_received: int = 0
    fewest = 1  # sites in a sum

    @property
    def strict(self) -> bool:
        """Whether any node's fault stops the run."""
        return self.timeout is None and self.quorum == 1

    def may_ask(self, query: Query[Any]) -> bool:
        return (query.sends if self.exact else query.sends_noised) is not None

    def announce(self, plan: Plan) -> None:
        self.plan, self.common_config = plan, {"plan": plan.model_dump_json()}

    def put(
        self,
        query: Query[Asked],
        request: Asked,
        members: Sequence[Member],
        records: Mapping[str, ArrayRecord] | None = None,
        kept: Mapping[Member, Config] | None = None,
        required: bool = True,
    ) -> Total:
        """Ask a query, and check each reply as far as it can be seen."""
        plan = self.plan
        assert plan is not None
        shapes, own = query.shapes(request, plan), {}

        def hear(member: Member, content: RecordDict) -> None:
            if query.Own and "config" in content and "body" in protocol.config_of(content):
                told = protocol.body_of(content, query.Own)
                query.check_own(Reply(protocol.sums_of(content), told), plan)
                own[member] = told

        def read(member: Member, content: RecordDict) -> Weights:
            sums = query.checked(protocol.sums_of(content), shapes, self.exact)
            hear(member, content)
            return sums

        question = replace(
            self.query(query, request, members, records, kept), shapes=shapes, hear=hear
        )
        total, senders = self.total(question, read, required=required)
        return Total(total, senders, {member: own[member] for member in senders if member in own})

    def query(
        self,
        query: Query[Asked],
        request: Asked,
        members: Sequence[Member],
        records: Mapping[str, ArrayRecord] | None = None,
        kept: Mapping[Member, Config] | None = None,
    ) -> Question:
        """`kept` names the state that each member is to start from."""
        body = protocol.body_config(request)
        configs = {member: {**body, **(kept or {}).get(member, {})} for member in members}
        return self.question(query.kind, query.topic.format_map(dict(request)), configs, records)

    def ranked(self) -> list[Member]:
        """By name: Flower's node ids are random, and must not shape a run."""
        return [
            self.members[name] for name in sorted(self.members) if not self.members[name].revoked
        ]

    def labelled(self) -> list[Member]:
        return [member for member in self.ranked() if member.labelled]

    def online(self, members: Sequence[Member]) -> list[Member]:
        ids = set(self.grid.get_node_ids())
        return [member for member in members if member.node_id in ids]

    def question(
        self,
        message_type: str,
        topic: str,
        configs: Mapping[Member, Config],
        records: Mapping[str, ArrayRecord] | None = None,
    ) -> Question:
        online, common = set(self.online(list(configs))), self.common_config
        return Question(message_type, topic, configs, records or {}, online, common, self.timeout)

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        """As `Grid.send_and_receive`, which sleeps three seconds between polls."""
        deadline = time.monotonic() + (self.timeout or math.inf)
        connections = self._connections()
        pending = {key for key in self.grid.push_messages(messages) if key}
        replies: list[Message] = []
        polls = 0
        while pending:
            polls, before, began = polls + 1, len(replies), time.monotonic()
            # Before the pull, so that a reply sent ahead of a restart still counts.
            restarted = set() if polls % POLLS_PER_ROLL_CALL else self._restarted(connections)
            for reply in self.grid.pull_messages(list(pending)):
                replies.append(reply)
                merged = reply.message_ids if isinstance(reply, MergedReply) else ()
                pending.difference_update([reply.metadata.reply_to_message_id, *merged])
            for sent in messages if restarted else ():
                if sent.metadata.dst_node_id in restarted and sent.metadata.message_id in pending:
                    replies.append(Message(Error(ErrorCode.NODE_UNAVAILABLE), reply_to=sent))
                    pending.remove(sent.metadata.message_id)
            if not pending or time.monotonic() > deadline:
                break
            if len(replies) == before:  # a deployment's grid has waited already
                time.sleep(max(began + POLL_SECONDS - time.monotonic(), 0))
        return replies

    def accept(
        self, question: Question, replies: Replies, read: Reader[Read], required: bool = True
    ) -> Accepted[Read]:
        """What `read` makes of each reply, in the order asked. It refuses one by raising."""
        accepted, missing = self.sort(question, replies, read)
        self.drop(question, missing, required)
        return accepted

    def sort(
        self, question: Question, replies: Replies, read: Reader[Read]
    ) -> tuple[Accepted[Read], Faults]:
        """The replies that were accepted, and why each other member has none."""
        if replies is None:
            replies = self.exchange(list(question.messages.values()))
        accepted = []
        faults: Faults = {}
        for senders, reply in _by_sender(question, replies):
            try:
                if reply.has_error():
                    code, reason = reply.error.code, reply.error.reason or ""
                    raise ERROR_CODES.get(code, RunError)(FLOWERS_REASONS.get(code, reason))
                self.bytes_received += _size(reply.content) * len(senders)
                accepted.append((senders, read(senders, reply.content)))
            except FedshiftError as error:
                faults |= dict.fromkeys(senders, error)
            except Exception as error:  # damaged bytes can raise nearly anything
                reason = str(error) if type(error) is ValueError else "its reply is malformed"
                faults |= dict.fromkeys(senders, RunError(reason))
        answered = {member for senders, _ in accepted for member in senders}
        missing = {
            member: faults.get(member) or RunError(LATE if member in question.messages else OFFLINE)
            for member in question.members
            if member not in answered
        }
        return accepted, missing

    def ask(
        self, question: Question, read: Callable[[Member, RecordDict], Read], required: bool = True
    ) -> dict[Member, Read]:
        accepted = self.accept(question, None, lambda who, what: read(who[0], what), required)
        return {senders[0]: reply for senders, reply in accepted}

    def total(
        self,
        question: Question,
        read: Callable[[Member, RecordDict], Weights],
        replies: Sequence[Message] | None = None,
        required: bool = True,
    ) -> tuple[Sums, list[Member]]:
        """The one way in which nodes' numbers reach the server: their total, and who is in it.

        `read` takes the sums out of a reply, or refuses it by raising.
        """
        total: Sums = {}
        accepted = self.accept(
            question, replies, lambda who, what: add(total, read(who[0], what)), required
        )
        return total, [member for senders, _ in accepted for member in senders]

    def _connections(self) -> dict[int, str]:
        """When each real site connected. A run without a timeout is simulated, and has none."""
        nodes = self.grid.get_nodes() if self.timeout else ()
        return {node.node_id: node.last_activated_at for node in nodes}

    def _restarted(self, before: Mapping[int, str]) -> set[int]:
        """A restart loses the instruction, and Flower says so only while the site is offline.

        Nor does it say that a site has gone, once the upload of its reply has begun.
        """
        now = self._connections()
        return {node for node in {*before, *now} if before.get(node) != now.get(node)}

    def drop(self, question: Question, missing: Faults, required: bool) -> None:
        if not missing:
            return
        asked = len(question.members)
        needed = max(math.ceil(self.quorum * asked - 1e-9), 1) if required else 0
        member, fault = next(iter(missing.items()))
        if required and self.strict:
            # A simulated node fails only by a mistake in the settings, which its message names.
            raise fault
        self.dropped.update(member.name for member in missing)
        for member, fault in missing.items():
            self.warn(f"Left out {member.name} in {question.topic}: {sentence(fault)}")
        if asked - len(missing) < needed:
            raise type(fault)(
                f"Only {asked - len(missing)} of {asked} sites answered in {question.topic}, and "
                f"the quorum is {needed}. {member.name}: {sentence(fault)}"
            )


def _by_sender(question: Question, replies: Sequence[Message]) -> Accepted[Message]:
    """An error reply's source may be the SuperLink itself, so go by the message that it answers."""
    by_message = {sent.metadata.message_id: who for who, sent in question.messages.items()}
    by_node = {member.node_id: member for member in question.messages}
    first: dict[Member, tuple[list[Member], Message]] = {}
    for reply in replies:
        answers = reply.metadata.reply_to_message_id
        if isinstance(reply, MergedReply):
            senders = [by_message[key] for key in reply.message_ids]
        elif (
            sender := by_message.get(answers)
            if answers
            else by_node.get(reply.metadata.src_node_id)
        ):
            senders = [sender]
        else:
            continue
        first.setdefault(senders[0], (senders, reply))
    return [first[member] for member in question.members if member in first]


def _size(content: RecordDict) -> int:
    """Bytes as one site would send them: a merged reply widens its arrays to float64."""
    arrays = (array for record in content.array_records.values() for array in record.values())
    texts = (value for record in content.config_records.values() for value in record.values())
    numbers = sum(record.count_bytes() for record in content.metric_records.values())
    cells = sum(math.prod(a.shape) * (8 if a.dtype == "uint64" else 4) for a in arrays)
    return cells + sum(len(t if isinstance(t, bytes) else str(t)) for t in texts) + numbers


def sentence(error: Exception) -> str:
    text = printable(str(error)[:LONGEST_REASON])
    return f"{text.strip().rstrip('.')}."
