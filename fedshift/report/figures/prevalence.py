"""The chart of `fedshift predict --plot`: each class's share, by site and over time."""

import math
from collections.abc import Sequence
from datetime import date
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedshift.report.figures.axes import label, legend, name_ticks, panels
from fedshift.report.page import COLOURS, Plot
from fedshift.runs.groups import Group

MOST_SITES = 60
MOST_CLASSES = 20
MOST_CLASSES_OF_SITES_OVER_TIME = 4
MOST_SITES_WITH_CLASSES_APART = 24  # Bands that share a panel are harder to read.
ROUND_STEPS = 1, 2, 2.5, 5, 10

Sites = dict[str, list[Group]]
Classes = dict[int, str]  # names by position


def prevalence_plot(groups: Sequence[Group], classes: Sequence[str]) -> Plot:
    """Of more sites or classes than a reader can tell apart, it shows the largest, and says so."""
    sites: Sites = {}
    for group in groups:
        sites.setdefault(group.site or "", []).append(group)
    over_time, one_site = groups[0].period is not None, len(sites) == 1
    most = MOST_CLASSES_OF_SITES_OVER_TIME if over_time and not one_site else MOST_CLASSES
    shares = np.average([group.prevalence for group in groups], 0, [g.rows for g in groups])
    picked = sorted(np.argsort(-shares, kind="stable")[:most].tolist())
    subject, cuts = "Prevalence", []
    if len(classes) == 2 and len(groups) > 1:  # One class mirrors the other.
        picked = [int(shares.argmin())]
        subject += f" of {label(classes[picked[0]])}"
    elif len(picked) < len(classes):
        cuts.append(f"the {len(picked)} commonest of {len(classes):,} classes")
    if len(sites) > MOST_SITES:
        cuts.append(f"the {MOST_SITES} largest of {len(sites):,} sites")
        largest = sorted(sites, key=lambda name: -sum(g.rows for g in sites[name]))[:MOST_SITES]
        sites = {name: own for name, own in sites.items() if name in largest}
    if one_site and groups[0].site:
        subject += f" at {label(groups[0].site)}"
    title = ": ".join(filter(None, [f"{subject}, with 95% intervals", " and ".join(cuts)]))

    shown = {position: classes[position] for position in picked}
    return (_over_time if over_time else _intervals)(title, sites, shown)


def _over_time(title: str, sites: Sites, classes: Classes) -> Plot:
    """A panel for each site and class; or, of many sites, for each site."""
    apart = len(sites) <= MOST_SITES_WITH_CLASSES_APART
    by_panel = [[position] for position in classes] if apart else [list(classes)]
    count, colours = len(sites) * len(by_panel), dict(zip(classes, COLOURS, strict=False))
    columns = 1 if count <= 2 else 2 if count <= 6 else 3 if count <= 15 else 4
    if count > len(sites) > 1:
        columns = len(classes)
    days = np.concatenate([_edges(groups) for groups in sites.values()])

    def draw(figure: Figure) -> None:
        all_axes = panels(figure, count, columns)
        for number, (site, positions) in enumerate(product(sites, by_panel)):
            axes, groups = all_axes[number], sites[site]
            for position in positions:
                colour = colours[position] if len(sites) > 1 else COLOURS[0]
                _draw_band(axes, groups, position, colour, 0.2 if len(positions) == 1 else 0.1)
            axes.set(xlim=(days.min(), days.max()))
            name = site if len(sites) > 1 else classes[positions[0]]
            axes.set_title(label(name, 110 // columns) if count > 1 else "", loc="left")
            if groups[0].period and isinstance(groups[0].period.start, date):
                locator = AutoDateLocator(minticks=2, maxticks=max(5, 12 // columns))  # type: ignore[no-untyped-call]
                axes.xaxis.set_major_locator(locator)
                axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
            lowest = number >= count - columns
            axes.tick_params(labelbottom=lowest)
            axes.xaxis.get_offset_text().set_visible(lowest)
        all_axes[0].set_ylim(0, min(1.02, all_axes[0].get_ylim()[1]))
        all_axes[0].yaxis.set_major_locator(MaxNLocator(4, steps=ROUND_STEPS))
        all_axes[0].yaxis.set_major_formatter(PercentFormatter(1))
        figure.supylabel("Share of rows", fontsize=9)
        if len(sites) > 1 and len(classes) > 1:
            entries = {name: Line2D([], [], color=colours[at]) for at, name in classes.items()}
            legend(figure, entries, title=title)
        else:
            figure.suptitle(title, fontsize=10)

    height = 1.2 + math.ceil(count / columns) * (2.0 if count <= 2 else 1.25)
    return Plot("prevalence", title, draw, height)


def _edges(groups: Sequence[Group]) -> np.ndarray:
    spans = [(g.period.start, g.period.end) for g in groups if g.period]
    return np.asarray(date2num(spans) if isinstance(spans[0][0], date) else spans)  # type: ignore[no-untyped-call]


def _draw_band(
    axes: Axes, groups: Sequence[Group], position: int, colour: str, alpha: float
) -> None:
    """A step for each period, so that one alone shows, and periods without rows stay empty."""
    edges = _edges(groups)
    figures = np.array(
        [[g.prevalence[position], g.low[position], g.high[position]] for g in groups]
    )
    gaps = 2 * (1 + np.flatnonzero(edges[1:, 0] > edges[:-1, 1]))
    days = np.insert(edges.ravel(), gaps, np.nan)
    share, low, high = np.insert(figures.repeat(2, axis=0), gaps, np.nan, axis=0).T
    axes.fill_between(days, low, high, color=colour, alpha=alpha, linewidth=0)
    axes.plot(days, share, color=colour, linewidth=1.1)


def _intervals(title: str, sites: Sites, classes: Classes) -> Plot:
    """A panel for each class, with a line for each site; or, of one site, a line for each class."""
    figures = np.array([[g.prevalence, g.low, g.high] for [g] in sites.values()])[..., [*classes]]
    names, lines = list(classes.values()), list(sites)
    if len(sites) == 1:
        figures, names, lines = figures.T, lines, names
    columns = math.ceil(len(names) / math.ceil(len(names) / 5))

    def draw(figure: Figure) -> None:
        all_axes = panels(figure, len(names), columns)
        for axes, name, (share, low, high) in zip(all_axes, names, figures.T, strict=True):
            axes.hlines(range(len(lines)), low, high, alpha=0.4, linewidth=3)
            axes.plot(share, range(len(lines)), "o", markersize=4, clip_on=False)
            axes.set_title(label(name, 110 // columns) if len(names) > 1 else "", loc="left")
            axes.set(xlim=(0, min(1, 1.05 * figures.max())), ylim=(len(lines) - 0.5, -0.5))
            axes.xaxis.set_major_locator(MaxNLocator(max(2, 8 // columns), steps=ROUND_STEPS))
            axes.xaxis.set_major_formatter(PercentFormatter(1))
            axes.grid(axis="x")
            name_ticks(axes.yaxis, lines, most=MOST_SITES)
        figure.suptitle(title, fontsize=10)
        figure.supxlabel("Share of rows", fontsize=9)

    panel = 0.6 + len(lines) * (0.28 if len(lines) < 15 else 0.16)
    return Plot("prevalence", title, draw, 0.6 + math.ceil(len(names) / columns) * panel)
