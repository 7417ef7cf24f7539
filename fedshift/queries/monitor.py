"""After a run: each period's figures from a real site's current table, without training.

A period's sums are added only over sites that have the very same figures for it. A total over
more sites, or a zero for a period that a site lacks, would leave one site's part in a difference.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field

from fedshift.aggregation.sums import Shapes
from fedshift.data.times.periods import Period, known_period
from fedshift.monitoring.record import Answer, Lessons
from fedshift.monitoring.told import Told, start_of
from fedshift.node.node import Node
from fedshift.privacy.noise import Noise
from fedshift.privacy.small_counts import coarse_cell, fit_to_leave, is_small
from fedshift.protocol import Body, Content, Plan, Voucher
from fedshift.queries.query import Query, Reply, require
from fedshift.shift.safeguards.backtest import Backtest
from fedshift.support.arrays import Sums

if TYPE_CHECKING:
    from fedshift.monitoring.network import Findings
    from fedshift.monitoring.reading import Read

MOST_PERIODS = 20_000

Stage = Literal["residuals", "tried", "answers"]  # the methods of a `Series`
Figure = Stage | Literal["labels", "nowcast"]
Figures = tuple[Figure, ...]


class MonitorRequest(Body):
    """Periods go by their starts. A period takes the first lessons that are not from before it."""

    call: str
    every: Annotated[str, AfterValidator(known_period)]
    audit: str | None = None
    by: str | None = None
    weight: str | None = None
    starts: list[float] = []
    lessons: list[Lessons] = []  # for each of those, and then for all later periods
    # Of one sum:
    stage: Stage = "answers"
    periods: list[float] = []
    figures: Figures = ()

    @property
    def columns(self) -> list[str]:
        return list(filter(None, [self.audit, self.by, self.weight]))


class Periods(Body):
    """Which figures a site has for each period, and none of their values."""

    figures: list[tuple[float, Figures]] = Field(max_length=MOST_PERIODS)
    voucher: Voucher | None = None


class Cells(Body):
    cells: list[Told] = Field(max_length=MOST_PERIODS)


class Monitoring(Query[MonitorRequest]):
    topic, takes = "monitoring", MonitorRequest


class ListPeriods(Monitoring):
    kind, doing, sends, Own = "query.periods", "Reading this site's periods", "", Periods

    def answer(self, node: Node, request: MonitorRequest, content: Content) -> Reply:
        return Reply(own=Periods(figures=list(_Site.of(node, request).figures.items())))


class SumPeriods(Monitoring):
    """Its question is the same at every stage, so a site answers them all over the same sites."""

    kind, varies, Own, wide = "query.by_period", ("call", "periods"), Cells, True
    largest = 1e36  # the square of a period's survey weights
    sends = (
        "For `server monitor`, its rows, labels, prevalence and errors in each period of 10 rows "
        "or more. The coordinator reads which periods those are, and which of them have labels."
    )

    def shapes(self, request: MonitorRequest, plan: Plan) -> Shapes:
        one: dict[Stage, Shapes] = {
            "residuals": {"latest": (2, plan.classes)},
            "tried": Backtest.shapes(plan.classes),
            "answers": Answer.shapes(plan.classes),
        }
        return {name: (len(request.periods), *shape) for name, shape in one[request.stage].items()}

    def answer(self, node: Node, request: MonitorRequest, content: Content) -> Reply:
        site, periods = _Site.of(node, request), request.periods
        held = all(site.figures.get(start) == request.figures for start in periods)
        if not (periods and held and request.stage in request.figures):
            return Reply()
        sums = {start_of(period): each for period, each in site.sums(request).items()}
        return Reply(
            {name: np.array([sums[p][name] for p in periods]) for name in sums[periods[0]]}
        )


class WritePage(Monitoring):
    kind, doing, Own = "evaluate.page", "Working out this site's figures by period", Cells
    sends = "For `server monitor`, each such period's rows, prevalence, changes and warnings."
    sends_noised = ""

    def answer(self, node: Node, request: MonitorRequest, content: Content) -> Reply:
        from fedshift.node import watch

        site = _Site.of(node, request)
        watch.write_page(node, site.findings(request))
        return Reply(own=Cells(cells=list(map(Told.of, site.answers(request)))))

    def noised(self, node: Node, request: MonitorRequest, content: Content, noise: Noise) -> Reply:
        """The site learns from its own labels alone, and nothing leaves."""
        from fedshift.node import watch

        def write() -> None:
            watch.write_page(node, _Site.of(node, request).read.findings())

        watch.paths(node)
        noise.at_home(write)
        return Reply()

    def coarse(self, node: Node, own: Cells) -> Cells:
        return Cells(cells=list(filter(None, map(coarse_cell, own.cells))))

    def check_own(self, reply: Reply, plan: Plan) -> None:
        fit = all(cell.fits(plan.classes) for cell in reply.own.cells)
        require(fit, "its results have the wrong number of classes")


class _Site:
    """Its series, kept between the messages of one call."""

    def __init__(self, read: "Read", request: MonitorRequest) -> None:
        self.read, self.series = read, read.sites[0]
        self.periods = read.table.grouping.periods
        self._taught: dict[Period, Lessons] = {}
        self.figures = dict(self._figures(request))

    @classmethod
    def of(cls, node: Node, request: MonitorRequest) -> Self:
        from fedshift.monitoring.reading import Asked
        from fedshift.node import watch

        asked = Asked(request.every, request.audit, request.by, request.weight)
        return node.remembered((request.call, asked), lambda: cls(watch.read(node, asked), request))

    def lessons(self, request: MonitorRequest) -> dict[Period, Lessons]:
        given = request.lessons or [self.read.start]
        return {p: given[bisect_left(request.starts, start_of(p))] for p in self.periods}

    def findings(self, request: MonitorRequest) -> "Findings":
        if (lessons := self.lessons(request)) != self._taught:
            self._taught, self._found = lessons, self.read.findings(lessons)
        return self._found

    def answers(self, request: MonitorRequest) -> list[Answer]:
        """Those that may leave. Subgroups stay, since the site's figure less theirs may be few."""
        whole = (answer for answer in self.findings(request).sites if not answer.group)
        return list(filter(None, map(fit_to_leave, whole)))

    def sums(self, request: MonitorRequest) -> dict[Period, Sums]:
        if request.stage == "residuals":
            return self.series.residuals()
        if request.stage == "tried":
            return self.series.tried(self.lessons(request))
        return {answer.period: answer.sums() for answer in self.answers(request)}

    def _figures(self, request: MonitorRequest) -> Iterator[tuple[float, Figures]]:
        steps = {step.period: step for step in self.series.steps}
        for answer in self.answers(request):
            step = steps[answer.period]
            others = step.labels.known.sum() - step.new
            has: dict[Figure, object] = {
                "answers": True,
                "residuals": step.new and not any(map(is_small, (step.new, others))),
                "tried": step.window,
                "labels": answer.labelled,
                "nowcast": answer.nowcast,
            }
            yield start_of(answer.period), tuple(name for name, held in has.items() if held)
