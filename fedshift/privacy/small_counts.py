"""What a real site discloses of its own moves in steps of ten rows: counts, shares and scores.

Every site rounds, or the others' exact figures would give one site's back from a total.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fedshift.monitoring.record import Answer
from fedshift.monitoring.told import Told
from fedshift.protocol import Outcome
from fedshift.runs.totals import ALONE, COUNTS, SCORES
from fedshift.shift.cautions import Caution
from fedshift.shift.safeguards.history import RECENT

FEWEST_ROWS = 10  # behind any figure, and the step of every one
FEWEST_ROWS_FOR_A_MIX = 100  # of labels, or the steps would be too coarse to compare with
FEWEST_ROWS_FOR_A_NAME = 5  # of a class
BAND = ("prevalence", "prevalence_low", "prevalence_high")

Mix = list[float]


def coarse_outcome(own: Outcome) -> Outcome:
    result, labelled = own.result, own.result.labelled_test_rows or 0
    trained, tested = result.train_rows, result.test_rows
    band = coarse_band([getattr(result, name) for name in BAND], tested)
    figures = {
        **{name: coarse_score(getattr(result, name), labelled) for name in SCORES},
        **dict(zip(BAND, band or (None, None, None), strict=True)),
        **dict.fromkeys(COUNTS),
        "train_rows": coarse_count(trained),
        "test_rows": coarse_count(tested),
        "labelled_test_rows": coarse_count(labelled),
        "test_weight": result.test_weight and coarse_weight(result.test_weight, tested),
        "estimated_mix": coarse_shares(result.estimated_mix, tested),
        "train_mix": coarse_mix(result.train_mix, trained),
        "recent_mix": coarse_mix(result.recent_mix, int(RECENT * trained)),
        "true_mix": coarse_mix(result.true_mix, labelled),
        "counted_mix": coarse_mix(result.counted_mix, tested),
    }
    told: dict[str, object] = {"result": result.model_copy(update=figures), "alone": None}
    if own.alone and figures["accuracy"] is not None and coarse_count(own.alone.train_rows):
        scores = {name: coarse_score(getattr(own.alone, name), labelled) for name in ALONE}
        rows = {"train_rows": coarse_count(own.alone.train_rows)}
        told["alone"] = own.alone.model_copy(update=scores | rows)
    return own.model_copy(update=told | {"cautions": coarse_cautions(own.cautions)})


def is_small(rows: float) -> bool:
    return 0 < rows < FEWEST_ROWS


def fit_to_leave(answer: Answer) -> Answer | None:
    """A period's, for a total. Uneven weights and repeated ids make rows count for less."""
    if answer.size < FEWEST_ROWS:
        return None
    if is_small(answer.labelled):
        calm = [0] * len(answer.change)
        return answer.nowcast and replace(answer, best=answer.nowcast, labelled=0, change=calm)
    if is_small(answer.rows - answer.labelled):
        return replace(answer, labelled=answer.rows)
    return answer


def coarse_cell(cell: Told) -> Told | None:
    """Where too few labels have come for a mix of labels, the nowcast stands in."""
    size, labelled = round(cell.size), cell.labelled
    nowcast = cell.nowcast and coarse_band(cell.nowcast, size)
    best = coarse_band(cell.best, rows := min(labelled or size, size))
    if labelled and rows < FEWEST_ROWS_FOR_A_MIX:
        best, labelled = nowcast, 0
    figures = {
        "rows": coarse_count(cell.rows),
        "labelled": coarse_count(labelled),
        "weight": coarse_weight(cell.weight, cell.rows),
        "size": float(coarse_count(size)),
        "best": best,
        "nowcast": nowcast,
        "accuracy": coarse_score(cell.accuracy, size),
        "cautions": coarse_cautions(cell.cautions),
    }
    return cell.model_copy(update=figures) if best else None


def coarse_count(rows: float) -> int:
    return round(rows) // FEWEST_ROWS * FEWEST_ROWS


def coarse_weight(weight: float, rows: int) -> float:
    """Of the rows that `coarse_count` gives, by two digits of their mean."""
    return float(f"{weight / rows:.2g}") * coarse_count(rows)


def coarse_shares(shares: Mix | None, rows: int) -> Mix | None:
    """They still add up as they did, so their total tells nothing more. It takes two steps."""
    if shares is None or (steps := rows // FEWEST_ROWS) < 2:
        return None
    rest, whole = np.modf(np.clip(shares, 0, 1) * steps)
    whole[np.argsort(-rest, kind="stable")[: round(rest.sum())]] += 1
    return [float(share) for share in whole / steps]


def coarse_score(score: float | None, rows: int) -> float | None:
    shares = None if score is None else coarse_shares([score], rows)
    return shares[0] if shares else None


def coarse_mix(mix: Mix | None, rows: int) -> Mix | None:
    return coarse_shares(mix, rows) if rows >= FEWEST_ROWS_FOR_A_MIX else None


def coarse_band(band: Sequence[Mix], rows: int) -> tuple[Mix, Mix, Mix] | None:
    """Bounds move outward. They lie a step from the share at least, or they would narrow it."""
    if (shares := coarse_shares(band[0], rows)) is None:
        return None
    steps = rows // FEWEST_ROWS
    middle, low, high = np.round(np.array([shares, *band[1:]]) * steps, 9)
    low, high = np.minimum(np.floor(low), middle - 1), np.maximum(np.ceil(high), middle + 1)
    return shares, (low / steps).clip(0).tolist(), (high / steps).clip(max=1).tolist()


def coarse_cautions(cautions: Iterable[Caution]) -> list[Caution]:
    """Without the share of the rows that a warning is about."""
    return [
        each.model_copy(update={"message": re.sub(r"(At least|About) \d+%", "Some", each.message)})
        for each in cautions
    ]
