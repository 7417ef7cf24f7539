"""The coordinator's report of a run in which each site's own results stayed at home."""

from collections.abc import Sequence

from fedshift.report.page import Part, Section
from fedshift.report.table import Table, counted, percent, score
from fedshift.report.worth import ERROR_MEANING, prevalence_sentences
from fedshift.runs.records import NodeResult, Scores, Summary
from fedshift.runs.totals import ALL_SITES

MOST_CLASSES = 100
COLUMNS = {"train_mix": "Last", "prevalence": "Now", "true_mix": "True"}


def mix_section(total: NodeResult, classes: Sequence[str], sites: int) -> Section:
    mixes = {title: mix for name, title in COLUMNS.items() if (mix := getattr(total, name))}
    text = (
        f"The coordinator sees no site's own results. Each of the {counted(sites, 'site')} has its "
        "prevalence, intervals and warnings at home."
    )
    parts: list[Part] = [text]
    if mixes:
        sizes = [max(shares) for shares in zip(*mixes.values(), strict=True)]
        shown = sorted(sorted(range(len(classes)), key=lambda c: -sizes[c])[:MOST_CLASSES])
        rows = [[classes[c], *(percent(mix[c]) for mix in mixes.values())] for c in shown]
        meanings = {
            "Last": "the share in the training rows",
            "Now": "the estimate for the test rows",
            "True": "what the test labels say",
        }
        note = "; ".join(f"“{title}” is {meanings[title]}" for title in mixes)
        parts.append(Table(["Class", *mixes], rows, note=f"Means over the sites. {note}."))
    return Section("Prevalence over all sites", parts)


def scores_section(summary: Summary, scores: Scores) -> Section:
    if summary.accuracy is None:
        return Section("Scores", ["No site sent scores. Each has its own, if it has test labels."])
    own = scores.alone.get(ALL_SITES)
    plain, adapted, error = (
        (own.accuracy, own.adapted_accuracy, own.prevalence_error) if own else (None, None, None)
    )
    figures = {
        "Accuracy before adapting": (summary.accuracy, plain),
        "Accuracy after adapting": (summary.adapted_accuracy, adapted),
        "Error of the prevalence": (summary.prevalence_error, error),
    }
    rows = [[name, *map(score, pair)] for name, pair in figures.items() if pair[0] is not None]
    note = "“Alone” is a logistic regression on each site's own rows." if own else ""
    table = Table(["Mean over sites", "This run", "Alone"], rows, note=note)
    parts: list[Part] = [table.without_empty_columns()]
    if summary.prevalence_error is not None:
        parts += [" ".join(prevalence_sentences(summary)), ERROR_MEANING]
    return Section("Scores", parts)
