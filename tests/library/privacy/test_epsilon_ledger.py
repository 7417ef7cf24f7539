"""What a real site spends under --epsilon: its ledger, and its cap over runs."""

import numpy as np
import pytest

from fedshift import protocol, queries
from fedshift.errors import Refusal
from fedshift.privacy.dp.budget import Budget
from fedshift.privacy.dp.ledger import LEDGER, Ledger
from fedshift.privacy.noise import noised_mix
from fedshift.protocol import Plan, Update
from fedshift.settings import Settings
from fedshift.support.randomness import Randomness
from hospital import QUESTIONS, SCHEMA, Hospital, content, fields


def test_the_noise_is_as_large_as_the_ledger_says(tmp_path):
    classes = tuple(map(str, range(1000)))  # the site has none, so its counts are all noise
    hospital = Hospital(tmp_path)
    hospital.ask(
        queries.CENSUS.kind,
        protocol.Request(),
        schema=SCHEMA.model_copy(update={"classes": classes}),
    )
    (entry,) = hospital.ledger.runs
    noise = dict(entry.releases)["counts"].noise
    assert np.std(entry.answers["counts"]) == pytest.approx(noise, rel=0.15)

    # Rows that are sure of their class make the mix one noised count, of the last of five steps.
    probs, random = np.eye(2).repeat(1000, axis=0), Randomness(np.random.default_rng(0))
    mixes = [noised_mix(probs, 3, random)[0] for _ in range(200)]
    assert np.std(mixes) == pytest.approx(3 * 5**0.5 / 2**0.5 / 2000, rel=0.15)


def test_a_repeated_question_is_free_and_a_repeated_round_is_not(tmp_path):
    hospital = Hospital(tmp_path)
    assert hospital.whole_run()[:5] == [fields(hospital.ask(*each)) for each in QUESTIONS[:5]]
    assert Update.read(hospital.ask(queries.TRAIN.kind).content).loss
    assert dict(hospital.ledger.runs[0].releases)["training"].steps == 4
    for more in ({}, {"rounds": 50}):  # the budget is the site's, whatever the plan says later
        idle = Update.read(hospital.ask(queries.TRAIN.kind, **more).content)
        start = protocol.to_weights(content(Plan(settings=Settings(), run=""))["arrays"])
        assert not idle.loss and all((idle.arrays[name] == start[name]).all() for name in start)
    assert hospital.ledger.spent <= 1


def test_the_cap_holds_over_runs(tmp_path):
    hospital = Hospital(tmp_path, max_epsilon=2.5)

    def refusal(**how):
        return fields(hospital.ask(queries.JOIN.kind, **how)).get("error", (0, ""))[1]

    assert "--epsilon" in refusal(epsilon=None, clip=None) and "--delta" in refusal(delta=1e-3)
    assert "2.5 left" in refusal(epsilon=3) and not hospital.ledger.runs
    for run in ("first", "second"):
        hospital.whole_run(run=run)
        assert not hospital.ask(queries.TRAIN.kind, run=run).has_error()
    assert hospital.ledger.spent == pytest.approx(2, abs=0.01)
    assert "--max-epsilon" in refusal(run="third") and "--max-epsilon" in refusal(epsilon=0.9)
    assert not refusal(run="third", epsilon=0.5)


def test_the_cap_also_bounds_delta(tmp_path):
    ledger, budget = Ledger(), Budget(1, 1e-5)
    for run in range(100):
        ledger.check_cap(str(run), budget, cap=1000)
    with pytest.raises(Refusal, match=r"δ above 0\.001"):
        ledger.check_cap("one more", budget, cap=1000)


def test_nothing_leaves_unless_the_ledger_has_it(tmp_path, monkeypatch):
    hospital = Hospital(tmp_path)
    hospital.ask(queries.CENSUS.kind, protocol.Request())

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Ledger, "write", full_disk)
    assert hospital.ask(queries.TRAIN.kind).has_error()
    monkeypatch.undo()
    (hospital.folder / LEDGER).write_text("{")
    assert "damaged" in hospital.ask(queries.TRAIN.kind).error.reason
