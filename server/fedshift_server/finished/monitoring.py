"""The monitor across real sites, on any Flower grid. `queries.monitor` is the sites' side."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import RecordDict
from flwr.serverapp import Grid

from fedshift import protocol, queries
from fedshift.data.times.periods import Period, known_period
from fedshift.errors import RunError
from fedshift.monitoring.network import ByPeriod, Findings, learn, total_by_period
from fedshift.monitoring.record import Answer, Lessons, changes
from fedshift.monitoring.told import period_at, start_of
from fedshift.queries.monitor import Cells, Figures, MonitorRequest, Periods, Stage
from fedshift.queries.query import Reply
from fedshift.runs.card import read_card
from fedshift.runs.folder import RunFolder
from fedshift.support.spelling import listed, natural_order
from fedshift_server.federation import Member
from fedshift_server.finished.delivery import plan_of
from fedshift_server.privacy.policy import Privacy

NOTHING_TO_SHOW = (
    "The sites have their own pages, but no period has figures over all sites. That takes "
    "enough sites that send results and have 10 rows in it. Try a longer --every."
)


@dataclass
class _Group:
    """Sites that have the same figures, in periods in which no other site has just those."""

    members: list[Member]
    figures: Figures
    periods: list[Period]


class Monitor:
    """One call. `sites` are named by Flower id, and `asked` has the flags of the command."""

    def __init__(
        self,
        grid: Grid,
        run: RunFolder,
        sites: Mapping[int, str],
        asked: Mapping[str, Any],
        warn: Callable[[str], None],
    ) -> None:
        settings, self.card = run.settings(), read_card(run.path)
        self.warnings, self._say = list[str](), warn
        self.plan = plan_of(run)
        self.federation = Privacy(settings).federation(grid, settings.round_timeout, 0, self._warn)
        self.federation.announce(self.plan)
        self.members = [Member(name, node_id) for node_id, name in sites.items()]
        self.members.sort(key=lambda member: natural_order(member.name))
        flags = {**asked, "every": known_period(asked["every"])}
        self.request = MonitorRequest(call=secrets.token_hex(8), **flags)
        self.held: dict[Member, dict[Period, Figures]] = {}

    def findings(self) -> Findings | None:
        """None where the sites must keep all their figures."""
        if not self.federation.may_ask(queries.BY_PERIOD):
            self._pages(self.request, self.members)
            return None
        question = self.federation.query(queries.PERIODS, self.request, self.members)
        self.held = self.federation.ask(question, self._read_periods)
        groups = self._groups()
        periods = sorted({period for own in self.held.values() for period in own})
        later = [Period(last.end, last.end, "later") for last in periods[-1:]]
        lessons = learn(
            periods + later,
            Lessons(network=self.card.network, backtest=self.card.backtest),
            self._totals(groups, self.request, "residuals"),
            lambda lessons: self._totals(groups, self._with(lessons), "tried"),
        )
        request = self._with(lessons)
        totals = self._totals(groups, request, "answers")
        answers = self._pages(request, list(self.held))
        totals = total_by_period([totals, *self._unsummed(groups, answers)])
        if not totals:
            raise RunError(NOTHING_TO_SHOW)
        if silent := [member.name for member, own in self.held.items() if not own]:
            self._warn(f"The figures leave out {listed(silent)}, whose results stay at home.")
        general = list(self.card.cautions())
        return Findings.of(self.plan.agreed.classes, totals, answers, self.warnings, general)

    def _warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            self._say(text)

    def _read_periods(self, member: Member, content: RecordDict) -> dict[Period, Figures]:
        if "config" not in content:
            return {}
        told = protocol.body_of(content, Periods)
        member.voucher = told.voucher
        return {period_at(start, self.request.every): figures for start, figures in told.figures}

    def _groups(self) -> list[_Group]:
        holders, periods = defaultdict(list), defaultdict(list)
        for member, own in self.held.items():
            for period, figures in own.items():
                holders[period, figures].append(member)
        for (period, figures), members in sorted(holders.items()):
            if len(members) >= self.federation.fewest:
                periods[tuple(members), figures].append(period)
        return [_Group([*members], figures, own) for (members, figures), own in periods.items()]

    def _with(self, lessons: dict[Period, Lessons]) -> MonitorRequest:
        starts = list(map(start_of, lessons))[:-1]
        return self.request.model_copy(update={"starts": starts, "lessons": [*lessons.values()]})

    def _totals(self, groups: list[_Group], request: MonitorRequest, stage: Stage) -> ByPeriod:
        """A group keeps the members that were in its sum, and loses all if that could not open."""
        parts = []
        for group in groups:
            if group.members and stage in group.figures:
                periods = list(map(start_of, group.periods))
                which = {"stage": stage, "figures": group.figures, "periods": periods}
                asked = request.model_copy(update=which)
                total = self.federation.put(queries.BY_PERIOD, asked, group.members, required=False)
                group.members = total.senders if total.sums else []
                for at, period in enumerate(group.periods if total.sums else ()):
                    parts.append({period: {name: sums[at] for name, sums in total.sums.items()}})
        return total_by_period(parts)

    def _pages(self, request: MonitorRequest, members: list[Member]) -> list[Answer]:
        """Each site writes its page. Returns what they disclose."""

        def read(member: Member, content: RecordDict) -> list[Answer]:
            told = protocol.body_of(content, Cells) if "config" in content else Cells(cells=[])
            queries.PAGE.check_own(Reply(own=told), self.plan)
            cells = {period_at(cell.start, request.every): cell for cell in told.cells}
            return _with_levels([cells[p].answer(member.name, p) for p in sorted(cells)])

        own = self.federation.ask(self.federation.query(queries.PAGE, request, members), read)
        return [answer for answers in own.values() for answer in answers]

    def _unsummed(self, groups: list[_Group], answers: list[Answer]) -> Iterator[ByPeriod]:
        """What a site disclosed stands in where it was in no sum."""
        summed = {(m.name, period) for g in groups for m in g.members for period in g.periods}
        alone = [answer for answer in answers if (answer.site, answer.period) not in summed]
        yield from ({answer.period: answer.sums()} for answer in alone)
        counted = summed | {(answer.site, answer.period) for answer in alone}
        for member, own in self.held.items():
            if lacking := [period.name for period in own if (member.name, period) not in counted]:
                self._warn(
                    f"Figures over all sites leave out {member.name} in {listed(lacking)}: too few "
                    "other sites had rows and labels like it there to hide it in a sum."
                )


def _with_levels(answers: list[Answer]) -> list[Answer]:
    """A site's recent level would give its counts away, so it follows from what was disclosed."""
    return [
        replace(ours, change=own.change) if ours.level.any() else ours
        for own, ours in zip(answers, changes(answers), strict=True)
    ]
