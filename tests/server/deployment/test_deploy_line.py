"""A real server, against a download that breaks off and against Flower's own SuperNode."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from deployment import Federation
from fedshift import queries
from fedshift.deployment import signing
from fedshift.deployment.bundle import Bundle
from fedshift.deployment.processes import free_port
from fedshift_client.site.supernode import SuperNode
from fedshift_server.deployment.link import Link
from tiny import offline_environment, wait_until


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("line"), ("north", "south")) as federation:
        federation.enroll(*federation.names)
        federation.serve()
        yield federation


def test_a_message_whose_download_breaks_off_comes_again_and_only_once(federation):
    bundle, folder = Bundle.read(federation.folder / "north.bundle"), federation.server_folder
    node = SuperNode(bundle.address, bundle.authority, signing.read_private(bundle.key.encode()))
    pull, lost = node._fleet.PullMessages, []

    def breaking(request):
        pulled = pull(request)
        if pulled.messages_list and len(lost) < 2:
            lost.append(pulled)
            raise httpx.ReadError("cut off")
        return pulled

    node._fleet.PullMessages = breaking
    link = Link(folder.tls, folder.live().port)
    with node.online(), closing(link), link.run() as grid:
        contents = (RecordDict({"config": ConfigRecord({"n": n})}) for n in (1, 2))
        grid.push_messages(Message(each, node.node_id, queries.JOIN.kind) for each in contents)
        assert [node.receive().content["config"]["n"] for _ in range(2)] == [1, 2]
    assert len(lost) == 2


def test_a_stock_supernode_is_refused_and_both_sides_are_told_why(federation, tmp_path):
    bundle = Bundle.read(federation.folder / "south.bundle")
    (tmp_path / "ca.crt").write_text(bundle.authority)
    (tmp_path / "site.key").write_text(bundle.key)
    command = [
        Path(sys.executable).with_name("flower-supernode"),
        f"--superlink={bundle.address}",
        "--root-certificates=ca.crt",
        "--auth-supernode-private-key=site.key",
        "--isolation=process",
        "--host=127.0.0.1",
        f"--port={free_port()}",
    ]
    log, environment = tmp_path / "log", offline_environment(tmp_path / "home")
    with (
        log.open("wb") as out,
        subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=out, stderr=out) as stock,
    ):
        try:
            wait_until(lambda: "fedshift client start" in log.read_text(), 40)
        finally:
            stock.kill()
    federation.server.says("Refused south. A stock flower-supernode cannot join")
