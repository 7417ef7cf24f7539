"""Whole runs under --epsilon: they learn and resume, on tables, images and text."""

import json

import numpy as np
import pytest
from PIL import Image

import tiny_encoders
from fedshift import protocol
from fedshift.data.encoders.encoder import pinned
from fedshift.data.images.windows import Windows
from fedshift.data.sources import load_site
from fedshift.errors import InputError, Refusal
from fedshift.privacy.dp.fitting import fitted
from fedshift.privacy.dp.ledger import Ledger
from fedshift.runs.card import read_card
from fedshift.runs.folder import RunFolder
from fedshift_client.privacy.terms import Terms
from fedshift_client.site.status import status_lines
from fedshift_server.rounds import Rounds
from fedshift_sim import resume
from fedshift_sim.flower_internals import allow_messages
from hospital import (
    WITH_NOISE,
)
from real_sites import Sites
from tables import patients, write_sites
from tiny import distance, site


def sites():
    return [site(name, [900, 400, 200], [100, 200, 500]) for name in "abc"]


def test_a_simulation_learns_states_its_epsilon_and_combines_with_secure(run, exchanges):
    plain = run(sites(), epsilon=2, report=True)
    assert {messages[0].metadata.message_type for messages, _ in exchanges} < WITH_NOISE
    summary = json.loads((plain.path / "summary.json").read_text())
    assert 1.98 < summary["epsilon"] <= 2 and summary["delta"] == 1e-5
    assert summary["adapted_accuracy"] > 0.9 and summary["prevalence_error"] < 0.05
    exchanges.clear()
    assert distance(plain, run(sites(), epsilon=2, secure=True)) < 1e-4
    records = {name for _, replies in exchanges for r in replies for name in r.content}
    assert records == {"config", "masked"}


@pytest.mark.parametrize("method", ["fedavg", "fedprox", "scaffold", "fedlc", "local"])
def test_other_methods_train_with_noise_too(run, method):
    summary = run(sites(), epsilon=2, method=method, adapt="prior").summary()
    assert summary.adapted_accuracy > 0.85


class Stop(Exception):
    pass


def test_a_deployment_resumes_within_its_budget_and_each_side_states_it(tmp_path):
    tables = {name: patients(400, seed) for seed, name in enumerate("ab")}
    tables["a"]["outcome"][0] = "canary"
    grid = Sites(write_sites(tmp_path / "data", **tables), tmp_path, label="outcome", id="code")
    allow_messages()

    def stop(event):
        if event.kind == "round" and event.record.round == 2:
            raise Stop

    with pytest.raises(Stop):
        grid.train(listener=stop, epsilon=4, rounds=4, local_steps=5, report=True)
    first = Ledger.read(grid.folder("a")).runs[0]
    folder = grid.train()
    (entry,) = Ledger.read(grid.folder("a")).runs
    assert first.spent < entry.spent <= folder.summary().epsilon <= 4
    assert first.answers.items() <= entry.answers.items()
    assert all(record.loss for record in folder.rounds())  # no round was left without budget
    assert folder.summary().accuracy > 0.9 and folder.summary().adapted_accuracy is None
    page, own = (
        (p / "report.html").read_text() for p in (folder.path, grid.folder("a") / "latest")
    )
    assert "No site spent more than ε = 4" in page and "canary" not in page
    assert "This site spent ε = 4" in own and "canary (1)" in own
    assert "ε = 4 at δ = 1e-05" in "".join(status_lines(grid.folder("a")))


def test_a_simulation_resumes_to_the_same_model(run, tmp_path, monkeypatch):
    whole_run, advance = run(sites(), epsilon=2, checkpoint_seconds=0), Rounds.advance

    def stop(self, number, *more):
        if number == 3:
            raise Stop
        advance(self, number, *more)

    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(Rounds, "advance", stop)
        run(sites(), epsilon=2, checkpoint_seconds=0)
    assert resume(tmp_path / "run-1").epsilon == whole_run.summary().epsilon
    assert distance(whole_run, tmp_path / "run-1") == 0


def scans(folder, count, odd):
    """Bright on the left, or less so at the top. The first `odd` have sizes of their own."""
    rng = np.random.default_rng(count)
    for at in range(2 * count):
        pixels = rng.integers(100, size=(16, 16), dtype=np.uint8)
        pixels[:, :8] += 150
        path = folder / ("train" if at < 1.7 * count else "test") / "xy"[at % 2] / f"{at}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels.T // 3 if at % 2 else pixels)
        (image.convert("RGB").resize((40 + at, 30)) if at < odd else image).save(path)


def test_image_files_train_and_no_one_file_decides_their_shape(tmp_path):
    scans(tmp_path / "data" / "a", 40, odd=1)
    scans(tmp_path / "data" / "b", 5, odd=10)
    allow_messages()
    grid = Sites(tmp_path / "data", tmp_path)
    folder = grid.train(epsilon=30, rounds=2)
    told = [protocol.body_of(r.content, protocol.Introduction) for r in grid.replies[:2]]
    assert [each.disclosure.shape for each in told] == [(1, 16, 16), (3, 64, 64)]
    assert RunFolder(grid.folder("a") / "latest").summary().accuracy == 1

    schema, site = read_card(folder.path).data_schema, load_site(grid.data / "a", "a")
    for change in ({"windows": None}, {"windows": Windows()}, {"shape": (1, 999, 999)}):
        with pytest.raises(Refusal, match="cannot be used"):
            fitted(site, schema.model_copy(update=change))


def test_a_head_is_trained_on_an_encoders_features(run, tmp_path):
    encoder = str(tiny_encoders.timm_encoder(tmp_path / "timm"))
    scans(tmp_path / "data" / "a", 40, odd=1)
    folder = run(dataset=str(tmp_path / "data"), encoder=encoder, epsilon=30, local_steps=10)
    assert folder.summary().adapted_accuracy == 1


def test_a_real_site_encodes_text_only_with_an_encoder_that_it_has_checked(tmp_path):
    encoder, table = str(tiny_encoders.text_encoder(tmp_path / "bert")), patients(100)
    notes = {"note": [("a b c", "x y z")[at % 2] for at in range(100)]}
    data = write_sites(tmp_path / "data", a=notes | {"outcome": table["outcome"]})
    allow_messages()
    config = {"label": "outcome", "reading": '{"text": "note"}'}
    grid = Sites(
        data, tmp_path, **config, **Terms(encoder=encoder, allow_unmasked=True).node_config()
    )
    folder = grid.train(epsilon=30, rounds=2, text="note", encoder=encoder, unmasked=True)
    assert folder.summary().accuracy > 0.9
    with pytest.raises(InputError, match="wrongly"):
        pinned(encoder).model_copy(update={"width": 3}).check()
