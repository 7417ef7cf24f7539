"""A real site's terms, its log of what left, and `client check`."""

import json

import pytest
from click.testing import CliRunner

from fedshift import queries
from fedshift.deployment import signing
from fedshift.errors import Refusal, RunError
from fedshift.privacy.secure.steps import DEAL, Step, group_of
from fedshift.report import write_run_report
from fedshift_client.cli import client
from fedshift_client.privacy.keyring import DiskJournal, site_masker
from fedshift_client.privacy.terms import Terms
from real_sites import Sites
from tables import patients, write_sites

QUICK = {"rounds": 2, "local_steps": 2, "eval_every": 2}
KEYS = {name: signing.new_key() for name in "abc"}
PRINTS = {
    name: signing.fingerprint(signing.public_bytes(key.public_key())) for name, key in KEYS.items()
}


@pytest.fixture
def data(tmp_path):
    sites = {name: patients(60 + 20 * seed, seed) for seed, name in enumerate("abc")}
    return write_sites(tmp_path / "data", **sites)


def key_of(name):
    return {"key": signing.private_text(KEYS[name])}


def federation(data, **terms_of_b):
    def configure(name, message):
        terms = Terms(**terms_of_b if name == "b" else {})
        sites.config |= key_of(name) | terms.node_config()

    sites = Sites(data, data.parent, configure, label="outcome", id="code")
    return sites


def sent(sites, name="b"):
    lines = (sites.folder(name) / "sent.log").read_text().splitlines()
    return [line.split(maxsplit=5)[3:] for line in lines]


def warnings(folder):
    return " ".join(event.text for event in folder.events() if event.kind == "warning")


@pytest.mark.parametrize(
    ("terms", "flag"),
    [
        ({"require_secure": True}, "--require-secure"),
        ({"min_sites": 2}, "--min-sites"),
        ({"max_epsilon": 3}, "--max-epsilon"),
    ],
)
def test_a_run_that_breaks_a_term_gets_only_the_reason(data, terms, flag):
    sites = federation(data, **terms)
    assert flag in warnings(sites.train(**QUICK))
    assert all(parts.startswith("error:") and flag in parts for _, _, parts in sent(sites))


def test_a_secure_run_meets_the_terms_and_the_log_shows_each_reply(data):
    pins = {PRINTS["a"], PRINTS["c"]}
    sites = federation(data, require_secure=True, min_sites=3, pins=pins)
    folder = sites.train(secure=True, **QUICK)
    assert folder.summary().dropped == {} and folder.nodes().withheld == list("abc")
    lines = sent(sites)
    assert len(lines) == len(sites.replies) / 3
    assert [kind for kind, how, _ in lines if how == "plain"] == [queries.JOIN.kind]
    assert "model/1.weight [256×" in next(parts for kind, _, parts in lines if kind == "train")
    (answer,) = sites.folder("b").glob("latest/nodes.json")
    assert json.loads(answer.read_text())["nodes"][0]["prevalence"]


@pytest.mark.parametrize(
    ("terms", "reason"),
    [({"min_sites": 4}, "fewer than 4 sites"), ({"pins": {PRINTS["a"]}}, PRINTS["c"])],
    ids=["too few", "strangers"],
)
def test_a_site_stays_out_of_a_sum_with_too_few_or_with_strangers(data, terms, reason):
    sites = federation(data, **terms)
    assert reason in warnings(sites.train(secure=True, **QUICK))
    assert "masked" not in [how for _, how, _ in sent(sites)]


@pytest.mark.parametrize("settings", [{}, {"secure": True}])
def test_private_results_reach_neither_the_report_nor_its_totals(data, settings):
    sites = federation(data, keep_results_private=True)
    folder = sites.train(**QUICK | settings)
    assert "b" in folder.nodes().withheld and folder.summary().dropped == {}
    if "secure" in settings:
        write_run_report(folder, folder.summary())
        assert "Totals over 2 sites" in (folder.path / "report.html").read_text()
    assert sum(node.test_rows for node in folder.nodes().nodes) == 60 + 100
    assert sum(map(sum, folder.scores().confusion[0])) == 60 + 100
    assert (sites.folder("b") / "latest" / "nodes.json").exists()


def test_keys_must_be_signed_for_this_run_each_by_a_site_of_its_own(tmp_path):
    def step(*maskers):
        vouchers = [masker.voucher() for masker in maskers]
        group = group_of(b"1", b"".join(masker.party.public for masker in maskers))
        return Step(group).config() | {"vouchers": json.dumps([dict(each) for each in vouchers])}

    def masker(folder, run, name):
        return site_masker(tmp_path / folder, run, key_of(name), Terms(pins=PRINTS.values()))

    own, peer = masker("1", "run", "a"), masker("2", "run", "b")
    unsigned = {key: value for key, value in step(own, peer).items() if key != "vouchers"}
    twice, replayed = masker("3", "run", "b"), masker("4", "earlier", "c")
    for config in (unsigned, step(own, peer, twice), step(own, replayed)):
        with pytest.raises((Refusal, RunError), match="each signed"):
            own.step(DEAL, config)
    assert own.step(DEAL, step(own, peer)) and own.step(DEAL, unsigned)


def test_vouchers_go_only_to_a_site_that_pins_and_only_as_it_deals(data, exchanges):
    federation(data, pins=PRINTS.values()).train(secure=True, method="fedavg", **QUICK)
    sent = [message for messages, _ in exchanges for message in messages]
    vouched = [message.metadata for message in sent if "vouchers" in message.content["config"]]
    assert {(each.message_type, each.dst_node_id) for each in vouched} == {(DEAL, 3)}


def test_the_key_and_the_journal_outlast_a_restart_and_are_private(tmp_path):
    first, again = (site_masker(tmp_path, "run", key_of("a"), Terms()) for _ in range(2))
    other = site_masker(tmp_path / "other", "run", key_of("a"), Terms())
    assert first.party.public == again.party.public != other.party.public
    first.journal.setdefault("revealed", "1")
    assert DiskJournal(tmp_path / "secure.sqlite").setdefault("revealed", "2") == "1"
    assert (tmp_path / "secure.sqlite").stat().st_mode & 0o077 == 0


def checked(data, *flags):
    arguments = ["check", "--data", data / "a", "--label", "outcome", "--id", "code", *flags]
    result = CliRunner().invoke(client, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


def test_check_shows_what_would_leave_under_each_term(data):
    default = checked(data)
    assert "total of at least 2 sites" in default and "can read" not in default
    assert "prevalence" in default.partition("which the coordinator reads")[2]
    plain = checked(data, "--allow-unmasked")
    assert "29 of ill, 25 of well" in plain and "north wing" in plain and "can read" in plain
    assert "temperature: 54 numbers, mean 39" in plain and "0001" not in plain
    secure = checked(data, "--min-sites", 4, "--keep-results-private", "--allow", "mine:net")
    assert "total of at least 4 sites" in secure and "can read" not in secure
    assert "prevalence" in secure.partition("Never sent")[2] and "mine:net" in secure
    noised = checked(data, "--max-epsilon", 2)
    assert "ε = 2" in noised and "29" not in noised
    assert sorted(path.name for path in data.parent.iterdir()) == ["data"]


def test_a_quorum_lost_to_a_refusal_does_not_blame_an_absent_site(data):
    with pytest.raises(RunError, match=r"Only 2 of 3 .* Mend what the warnings name"):
        federation(data, require_secure=True).train(quorum=1, **QUICK)
