"""`fedshift client check`: what would leave a site, in the least protected run that it accepts."""

import textwrap
from collections.abc import Iterator

from flwr.app import RecordDict

from fedshift import protocol
from fedshift.aggregation.group import FEWEST_SITES
from fedshift.data.description import Disclosure
from fedshift.data.moments import MOMENT_SUMS, pooled
from fedshift.data.sites import Site
from fedshift.data.tables.columns import WITHHELD, FeatureTable
from fedshift.protocol import Introduction, Plan
from fedshift.runs.store import CarriedStore
from fedshift.settings import Settings
from fedshift.support.arrays import Weights
from fedshift.support.spelling import listed
from fedshift_client import private
from fedshift_client.app import join
from fedshift_client.node import Node
from fedshift_client.terms import Terms

ALL = 10**6
LATER = (
    "Each round: the model after training on its rows, the loss, and its weight in the mean.",
    "Calibration terms and backtest errors from its held-out rows, and a coarse histogram of each "
    "column for each class with 10 rows or more.",
)
RATIO = "Its estimate of the test rows' class mix."
RESULTS = "Its prevalence and warnings; with test labels, the true mix and the scores."


def preview(site: Site, terms: Terms) -> Iterator[str]:
    secure = bool(terms.secure_flags())
    fewest = terms.min_sites or FEWEST_SITES
    masked = f"masked, and seen only in a total of at least {fewest} sites"
    if terms.max_epsilon is not None:
        texts = private.DISCLOSURES.copy()
        if terms.keep_results_private:
            del texts[protocol.FINISH]
        if isinstance(pool := (site.train if len(site.train) else site.test).pool, FeatureTable):
            names = listed([column.name for column in pool.columns.values()], ALL)
            yield from _section("On joining, the coordinator reads", f"The columns {names}.")
        title = f"With noise, until ε = {terms.max_epsilon:g} is spent"
        yield from _section(
            f"{title}. Numbers are also {masked}" if secure else title, *texts.values()
        )
    else:
        plan = Plan(settings=Settings(secure=secure), run="check")
        reply = join(Node(site, plan, CarriedStore()), RecordDict())
        told, sums = protocol.body_of(reply, Introduction).disclosure, protocol.sums_of(reply)
        yield from _section("On joining, the coordinator reads", *_names(told, secure))
        how = masked if secure else "in a form that the coordinator can read"
        if sums:
            yield from _section(f"Numbers on joining, {how}", *_numbers(told, sums))
        later = [*(LATER if told.classes else ())]
        if told.has_test_rows:
            hidden = terms.keep_results_private
            later += [RATIO] * (secure or not hidden) + [RESULTS] * (not hidden)
        yield from _section(f"Later, {how}", *later)
    home = ["Rows, ids and predictions, and the text of errors in the data."]
    yield from _section("Never sent", *home, *[RESULTS] * terms.keep_results_private)
    allowed = f", and {listed(sorted(terms.allow), ALL)}" if terms.allow else ""
    yield from _section("Code that may run here", f"The installed fedshift{allowed}.")
    if not secure and terms.max_epsilon is None:
        yield ""
        yield "To disclose less, add --require-secure or --max-epsilon."


def _names(told: Disclosure, secure: bool) -> Iterator[str]:
    yield "The site's name, and whether it has test rows, times, and rows without a label."
    if not secure:
        yield "A digest of its label counts."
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
