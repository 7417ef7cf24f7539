"""What the coordinator asks all nodes about the current model, and how it checks the answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from flwr.app import RecordDict
from pydantic import BaseModel

from fedshift import protocol
from fedshift.aggregation.census import Census
from fedshift.aggregation.fixed_point import Shapes
from fedshift.aggregation.sums import summed, under
from fedshift.data.bins import column_count
from fedshift.data.schema import Schema
from fedshift.learning import tallies
from fedshift.protocol import CalibrationRequest, FinishRequest, Outcome, Ratio, RuleRequest, Score
from fedshift.runs import totals
from fedshift.runs.checkpoint import read_arrays
from fedshift.runs.records import Scores
from fedshift.runs.store import site_result_path, site_tallies_path
from fedshift.shift import backtest, drift
from fedshift.shift.anchor import PACES
from fedshift.shift.calibration import Calibrator, Derivatives, fit_across_nodes
from fedshift.shift.estimators import BY_LIKELIHOOD
from fedshift.shift.rule import Rule
from fedshift.shift.separation import Separation
from fedshift.shift.weights import shares
from fedshift.support.arrays import Floats, Sums, Weights
from fedshift_server.federation import Federation, Member, Question
from fedshift_server.rounds import Rounds

LARGEST_SUM = 1e11  # far above any real site's, and below where Newton's step loses its precision


def checked_sums(content: RecordDict, shapes: Shapes) -> Weights:
    sums = protocol.sums_of(content)
    if any(array.shape != shapes.get(name) for name, array in sums.items()):
        raise ValueError("its sums have the wrong names or shapes")
    if any(np.abs(array).max(initial=0) > LARGEST_SUM for array in sums.values()):
        raise ValueError("its sums are out of range")
    return sums


def _check_scores(outcome: Outcome, sums: Weights) -> None:
    result = outcome.result
    if (sums or outcome.alone) and (result.accuracy is None or not result.true_mix):
        raise ValueError("it sent scores without test labels")
    if any(a.min() < 0 for a in sums.values()) or np.max(sums.get("variances", 0)) > 1:
        raise ValueError("its sums are not valid")
    if sums.keys() & {"confusion", "ranks"}:
        confusion, ranks = sums["confusion"], sums["ranks"]
        rows = confusion[0].sum(axis=1)  # by true class, so the same in every table
        split = np.column_stack([rows.sum() - rows, rows])[:-1]
        whole = not (np.any(confusion % 1) or np.any(ranks % 1))
        agree = (confusion.sum(axis=2) == rows).all() and (ranks.sum(axis=3) == split).all()
        if not (whole and agree and 0 < rows.sum() <= result.test_rows):
            raise ValueError("its counts of test rows do not add up")


@dataclass(frozen=True)
class Outcomes:
    disclosed: dict[Member, Outcome]
    withheld: list[Member]  # those that answered and kept their own results
    undisclosed: Sums  # what they added to the totals, as in `runs.totals`
    scores: Scores


@dataclass
class Queries:
    """About the model after `round`. `early` leaves out the rows that the backtest tries."""

    federation: Federation
    rounds: Rounds
    schema: Schema
    census: Census
    round: int
    early: bool = False
    assessed: Sums = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.settings, self.classes = self.rounds.method.settings, len(self.schema.classes)
        self.records = {"arrays": protocol.to_record(self.rounds.model)}
        self.trained_prior = self.rounds.method.trained_prior(self.census)
        self.request = protocol.Request(
            round=self.round, early=self.early, trained_prior=self.trained_prior.tolist()
        )

    def accuracies(self) -> tuple[float | None, float | None]:
        """The mean over the nodes, and the worst of those that are disclosed."""
        disclosed, shapes = [], {"accuracy": (2,)}

        def read(_: Member, content: RecordDict) -> Weights:
            if "config" not in content:
                return checked_sums(content, shapes)
            score = protocol.body_of(content, Score)
            disclosed.extend([] if score.accuracy is None else [score.accuracy])
            return score.sums()

        topic = f"the evaluation of round {self.round}"
        question = self._question(protocol.EVALUATE, topic, self.request, shapes)
        total, _ = self.federation.total(question, read, required=self.federation.timeout is None)
        return totals.figures(total)["accuracy"], min(disclosed, default=None)

    def rule(self, estimator: str, tested: backtest.Backtest | None, last: bool = False) -> Rule:
        """Calibrate, and assess the result. With `early`, that includes the backtest."""
        guarded = bool(self.settings.safeguards)
        rule = Rule(
            calibrator=self._calibrator(),
            estimator=estimator,
            options=self.settings.set,
            pooled_mix=shares(self.census.counts).tolist() if guarded else None,
        )
        if self.settings.epsilon is not None:
            return rule  # each site does the rest at home
        if estimator not in BY_LIKELIHOOD:
            # Under label shift, outputs by true class are the same at every node, so they add up.
            self._assess(rule, histograms=last and guarded)
            rule = rule.model_copy(update={"confusion": self.assessed["confusion"].tolist()})
        if guarded and (self.early or not self.assessed):
            self._assess(rule, histograms=last)
        if "windows" in self.assessed:
            tested = backtest.Backtest.of(self.assessed)
        separation = Separation.of(self.assessed) if guarded else None
        return rule.model_copy(update={"separation": separation, "backtest": tested})

    def ratios(
        self, rule: Rule | None, members: Sequence[Member], required: bool
    ) -> tuple[Floats, dict[str, list[float]]]:
        """The sum of the nodes' estimates, and each one as it was disclosed, or else empty."""
        disclosed, shapes = {}, {"test_prior": (self.classes,)}

        def read(member: Member, content: RecordDict) -> Weights:
            prior = checked_sums(content, shapes)["test_prior"]
            if prior.min() < 0 or abs(prior.sum() - 1) > 1e-6:
                raise ValueError("its ratio does not give a distribution")
            if not self.settings.withholds:
                disclosed[member] = Ratio.read(content, self.classes).test_prior.tolist()
            return {"test_prior": prior}

        request = RuleRequest(**dict(self.request), rule=rule and _without_intervals(rule))
        topic = "the ratio phase"
        question = self._question(protocol.RATIO, topic, request, shapes, members, bool(rule))
        total, senders = self.federation.total(question, read, required=required)
        each = {member.name: disclosed.get(member, []) for member in senders}
        return total.get("test_prior", np.zeros(self.classes)), each

    def last_request(self, rule: Rule) -> FinishRequest:
        counts = self.assessed.get("histograms")
        histograms = None if counts is None else counts.tolist()
        named = tallies.commonest(self.census.counts)
        mix = shares(self.census.counts).tolist()
        return FinishRequest(
            **dict(self.request), rule=rule, histograms=histograms, tallied=named, pooled_mix=mix
        )

    def outcomes(self, request: FinishRequest, homes: Path | None = None) -> Outcomes:
        """`homes` is where simulated nodes kept the results that they may not send."""
        outcomes = {}
        stages, size = 1 if self.settings.adapt == "none" else 2, len(request.tallied)
        shapes = {
            "variances": (2,),
            "confusion": (stages, size + 1, size + 1),
            "ranks": (stages, size, 2, tallies.BINS),
        }
        if self.settings.withholds:
            shapes |= {f"results/{k}": v for k, v in totals.result_shapes(self.classes).items()}
        if self.settings.epsilon is not None and not homes:  # a site's log lists what is asked for
            shapes = {"results/accuracy": shapes["results/accuracy"]}

        def read(member: Member, content: RecordDict) -> Weights:
            if "config" not in content:
                return checked_sums(content, shapes if self.settings.withholds else {})
            outcome = protocol.body_of(content, Outcome)
            if any(isinstance(v, list) and len(v) != self.classes for _, v in outcome.result):
                raise ValueError("its results have the wrong number of classes")
            sums = checked_sums(content, shapes)
            _check_scores(outcome, sums)
            outcomes[member] = outcome
            return sums

        question = self._question(protocol.FINISH, "the last evaluation", request, shapes)
        total, senders = self.federation.total(question, read)
        if homes:
            total = summed(read(member, _kept_at_home(homes, member)) for member in senders)
        undisclosed = under("results", total)
        alone = {member.name: each.alone for member, each in outcomes.items() if each.alone}
        if all_alone := totals.all_alone(undisclosed):
            alone[totals.ALL_SITES] = all_alone
        simulated = self.federation.timeout is None
        scores = Scores(
            real_sites=not simulated
            or any(outcome.real for outcome in outcomes.values())
            or bool(undisclosed.get("real", [0])[0]),
            classes=request.tallied,
            alone=alone,
            **{name: array.tolist() for name, array in total.items() if "/" not in name},
        )
        return Outcomes(outcomes, [m for m in senders if m not in outcomes], undisclosed, scores)

    def _calibrator(self) -> Calibrator:
        size, members = self.classes + 1, self.federation.labelled()
        shapes = {"value": (), "gradient": (size,), "hessian": (size, size)}

        def read(_: Member, content: RecordDict) -> Weights:
            sums = checked_sums(content, shapes)
            if len(sums) < len(shapes) or np.linalg.eigvalsh(sums["hessian"])[0] < -1e-3:
                raise ValueError("its derivatives are not those of a likelihood")
            return sums

        def ask(parameters: Floats) -> Derivatives:
            request = CalibrationRequest(**dict(self.request), parameters=parameters.tolist())
            question = self._question(protocol.CALIBRATE, "calibration", request, shapes, members)
            # A site that comes back between two steps would make the loss seem to rise.
            total, members[:] = self.federation.total(question, read)
            return Derivatives(float(total["value"]), total["gradient"], total["hessian"])

        return fit_across_nodes(ask, self.trained_prior, self.settings.calibration)

    def _assess(self, rule: Rule, histograms: bool) -> None:
        classes, members = self.classes, self.federation.labelled()
        shapes = {
            "confusion": (2 * classes + 1, classes),
            "separation": (4, classes),
            "histograms": (classes, column_count(self.schema), drift.BINS),
            "errors": (2, len(PACES)),
            "misses": (len(PACES), backtest.BINS),
            "windows": (4,),
        }

        def read(_: Member, content: RecordDict) -> Weights:
            sums = checked_sums(content, shapes)
            tried = sums.keys() & {"errors", "misses", "windows"}
            whole = len(tried) == 3 and self.early and sums["windows"][:2].all()
            if any(array.min() < 0 for array in sums.values()) or (tried and not whole):
                raise ValueError("its sums are not valid")
            return sums

        timed = sum(member.timed for member in members) or 1
        rule = _without_intervals(rule)
        request = RuleRequest(**dict(self.request), rule=rule, nodes=timed, histograms=histograms)
        question = self._question(protocol.ASSESS, "the assessment", request, shapes, members)
        self.assessed = self.federation.total(question, read)[0]

    def _question(
        self,
        message_type: str,
        topic: str,
        body: BaseModel,
        shapes: Shapes,
        members: Sequence[Member] | None = None,
        with_model: bool = True,
    ) -> Question:
        shared, private = protocol.body_config(body), self.rounds.private
        configs = {
            member: {**shared, **(self.rounds.kept(member) if private else {})}
            for member in (self.federation.ranked() if members is None else members)
        }
        records = self.records if with_model else {}
        return self.federation.question(message_type, topic, configs, records, shapes)


def _kept_at_home(folder: Path, member: Member) -> RecordDict:
    outcome = Outcome.model_validate_json((folder / site_result_path(member.name)).read_bytes())
    sums, _ = read_arrays(folder / site_tallies_path(member.name))
    return RecordDict({**protocol.body_content(outcome), **protocol.sums_content(sums)})


def _without_intervals(rule: Rule) -> Rule:
    """Only they need the calibrator's covariance, which takes 20 MB at 1,000 classes."""
    return rule.model_copy(
        update={"calibrator": rule.calibrator.model_copy(update={"covariance": []})}
    )
