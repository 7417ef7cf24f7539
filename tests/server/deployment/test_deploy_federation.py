"""nginx, the SuperLink and three sites, as real processes over TLS. No test here breaks them."""

import http.client
import ssl
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from flwr.app import Message, RecordDict

from deployment import PATIENCE, Federation, wait_for
from fedshift import queries
from fedshift.deployment import signing, wire
from fedshift.deployment.bundle import Bundle
from fedshift_client.site.connection import Connection
from fedshift_client.site.supernode import SuperNode
from fedshift_server.deployment import keys
from fedshift_server.deployment.link import Link
from fedshift_server.federation import Federation as Talk
from tracked import from_tensorboard

SITES = ("north", "St. Mary's", "west")


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("a folder; with $odd 'text'"), SITES) as federation:
        federation.enroll(*SITES[:2], "early")
        federation.fedshift("server", "revoke", "early").ends()
        federation.serve()
        federation.enroll(SITES[2])
        federation.connect(*SITES)
        run = federation.run("real", rounds=2, local_steps=10, seed=3, track="tensorboard")
        assert "ccuracy" in run.ends()
        yield federation


def answer(federation, path, method="POST", port=None, headers=None):
    """The status for a path sent exactly as it is spelled."""
    authority = Bundle.read(federation.folder / "north.bundle").authority
    context = ssl.create_default_context(cadata=authority)
    connection = http.client.HTTPSConnection("127.0.0.1", port or federation.port, context=context)
    connection.request(
        method, path, b"", {"Content-Type": "application/protobuf", **(headers or {})}
    )
    status = connection.getresponse().status
    connection.close()
    return status


def test_three_sites_train_the_simulations_model(federation):
    federation.assert_equals_simulation("real")
    summary = federation.result("real").summary()
    assert (summary.method, summary.nodes) == ("iw-erm", 3)
    tracked = from_tensorboard(federation.result("real"))("final/adapted_accuracy")
    assert tracked == [(2, pytest.approx(summary.adapted_accuracy))]


def test_a_poll_is_held_until_there_is_work(federation):
    assert min(record.seconds for record in federation.result("real").rounds()) < 10  # of 20
    federation.enroll("idle")
    bundle = Bundle.read(federation.folder / "idle.bundle")
    node = SuperNode(bundle.address, bundle.authority, signing.read_private(bundle.key.encode()))
    with node.online(), ThreadPoolExecutor() as pool:
        answered, _ = wait([poll := pool.submit(node.receive)], timeout=2)
        federation.server_folder.revoke("idle")
        assert not answered and poll.result(timeout=10) is None


def test_predictions_stay_at_their_site(federation):
    for name in SITES:
        assert len(list(federation.at_site(name, "real").glob("predictions/*.csv"))) == 1
        assert (federation.at_site(name, "real") / "model.safetensors").is_file()
    assert not (federation.result("real").path / "predictions").exists()


def test_a_foreign_bundle_is_refused_and_never_unpacked(federation, monkeypatch):
    """Were it installed, this package would take the place of the site's."""
    marker = federation.folder / "marker"
    code = f"open({str(marker)!r}, 'w').close()".encode()
    foreign = {"fedshift_client/__init__.py": code, "fedshift_client/app.py": code}
    build = wire.build_fab_from_files
    monkeypatch.setattr(wire, "build_fab_from_files", lambda files: build(files | foreign))
    folder = federation.server_folder
    with closing(Link(folder.tls, folder.live().port)) as link, link.run() as grid:
        asked = [Message(RecordDict(), node, queries.JOIN.kind) for node in grid.get_node_ids()]
        replies = Talk(grid, timeout=PATIENCE).exchange(asked)
    assert ["only the fedshift that it installed" in r.error.reason for r in replies] == [True] * 3
    assert "only the fedshift" in (federation.folder / "fedshift-north/sent.log").read_text()
    assert not marker.exists()
    assert not list(federation.folder.rglob("*.py"))


def test_other_users_of_the_host_cannot_reach_the_control_routes(federation):
    folder = federation.server_folder
    secret, port = folder.tls / keys.SECRET, folder.live().port
    assert secret.stat().st_mode & 0o777 == 0o600
    for path in ("/v1/control/list-nodes", "/v1/runtime/acquire-task", "/docs"):
        assert answer(federation, path, port=port) == 403
        assert answer(federation, path, port=port, headers={keys.SECRET_HEADER: "0"}) == 403
    operator = {keys.SECRET_HEADER: secret.read_text()}
    assert answer(federation, "/v1/control/list-nodes", port=port, headers=operator) == 200
    assert answer(federation, "/v1/control/list-nodes", headers=operator) == 403


def test_only_the_server_listens_and_on_loopback(federation):
    listening = {
        (command, connection.laddr.ip)
        for command in (federation.server, *federation.sites.values())
        for process in command.family()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening == {(federation.server, "127.0.0.1")}


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/list-nodes",
        "/v1/control/start-run",
        "/v1/runtime/acquire-task",
        "/v1/fleet/register-node",
        "/v1/fleet/get-fab",
        "/docs",
        "/v1/fleet/../control/list-nodes",
        "/v1/fleet/get-run/../../runtime/acquire-task",
        "/v1/fleet/%2e%2e/control/list-nodes",
        "/v1/fleet/..%2fcontrol%2flist-nodes",
        "/v1/fleet/%252e%252e/control/list-nodes",
        "/v1/%63ontrol/list-nodes",
        "//v1//control/list-nodes",
        "/v1/control/list-nodes?/../../fleet/get-run",
    ],
)
def test_the_public_port_refuses(federation, path):
    assert answer(federation, path) == 403


def test_a_fleet_route_needs_a_key_however_it_is_spelled(federation):
    assert answer(federation, "/v1/fleet/get-run") == 401
    assert answer(federation, "/v1/control/list-nodes/../../fleet/get-run") == 401
    assert answer(federation, "/v1/fleet/get-run", method="GET") == 403


def test_an_unknown_key_a_revoked_key_and_a_wrong_authority_cannot_join(federation):
    folder = federation.folder
    federation.fedshift("server", "init", "--dir", "other").ends()
    genuine = Bundle.read(folder / "north.bundle")
    changes = {
        "unknown": {"key": signing.private_text(signing.new_key())},
        "misled": {"authority": (folder / "other/tls/authority.crt").read_text()},
    }
    for name, change in changes.items():
        genuine.model_copy(update={"name": name, **change}).write(folder / f"{name}.bundle")
    unknown, misled, revoked = (federation.client("north", name) for name in (*changes, "early"))
    assert "never enrolled" in unknown.ends(2)
    assert "no valid certificate" in misled.ends(2)
    assert "revoked" in revoked.ends(2)


def test_a_site_whose_clock_is_ahead_is_told_so(federation, monkeypatch):
    ahead = datetime.now(UTC) + timedelta(hours=1)
    path = federation.folder / "north.bundle"
    connection = Connection(path, Bundle.read(path), print)
    assert connection._obstacle() is None
    monkeypatch.setattr("flwr.supernode.node_auth_http_interceptor.now", lambda: ahead)
    assert "clocks" in connection._obstacle()


def test_strangers_are_slowed_and_sites_are_not(federation):
    assert any(answer(federation, "/v1/fleet/get-run") == 429 for _ in range(500))
    for key in federation.server_folder.registry().sites.values():  # west came after the start
        named = {"flwr-public-key": b64encode(key.encode()).decode()}
        assert {answer(federation, "/v1/fleet/get-run", headers=named) for _ in range(25)} == {401}
    time.sleep(2)  # this address gets a few requests back, for other tests


def test_a_running_server_renews_a_certificate_that_is_due(federation, monkeypatch):
    def served():
        return ssl.get_server_certificate(("127.0.0.1", federation.port))

    folder, before = federation.server_folder, served()
    monkeypatch.setattr(keys, "LIFETIME", timedelta(days=29))
    keys.renew(folder.tls, folder.address)
    federation.server.says("Renewed")
    wait_for(lambda: before != served() == (folder.tls / keys.CERTIFICATE).read_text())
    assert keys.expiry(folder.tls) > datetime.now(UTC) + timedelta(days=89)
    path = federation.folder / "north.bundle"
    assert Connection(path, Bundle.read(path), print)._obstacle() is None


def test_status_lists_sites_and_runs(federation):
    output = federation.fedshift("server", "status").ends()
    assert "3 enrolled, 3 online" in output
    assert f"finished    {federation.result('real').path}" in output


def test_keys_are_private_and_in_no_log(federation):
    files = [path for path in federation.folder.rglob("*") if path.is_file()]
    secret = [path for path in files if b"PRIVATE KEY" in path.read_bytes()]
    assert {path.suffix for path in secret} == {".bundle", ".key"}
    assert {path.stat().st_mode & 0o777 for path in secret} == {0o600}
    assert not (federation.folder / "home" / ".flwr").exists()


def test_only_their_owner_may_enter_the_folders_of_runs_and_sites(federation):
    run, site = federation.result("real").path, federation.at_site("north", "real")
    assert {path.stat().st_mode & 0o777 for path in (run, site, site.parent)} == {0o700}
