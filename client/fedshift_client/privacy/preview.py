"""`fedshift client check`: what would leave a site, in the least protected run that it accepts."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

from flwr.app import RecordDict

from fedshift import queries
from fedshift.data.moments import MOMENT_SUMS, pooled
from fedshift.data.schema.description import Disclosure
from fedshift.data.sites import Site
from fedshift.data.tables.columns import WITHHELD
from fedshift.node.node import Node
from fedshift.privacy.secure.group import FEWEST_SITES
from fedshift.protocol import Body, Plan
from fedshift.runs.store import CarriedStore
from fedshift.settings import Settings
from fedshift.support.arrays import Weights
from fedshift.support.plugins import AT_SITES
from fedshift.support.spelling import listed
from fedshift_client.privacy.outbox import exact_privacy
from fedshift_client.privacy.terms import Terms
from fedshift_client.site.folder import RunLog
from fedshift_client.site.home import SiteHome

ALL = 10**6


def preview(site: Site, terms: Terms) -> Iterator[str]:
    secure, noised = bool(terms.secure_flags()), terms.max_epsilon is not None
    unmasked = terms.allow_unmasked and not secure
    settings = Settings(
        dataset=AT_SITES, unmasked=unmasked, secure=secure, epsilon=terms.max_epsilon
    )
    how = f"masked, and seen only in a total of at least {terms.min_sites or FEWEST_SITES} sites"
    how = "in a form that the coordinator can read" if unmasked else how
    summed, own = list[str](), list[str]()
    at_home = ["Rows, ids and predictions, and the text of errors in the data."]
    for query in queries.BY_KIND.values():
        text = query.sends_noised if noised else query.sends
        if not text or not (noised or len(site.test if query.Own else site.train)):
            continue
        if terms.keeps(settings, site, query):
            at_home.append(text)
        else:
            (own if query.Own and not (secure or noised) else summed).append(text)
    if noised:
        if columns := (site.train if len(site.train) else site.test).pool.columns:
            names = listed([column.name for column in columns.values()], ALL)
            yield from _section("On joining, the coordinator reads", f"The columns {names}.")
        title = f"With noise, until ε = {terms.max_epsilon:g} is spent. Numbers are {how}"
        yield from _section(title, *summed)
    else:
        plan = Plan(settings=settings, run="check")
        home = SiteHome(site, CarriedStore(), run_log=RunLog(Path(), plan.run))
        reply = queries.JOIN.answer(Node(home, plan, exact_privacy(settings)), Body(), RecordDict())
        told = reply.own.disclosure
        yield from _section("On joining, the coordinator reads", *_names(told))
        if reply.sums:
            yield from _section(f"Numbers on joining, {how}", *_numbers(told, reply.sums))
        yield from _section(f"Later, {how}", *summed)
        if own:
            steps = "" if unmasked else " in steps of 10 rows"
            yield from _section(f"Its own results, which the coordinator reads{steps}", *own)
        if rare := [name for name in site.train.classes if name not in told.classes]:
            at_home.append(f"The names of classes with few rows: {listed(rare, ALL)}")
    yield from _section("Never sent", *at_home)
    allowed = f", and {listed(sorted(terms.allow), ALL)}" if terms.allow else ""
    yield from _section("Code that may run here", f"The installed fedshift{allowed}.")
    if not (secure or noised):
        yield ""
        yield "To disclose less, add --require-secure or --max-epsilon."


def _names(told: Disclosure) -> Iterator[str]:
    yield "The site's name, and whether it has test rows, times, and rows without a label."
    if told.classes:
        yield f"Classes: {listed(told.classes, ALL)}"
    if told.columns:
        yield f"The file's name, {told.file}, and its columns:"
    else:
        yield f"The shape of a row: {'×'.join(map(str, told.shape))}"
    if any(told.value_range):
        yield "That its values lie between {:g} and {:g}.".format(*told.value_range)
    for column in told.columns:
        what = listed(column.categories, ALL) if column.categories else column.kind
        yield f"  {column.name}: {what}{', of which no cell is sent' * (column.kind in WITHHELD)}"


def _numbers(told: Disclosure, sums: Weights) -> Iterator[str]:
    counts = zip(told.classes, sums["classes"].tolist(), strict=True)
    yield f"Training rows: {', '.join(f'{count:,.0f} of {name}' for name, count in counts)}"
    if "values" in sums:
        yield "The mean and variance of each channel or feature."
    for column, part in zip(told.columns, sums.get("columns", ()), strict=False):
        moments = part[-MOMENT_SUMS:]
        if moments[0]:
            mean, variance = pooled(moments)
            figures = f"mean {mean:.4g}, deviation {max(float(variance), 0) ** 0.5:.4g}"
            yield f"{column.name}: {moments[0]:,.0f} numbers, {figures}"
    if told.columns:
        yield "The number of blank cells in each column."


def _section(title: str, *lines: str) -> Iterator[str]:
    yield ""
    yield f"{title}:"
    for line in lines or ["Nothing."]:
        yield from textwrap.wrap(line, 100, initial_indent="  ", subsequent_indent="      ")
