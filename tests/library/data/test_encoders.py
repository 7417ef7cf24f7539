import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.numpy import load_file

import fedshift
import tiny_encoders
from fedshift.cli.predict import predict
from fedshift.data.encoders import files, networks
from fedshift.data.encoders.cache import Cache
from fedshift.data.encoders.embedding import Embedding
from fedshift.data.encoders.encoder import pinned, ready_network
from fedshift.data.encoders.tuning import blocks_of
from fedshift.data.images.folder import list_images
from fedshift.data.images.windows import Windows
from fedshift.data.schema.agreed import Schema
from fedshift.errors import InputError, Refusal
from fedshift.protocol import Plan
from fedshift.report import console
from fedshift.runs.card import read_card
from fedshift.runs.records import Event
from fedshift.settings import TEXT_ENCODER, Settings
from fedshift_client.cli import check
from fedshift_client.options import take_terms
from fedshift_client.privacy.terms import Terms, check_text
from fedshift_sim import resume, simulate

CPU, RNG = torch.device("cpu"), np.random.default_rng(0)
TEXTS = ["a", "zebra crossing ahead", "bb cc", "q " * 40]
IMAGES = [Image.fromarray(RNG.integers(256, size=(n, 40, 3), dtype=np.uint8)) for n in (9, 50, 33)]
QUICK = {"workers": 0, "rounds": 4, "local_steps": 10, "report": False}
TABLE = {"label": "y", "site": "ward", "text": "note"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    kinds = ("text", "timm", "vision")
    return {k: str(getattr(tiny_encoders, f"{k}_encoder")(root / k)) for k in kinds}


@pytest.fixture
def encoded(monkeypatch):
    """Each text or image that goes through an encoder for the cache."""
    seen, vectors = [], Embedding._vectors
    monkeypatch.setattr(
        Embedding, "_vectors", lambda e, items, *a: seen.extend(items) or vectors(e, items, *a)
    )
    return seen


@pytest.fixture
def notes(tmp_path):
    """Only the letters of a note tell its class."""
    rng, y = np.random.default_rng(1), np.arange(180) // 3 % 2
    texts = ["".join(rng.choice(list(("abcd", "wxyz")[label]), 9)) for label in y]
    wards = np.array(["a", "b", "c"])[np.arange(180) % 3]
    table = pd.DataFrame({"ward": wards, "note": ["", *texts[1:]], "y": y})
    table.to_csv(tmp_path / "notes.csv", index=False)
    return tmp_path / "notes.csv"


@pytest.fixture
def scans(tmp_path):
    """Two sites with sizes of their own; dark images and bright ones."""
    rng = np.random.default_rng(2)
    for site, side in (("a", 20), ("b", 70)):
        for part, n in (("train", 12), ("test", 6)):
            for at in range(2 * n):
                path = tmp_path / "scans" / site / part / str(at % 2) / f"{at}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                pixels = rng.integers(60, size=(side + at, side)) + 150 * (at % 2)
                Image.fromarray(pixels.astype(np.uint8)).save(path)
    return tmp_path / "scans"


def libraries_own(kind, folder):
    if kind == "text":
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(folder).encode(TEXTS)
    if kind == "timm":
        import timm

        model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model(torch.stack(list(map(prepare, IMAGES)))).detach().numpy()
    from transformers import AutoImageProcessor, AutoModel

    inputs = AutoImageProcessor.from_pretrained(folder)(IMAGES, return_tensors="pt")
    return AutoModel.from_pretrained(folder)(**inputs).last_hidden_state[:, 0].detach().numpy()


@pytest.mark.parametrize(("kind", "blocks"), [("text", 2), ("timm", 4), ("vision", 2)])
def test_vectors_are_the_librarys_own(made, kind, blocks, monkeypatch):
    network = ready_network(pinned(made[kind]), CPU)
    monkeypatch.setattr(network, "cpu_batch", 2)
    ours = network.vectors(TEXTS if kind == "text" else IMAGES, CPU)
    np.testing.assert_allclose(ours, libraries_own(kind, made[kind]), atol=1e-4)
    assert len(blocks_of(networks.load_network(files.fetch(made[kind]), kind))) == blocks


def test_text_is_encoded_once_and_never_sent(made, notes, tmp_path, encoded, exchanges):
    settings = QUICK | TABLE | {"dataset": notes, "encoder": made["text"]}
    first = simulate(out=tmp_path / "1", **settings)
    assert first.accuracy > 0.9 and len(encoded) == len(set(encoded)) == 179
    sent = "".join(str(r.content) for _, replies in exchanges for r in replies if r.has_content())
    assert "note" in sent and not any(text in sent for text in encoded)
    assert simulate(out=tmp_path / "2", seed=1, secure=True, **settings).accuracy > 0.9
    assert len(encoded) == 179
    card = json.loads((tmp_path / "1/model.json").read_text())["data_schema"]["encoder"]
    assert (card["name"], card["digest"]) == (made["text"], pinned(made["text"]).digest)
    new = pd.DataFrame({"note": ["abbacadab", "zyxzzywwx"]})
    assert fedshift.load(tmp_path / "1").predict(new).astype(int).tolist() == [0, 1]


def test_an_interrupted_encoding_goes_on(made, scans, encoded, monkeypatch):
    monkeypatch.setattr("fedshift.data.encoders.embedding.AT_A_TIME", {"images": 8})
    embedding, rows = (
        Embedding(pinned(made["timm"]), None, Windows()),
        list_images(scans / "a/train"),
    )
    steps = embedding.work([rows], "cpu")
    assert [next(steps), next(steps)] == pytest.approx([0, 1 / 3])
    assert (
        list(embedding.work([rows], "cpu")) == pytest.approx([1 / 3, 2 / 3, 1])
        and len(encoded) == 24
    )
    Image.new("L", (5, 5)).save(scans / "a/train/0/0.png")
    embedding.features(list_images(scans / "a/train"), "cpu")
    assert len(encoded) == 25


def test_images_reach_the_encoder_at_their_own_size(made, scans, tmp_path, encoded, monkeypatch):
    monkeypatch.setattr("fedshift.data.limits.MOST_BYTES", 0)  # no set may be held in memory
    assert simulate(out=tmp_path / "r", dataset=scans, encoder=made["timm"], **QUICK).accuracy == 1
    assert len(encoded) == 72 and max(image.size for image in encoded) == (70, 93)
    result = CliRunner().invoke(predict, [str(tmp_path / "r"), str(scans / "b/test/1")])
    assert float(result.stdout.splitlines()[2].split(",")[1]) > 0.7


def test_arrays_and_files_of_the_same_images_get_the_same_features(made, scans):
    from fedshift.data.sites import whole

    rows = list_images(scans / "a/test/0").subset(np.array([0]))
    pixels = np.asarray(Image.open(rows.pool.where(0)))[None, None]
    embedding = Embedding(pinned(made["timm"]), None, Windows())
    for array in (pixels, pixels.astype(np.float32) / 255):
        same = embedding.features(whole(array, np.zeros(1), ("0",)), "cpu")
        np.testing.assert_allclose(same, embedding.features(rows, "cpu"), atol=1e-5)


@pytest.mark.parametrize("kind", ["text", "timm"])
def test_tuning_trains_and_stores_the_last_blocks_alone(made, notes, scans, tmp_path, kind):
    data = TABLE | {"dataset": notes} if kind == "text" else {"dataset": scans}
    settings = QUICK | data | {"local_steps": 4, "batch_size": 16, "tune_layers": 1}
    assert simulate(out=tmp_path / "r", encoder=made[kind], **settings).accuracy > 0.8
    stored = load_file(tmp_path / "r/model.safetensors")
    changes = {name: array for name, array in stored.items() if not name.startswith("head.")}
    last = "encoder/layer/1/" if kind == "text" else "layer4/0/"
    assert all(last in name for name in changes) and any(a.any() for a in changes.values())
    new = notes if kind == "text" else scans / "a/test"
    assert len(fedshift.load(tmp_path / "r").predict(new)) == (180 if kind == "text" else 12)
    with pytest.raises(InputError, match=r"is 9, and .* has \d blocks"):
        simulate(out=tmp_path / "s", encoder=made[kind], **settings | {"tune_layers": 9})


def test_a_run_refuses_another_encoder_and_follows_its_own(made, notes, tmp_path, monkeypatch):
    own, out = shutil.copytree(made["text"], tmp_path / "own"), tmp_path / "r"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("fedshift_server.coordinator.Coordinator._finish", lambda *_: 1 / 0)
        simulate(out=out, dataset=notes, encoder=str(own), **QUICK | TABLE)
    tiny_encoders.text_encoder(own, seed=1)
    with pytest.raises(InputError, match=f"needs the encoder {own}"):
        resume(out)
    with pytest.raises(InputError, match=f"{made['timm']} is a different one"):
        resume(out, encoder=made["timm"])
    own = shutil.copytree(made["text"], tmp_path / "moved")
    assert resume(out, encoder=str(own)).accuracy > 0.9
    shutil.rmtree(own)

    def predicted(*flags):
        return CliRunner().invoke(predict, [str(out), str(notes), *flags])

    assert "no longer in that folder" in str(predicted().exception)
    assert f"{made['timm']} is a different one" in str(
        predicted("--encoder", made["timm"]).exception
    )
    assert predicted("--encoder", made["text"]).exit_code == 0
    assert len(fedshift.load(out, encoder=made["text"]).predict(notes)) == 180
    assert read_card(out).data_schema.encoder.name == str(own)


def test_only_safetensors_and_the_libraries_own_code_are_loaded(made, tmp_path):
    folder = shutil.copytree(made["text"], tmp_path / "e")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="code of its own"):
        pinned(str(folder))
    (folder / "modules.json").write_text('[{"type": "own.Module", "path": ""}]')
    with pytest.raises(InputError, match="code of its own"):
        pinned(str(folder))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"lacks a model\.safetensors"):
        pinned(str(folder))
    assert not (tmp_path / "ran").exists()


def test_timm_is_never_left_to_choose_a_pickle(made, tmp_path):
    folder = shutil.copytree(made["timm"], tmp_path / "e")
    (folder / "model.safetensors").rename(folder / "model-2.safetensors")
    (folder / "model.safetensors.index.json").write_text("{}")
    torch.save({}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"lacks a model\.safetensors"):
        pinned(str(folder))


def test_only_files_that_bear_on_the_features_make_another_encoder(made, tmp_path):
    folder, digest = shutil.copytree(made["text"], tmp_path / "e"), pinned(made["text"]).digest
    for stray in ("notes.txt", "data_config.json", "._tokenizer.json", "README.md"):
        (folder / stray).write_text("{}")
    assert files.content_digest(folder) == digest
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    assert files.content_digest(folder) != digest


def test_a_service_keeps_its_cache_where_the_system_says(tmp_path, monkeypatch):
    monkeypatch.delenv("FEDSHIFT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Cache("c").put({b"k": b"v"})
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("fedshift/*")] == [0o700]


def test_a_log_gets_a_line_for_each_tenth_of_the_encoding(capsys):
    with console.watch() as show:
        for percent in range(35):
            show(Event(kind="stage", text=f"{percent}%", share=percent / 100))
    assert capsys.readouterr().out.split() == ["10%", "20%", "30%"]


def test_offline_one_sentence_says_what_to_download(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=f"run `hf download {TEXT_ENCODER}`"):
        pinned(Settings(text="note").encoder)
    with pytest.raises(InputError, match=r"no folder called \./gone/away"):
        pinned("./gone/away")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": None}, "Name the column with --text"),
        ({"text": "nope"}, "no column"),
        ({"text": "y"}, "no other flag"),
        ({"encoder": "timm"}, "takes images"),
    ],
)
def test_rows_that_do_not_suit_the_encoder_are_refused(made, notes, tmp_path, change, message):
    pd.read_csv(notes).assign(age=np.arange(180) % 7).to_csv(notes, index=False)
    settings = QUICK | TABLE | change | {"encoder": made[change.get("encoder", "text")]}
    with pytest.raises(InputError, match=message):
        simulate(out=tmp_path / "r", dataset=notes, **settings)


def test_a_site_decides_on_its_text_and_its_encoder(made, tmp_path):
    check_text("Note", "note")
    for offered, asked in ((None, "note"), ("note", "name"), ("note", None)):
        with pytest.raises(Refusal, match="--text"):
            check_text(offered, asked)
    schema = Schema(classes=("a", "b"), shape=(16,), encoder=pinned(made["text"]))
    plan = Plan(settings=Settings(encoder=made["text"]), run="r", data_schema=schema)
    for own, reason in ((None, "adding --encoder"), (made["timm"], "lacks the run's encoder")):
        with (
            pytest.raises(Refusal, match=reason),
            Terms(encoder=own).applied(plan.model_dump_json()),
        ):
            pass
    copy = shutil.copytree(made["text"], tmp_path / "copy")
    with Terms(encoder=str(copy)).applied(plan.model_dump_json()) as agreed:
        assert agreed.data_schema.encoder.folder() == copy
    flags = {"text": "note", "encoder": None, "pins": ()}
    assert take_terms(flags).encoder == TEXT_ENCODER


def test_a_site_with_an_encoder_holds_no_folder_in_memory(made, scans, monkeypatch):
    monkeypatch.setattr("fedshift.data.limits.MOST_BYTES", 0)
    result = CliRunner().invoke(check, ["--data", str(scans / "a"), "--encoder", made["timm"]])
    assert "24 training rows" in result.stdout and result.exit_code == 0
