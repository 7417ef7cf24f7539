"""The server's half of a method's rounds: who trains, what they get, and the step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from flwr.app import ArrayRecord

from fedshift import protocol
from fedshift.aggregation.optimizer import Optimizer
from fedshift.aggregation.sums import prefixed, under
from fedshift.errors import DivergedError, RunError
from fedshift.methods.method import Method, ServerRound, overrides, own_names
from fedshift.models.layout import Layout
from fedshift.protocol import HOPELESS_LOSS, Config, Update
from fedshift.runs.store import Kept
from fedshift.runs.totals import ALL_SITES
from fedshift.support.arrays import Sums, Weights
from fedshift.support.seeds import generator
from fedshift_server.federation import Member

FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass
class Rounds:
    method: Method
    layout: Layout
    model: Weights
    largest_weight: float = FLOAT32_MAX
    state: Weights = field(default_factory=dict)
    accepted: dict[str, int] = field(default_factory=dict)  # each node's last round that counted
    pinned: dict[str, int] = field(default_factory=dict)  # the same, as of the last checkpoint

    def __post_init__(self) -> None:
        self.optimizer = Optimizer.of(self.method.settings)
        self.private = frozenset(self.method.private(self.layout))
        self.own = own_names(self.method, self.layout)
        self.untrained = frozenset(self.method.untrained(self.layout))
        self.nodes_keep_state = bool(self.private) or overrides(self.method, "contribute")
        self.broadcast: Weights = {}

    def sample(self, number: int, members: Sequence[Member]) -> Sequence[Member]:
        settings = self.method.settings
        if len(members) <= settings.nodes_per_round:
            return members
        rng = generator(settings.seed, "sample", number)
        chosen = rng.choice(len(members), settings.nodes_per_round, replace=False)
        return [members[rank] for rank in np.sort(chosen)]

    def records(self, nodes: int) -> dict[str, ArrayRecord]:
        """What goes to every node of the round."""
        self.broadcast = self.method.broadcast(self._view(nodes))
        parts = {"arrays": self.model} | ({"broadcast": self.broadcast} if self.broadcast else {})
        return {name: protocol.to_record(arrays) for name, arrays in parts.items()}

    def kept(self, member: Member) -> Config:
        kept = Kept(self.accepted.get(member.name, 0), self.pinned.get(member.name, 0))
        return protocol.kept_config(kept) if self.nodes_keep_state or kept.accepted else {}

    def checked(self, update: Update, sender: Member) -> Weights:
        """The sums of a reply that cannot harm the others' work."""
        expected = {name: a.shape for name, a in self.model.items() if name not in self.private}
        if {name: array.shape for name, array in update.arrays.items()} != expected or any(
            array.shape != np.shape(self.broadcast.get(name, array))
            for name, array in update.contributed.items()
        ):
            raise ValueError("its arrays have the wrong names or shapes")
        if any(array.dtype.kind not in "biuf" for array in update.arrays.values()):
            raise ValueError("its arrays are not real numbers")
        if not (abs(update.loss) < HOPELESS_LOSS and self._in_range(update)):
            raise DivergedError(f"The update of {sender.name} is out of range. Lower --lr.")
        if not 0 < update.weight < 2**53:
            raise ValueError("its num-examples is not a positive number")
        return update.sums()

    def check_total(self, total: Sums, nodes: int) -> None:
        """The mean must pass for a reply, since masks may have hidden each of them."""
        if not total.get("weight", 0) > 0:
            raise RunError("The sites' weights do not add up to a positive number.")
        weight, loss = float(total["weight"]), float(total["loss"]) / nodes
        mean = {name: array / weight for name, array in under("model", total).items()}
        try:
            self.checked(Update(mean, weight, loss, under("method", total)), Member(ALL_SITES))
        except ValueError as error:
            raise RunError(f"The sum of the sites' updates is refused: {error}.") from None

    def advance(self, number: int, total: Sums, senders: Sequence[Member], nodes: int) -> None:
        if self.nodes_keep_state:
            self.accepted |= {member.name: number for member in senders}
        mean = {name: array / total["weight"] for name, array in under("model", total).items()}
        target = self.method.step(self._view(nodes), mean, under("method", total))
        target = {name: array for name, array in target.items() if name not in self.untrained}
        self.model = self.optimizer.step(self.model, target, self.layout.trainable)

    def conclude(self, number: int, total: Sums, senders: Sequence[Member], nodes: int) -> None:
        """As `advance`, after training. Nothing changes in place, so that it can be taken back."""
        self.accepted = self.accepted | {member.name: number for member in senders}
        changed = self.method.final_step(self._view(nodes), under("method", total))
        self.model = self.model | {
            k: np.asarray(a, self.model[k].dtype) for k, a in changed.items()
        }

    def node_left(self) -> None:
        if self.method.restarts:
            self.state, self.accepted = {}, {}

    def saved(self) -> Weights:
        state = {name: np.asarray(array, order="C") for name, array in self.state.items()}
        return state | prefixed("optimizer", self.optimizer.state)

    def restore(self, saved: Weights, accepted: dict[str, int]) -> None:
        self.optimizer.state = under("optimizer", saved)
        self.state = {name: a for name, a in saved.items() if not name.startswith("optimizer/")}
        self.accepted, self.pinned = dict(accepted), dict(accepted)

    def _view(self, nodes: int) -> ServerRound:
        start = {name: self.model[name] for name in self.layout.trainable}
        return ServerRound(start, nodes, self.state, self.layout)

    def _in_range(self, update: Update) -> bool:
        """A huge weight or a negative variance would make every node diverge in the next round."""
        for name, array in (update.arrays | prefixed("method", update.contributed)).items():
            high = self.largest_weight if name in self.layout.trainable else FLOAT32_MAX
            low = 0 if name in update.arrays and name.endswith("running_var") else -high
            if not low <= float(array.min(initial=0)) <= float(array.max(initial=0)) <= high:
                return False
        return True
