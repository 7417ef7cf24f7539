"""The answer for whoever owns the data: each site's prevalence, beside its last mix."""

from collections.abc import Sequence

from fedshift.report.facts import Run
from fedshift.report.page import Fragment, Section
from fedshift.report.shares import SiteAnswer, lone_class, site_answers
from fedshift.report.table import counted, percent

SHORT_NAME = 10  # leaves room for two sites side by side
NOT_ESTIMATED = "This run estimated no prevalence. For that, run it with --adapt prior."
TOO_SMALL = "No site has enough test rows to disclose its prevalence."


def prevalence(run: Run) -> Section:
    results, summary, settings = run.results, run.summary, run.settings
    sites, lone = site_answers(results, summary), lone_class(results)
    estimated = any(node.prevalence for node in results.nodes)
    subject = "Prevalence" if lone is None else f"Share of “{results.classes[lone]}”"
    opening = TOO_SMALL if results.total else NOT_ESTIMATED
    opening = _changes(sites, lone is None) if estimated else opening
    if settings.site and settings.label and not settings.time:
        opening += " Without --time, each site's labelled rows were split at random."
    if warned := sum(bool(site.cautions) for site in sites):
        opening += f" See the warning{'s' * (warned > 1)} at {counted(warned, 'site')}."
    return Section(f"{subject} at each site", [opening, shares_table(run, sites, lone)])


def shares_table(run: Run, sites: Sequence[SiteAnswer], lone: int | None) -> Fragment:
    """With the warnings. A `lone` class has a line for each site."""
    results, summary = run.results, run.summary
    shares = [share for site in sites for share in (*site.shares, *site.folded)]
    estimated = any(share.now is not None for share in shares)
    labelled = any(share.true is not None for share in shares)
    recent = "recent " * any(node.recent_mix for node in results.nodes)
    key = [f"“Last” is the share in the site's {recent}labelled training rows."]
    if estimated:
        key += ["“Now” is the estimate for its test rows, made without their labels."]
    if labelled:
        key += ["“True” is what the test labels say."]
    if estimated:
        key += ["▲ and ▼ mark where the last share lies outside the 95% interval."]
        key += ["The bar is that interval, with a dot for now and a stroke for last."]
    if lone is None and any(
        0 < len(s.shares) + len(s.folded) < len(results.classes) for s in sites
    ):
        key += [f"nodes.csv has all {len(results.classes):,} classes."]
    values = {
        "sites": sites,
        "general": [caution for caution in summary.warnings if caution.site is None],
        "key": " ".join(key),
        "estimated": estimated,
        "labelled": labelled,
        "lone": lone is not None,
        "long_names": run.reader == "site" or max(map(len, results.classes)) > SHORT_NAME,
        "scale": max((max(share.size, share.high or 0) for share in shares), default=0) or 1,
    }
    return Fragment("sites.html", values)


def _changes(sites: Sequence[SiteAnswer], name_class: bool) -> str:
    compared = sum(any(None not in (s.last, s.now) for s in site.shares) for site in sites)
    if not compared:
        return "No site has both training and test rows, so there is no change to show."
    changes = [(site, site.changes[0]) for site in sites if site.changes]
    changes.sort(key=lambda pair: -abs(pair[1].change))
    if not changes:
        return "No site shows a change beyond its intervals."
    largest = "; ".join(
        f"{f'“{share.name}” ' * name_class}at {site.name}, from {percent(share.last)} to "
        f"{percent(share.now)}{' (with a warning)' * bool(site.cautions)}"
        for site, share in changes[:3]
    )
    return (
        f"The mix has changed at {len(changes):,} of the {counted(compared, 'site')} with both "
        f"training and test rows. Most of all: {largest}."
    )
