"""What holds for every query, and that a new one needs nothing but its own definition."""

import numpy as np
import pytest

from fedshift import protocol, queries
from fedshift.privacy.dp.budget import SHARES, Budget
from fedshift.privacy.dp.ledger import Ledger
from fedshift.protocol import Request
from fedshift.queries.query import Query, Reply
from fedshift_client.app import _by_config, build_app
from fedshift_client.privacy.outbox import Outbox
from fedshift_client.privacy.preview import preview
from fedshift_client.privacy.terms import Terms
from fedshift_server.coordinator import Coordinator
from fedshift_sim import simulate
from real_sites import Sites
from tables import patients, visits, write_sites
from tiny import QUICK, site
from tiny_encoders import text_encoder

# Their shapes follow from the model, or from what the sites named.
SHAPED_ELSEWHERE = (queries.JOIN, queries.STATISTICS, queries.TRAIN, queries.AFTER_TRAINING)
FOR_REAL_SITES = (queries.NOTICE, queries.DELIVER, *queries.MONITORING)
CCVR = {"method": "ccvr", "set": {"samples": 20}}


@pytest.fixture(scope="module")
def answered(tmp_path_factory):
    """By kind: each (node, request, reply) of runs that together ask everything."""
    seen, reply_of, folder = {}, Outbox._reply, tmp_path_factory.mktemp("runs")

    def noted(self, query, request, asked):
        reply = reply_of(self, query, request, asked)
        seen.setdefault(query.kind, []).append((self.node, request, reply))
        return reply

    table = {"dataset": visits(900), "label": "outcome", "id": "code", "site": "clinic"}
    table |= {"time": "day", "test_from": "2025-10-01", "rounds": 6}
    text = {"dataset": visits(900).assign(note="a b"), "text": "note"}
    text["encoder"] = str(text_encoder(folder / "encoder"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Outbox, "_reply", noted)
        patch.setenv("FEDSHIFT_CACHE", str(folder / "cache"))
        for at, more in enumerate([{}, {"secure": True}, {"epsilon": 20}, text | CCVR]):
            simulate(out=folder / str(at), **QUICK | table | more)
    return seen


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("query", queries.BY_KIND.values(), ids=queries.BY_KIND)
def test_every_query_keeps_the_contract(answered, query):
    assert query.kind.partition(".")[0] in ("query", "train", "evaluate") and query.topic
    assert query.purpose in (None, *SHARES)
    assert not query.sends_noised or query.purpose  # nothing leaves without spending
    assert query.kind in answered or query in FOR_REAL_SITES
    for node, request, reply in answered.get(query.kind, ()):
        exact = not node.settings.noised
        assert (query.sends if exact else query.sends_noised) is not None
        assert query.request_of(protocol.content_of({}, request)) == request
        assert reply.own is None or query is queries.JOIN or isinstance(reply.own, query.Own)
        assert not (query.Own and reply.own and node.settings.withholds)
        assert all(np.isfinite(array).all() for array in reply.sums.values())
        if query in SHAPED_ELSEWHERE:
            continue
        shapes = query.shapes(request, node.plan)
        query.checked(reply.sums, shapes, exact)
        for name, array in reply.sums.items():
            for spoilt in (array[None], array + np.nan, array + 1e30):
                with pytest.raises(ValueError):
                    query.checked(reply.sums | {name: spoilt}, shapes, exact)


class Warm(Query[Request]):
    kind, topic, takes = "query.warm", "the warm rows", Request
    sends, sends_noised = "Its warm test rows.", "A noised count of its warm test rows."
    purpose = "scores"

    def shapes(self, request, plan):
        return {"warm": (2,)}

    def answer(self, node, request, content):
        warm = node.site.test.pool.column("temperature").numbers_at(node.site.test.picked) > 39
        return Reply({"warm": np.array([warm.sum(), (~warm).sum()], float)})


@pytest.mark.parametrize(
    ("settings", "logged"),
    [
        ({"unmasked": True}, "plain"),
        ({}, "masked"),
        ({"unmasked": True, "epsilon": 8}, "noised"),
        ({"epsilon": 8}, "masked"),
    ],
)
def test_a_new_statistic_works_plain_masked_and_noised(tmp_path, monkeypatch, settings, logged):
    monkeypatch.setitem(queries.BY_KIND, Warm.kind, query := Warm())
    monkeypatch.setattr("real_sites.app", build_app(_by_config))
    totals = []

    def ask(self):
        totals.append(self.federation.put(query, Request(), self.federation.ranked()).sums["warm"])

    monkeypatch.setattr(Coordinator, "_encode", ask)
    monkeypatch.setattr("fedshift.report.write_run_report", lambda *_: None)
    tables = {"a": patients(200), "b": patients(300, 1)}
    warm = sum(float(cell) > 39 for each in tables.values() for cell in each["temperature"])
    terms = Terms(allow_unmasked=True).node_config()
    sites = Sites(
        write_sites(tmp_path / "data", **tables), tmp_path, label="outcome", id="code", **terms
    )
    assert sites.train(rounds=2, local_steps=1, **settings).summary().dropped == {}

    (line,) = [
        line
        for line in (sites.folder("a") / "sent.log").read_text().splitlines()
        if Warm.kind in line
    ]
    assert line.split()[4] == logged and "warm [2]" in line
    errors = np.abs(totals[0] - [warm, 500 - warm])
    if "epsilon" in settings:
        noise = Budget(8, 1e-5).noise("scores") * 2**0.5  # it has half of that share
        (entry,) = Ledger.read(sites.folder("a")).runs
        assert dict(entry.releases)["scores"] == (pytest.approx(noise), 1, 2) and entry.spent <= 8
        assert errors.min() > 0 and errors.max() < 6 * noise * 2**0.5
    else:
        assert not errors.any()
    shown = preview(site("a", [20, 20], [9, 9]), Terms(max_epsilon=settings.get("epsilon")))
    assert "its warm test rows" in " ".join(shown).lower()
