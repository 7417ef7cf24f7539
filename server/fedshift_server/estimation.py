"""When the coordinator counts labels, runs the backtest and collects the ratios.

With times, the first rounds leave out each site's latest labelled rows, which the backtest then
tries. Further rounds on all rows finish the shared predictor, and the ratios follow.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedshift.aggregation.census import Census
from fedshift.protocol import FinishRequest
from fedshift.runs.checkpoint import Progress
from fedshift.runs.defaults import uses_shared_predictor
from fedshift.settings import Resolved
from fedshift_server.counting import Counting
from fedshift_server.federation import MOST_TRIES, Federation, Member
from fedshift_server.inquiry import Inquiry
from fedshift_server.rounds import Rounds


@dataclass
class Estimation:
    federation: Federation
    rounds: Rounds
    progress: Progress
    counting: Counting
    stage: Callable[[str], None]
    early: bool = False  # whether `labels` and the training leave out the latest rows

    def __post_init__(self) -> None:
        settings = self.settings = Resolved.of(self.rounds.method.settings)
        self._shared = uses_shared_predictor(settings)
        self._predictor_rounds = min(settings.predictor_rounds, settings.rounds)
        self.labels = self.counting.census(early=False)
        self._tries: Counter[Member] = Counter()
        estimates = self._shared or settings.adapt != "none"
        timed = any(member.timed for member in self.federation.labelled())
        tests = settings.safeguards and estimates and timed and settings.estimator != "oracle"
        self._early_rounds = self._predictor_rounds * 2 // 3 if tests else 0

    @property
    def census(self) -> Census:
        total = np.array(self.progress.test_prior_sum)
        return replace(self.labels, test_prior=total / total.sum()) if total.any() else self.labels

    @property
    def zeta(self) -> float:
        """VRLS's entropy term, while the shared predictor is trained."""
        training = self._shared and self.progress.round < self._predictor_rounds
        return self.settings.zeta if training and self.settings.estimator == "vrls" else 0.0

    def inquiry(self) -> Inquiry:
        return Inquiry(self.federation, self.rounds, self.census, self.progress.round, self.early)

    def before_round(self, number: int) -> bool:
        """Say whether anything was learnt that a checkpoint should hold."""
        testing = number - 1 == self._early_rounds > 0 and self.progress.backtest is None
        if testing:
            self._count_labels(early=True)
            self.stage("Backtesting on each site's latest labelled rows")
            self.progress.backtest = self.inquiry().backtest(self.settings.estimator)
        self._count_labels(early=number <= self._early_rounds)
        due = self.rounds.method.estimates_shift and number > self._predictor_rounds * self._shared
        learnt = (due and self._collect_ratios()) or testing
        if number == self.settings.rounds and self._shared and not learnt:
            self._correct_head()
        return learnt

    def conclude(self) -> tuple[Inquiry, FinishRequest]:
        self._count_labels(early=False)
        inquiry, estimator = self.inquiry(), self.settings.estimator
        if self.rounds.method.estimates_shift and not self.settings.safeguards:
            estimator = "mlls"  # as published, the estimator gives the ratio alone
        rule = inquiry.rule(estimator, self.progress.backtest)
        return inquiry, inquiry.last_request(rule)

    def _correct_head(self) -> None:
        """Once a model knows its rare rows by heart, no weight moves it toward q̄. This does."""
        rounds = self.rounds
        if self.settings.weighting == "logits" and (name := rounds.layout.head_bias):
            inquiry, bias = self.inquiry(), rounds.model[name]
            moved = bias + inquiry.calibrator().offset_to(inquiry.trained_prior)
            rounds.model = rounds.model | {name: moved.astype(bias.dtype)}

    def _count_labels(self, early: bool) -> None:
        self.labels, self.early = self.counting.census(early), early

    def _collect_ratios(self) -> bool:
        """A latecomer adds its ratio. A revoked site's cannot be taken out, so all send anew."""
        progress, members = self.progress, self.federation.ranked()
        if not self.counting.takes_ratios(progress):
            return False
        void = not progress.test_priors.keys() <= {member.name for member in members}
        own_predictors = not self._shared and self.settings.estimator != "oracle"
        lacking = self.federation.online(
            [
                member
                for member in members
                if member.has_test_rows
                and (member.labelled or not own_predictors)
                and (void or member.name not in progress.test_priors)
                and (void or self._tries[member] < MOST_TRIES)
            ]
        )
        if not lacking:
            return False
        self._tries.update(lacking)
        self.stage(f"Estimating each site's class mix with {self.settings.estimator}")
        inquiry = self.inquiry()
        rule = inquiry.rule(self.settings.estimator, progress.backtest) if self._shared else None
        afresh = void or not progress.test_priors
        total, disclosed = inquiry.ratios(rule, lacking, required=afresh)
        progress.test_prior_sum = (total if afresh else total + progress.test_prior_sum).tolist()
        progress.test_priors = disclosed if afresh else progress.test_priors | disclosed
        return True
