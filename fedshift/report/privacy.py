"""What a page says about a run with --epsilon."""

from typing import Literal

from fedshift.report.page import Part, Section
from fedshift.runs.records import Summary

Reader = Literal["coordinator", "site", "simulation"]

TEXTS: dict[Reader, tuple[str, str]] = {
    "coordinator": (
        "No site spent more than {spent} on this run.",
        "Every figure on this page that comes from the sites' rows has their noise in it: the "
        "counts, the mixes, the loss and the accuracy.",
    ),
    "site": (
        "This site spent {spent} on this run; fedshift client status adds up all its runs.",
        "This page and the files beside it have no noise. They never left the site, and the "
        "guarantee does not cover them.",
    ),
    "simulation": (
        "Each site spent at most {spent}.",
        "This is a simulation: its noise follows from the seed, and the results on this page are "
        "exact. It shows what privacy costs, but is not private itself.",
    ),
}
MEANING = (
    "ε bounds how much all that a site sent can tell about any one of its rows. Less is more "
    "private."
)


def privacy_section(summary: Summary, reader: Reader) -> Section:
    """Empty, and so left out, for a run without --epsilon."""
    parts: list[Part] = []
    if summary.epsilon is not None:
        amount, scope = TEXTS[reader]
        spent = f"ε = {summary.epsilon:.3g} at δ = {summary.delta:g}"
        parts = [f"{amount.format(spent=spent)} {MEANING}", scope]
    return Section("Differential privacy", parts)
