"""Staying connected, against a made-up server: what a site says, shows and keeps."""

from contextlib import contextmanager

import httpx
import pytest

from fedshift.deployment.bundle import Address, Bundle
from fedshift_client.site import connection
from fedshift_server.deployment.folder import ServerFolder


def test_each_change_is_said_once_and_the_key_is_copied_to_no_file(tmp_path, monkeypatch):
    path, flag, said = tmp_path / "a.bundle", tmp_path / "work/connected", []
    ServerFolder.create(tmp_path / "server", Address("localhost", 1)).enroll("a", path)
    flag.parent.mkdir()
    flag.touch()  # as a crash leaves it
    site = connection.Connection(path, Bundle.read(path), said.append)
    obstacles, admissions = iter(["no answer"] * 2), iter([False, False, True, True, True])
    endings = iter([httpx.ReadError("cut off"), httpx.ReadError("cut off"), KeyboardInterrupt()])

    @contextmanager
    def online():
        assert not flag.exists()
        yield next(admissions)

    def take_part(node_config, once):
        assert "PRIVATE KEY" in node_config["key"] and list(flag.parent.iterdir()) == [flag]
        raise next(endings)

    monkeypatch.setattr(connection, "RETRY_SECONDS", 0)
    monkeypatch.setattr(connection.worker, "prepare", lambda: None)
    site._obstacle, site._take_part = lambda: next(obstacles, None), take_part
    site._node.online = online
    with pytest.raises(KeyboardInterrupt):
        site.keep(flag, {})
    first_words = [line.split()[0] for line in said[2:]]
    assert first_words == ["Waiting", "Not", *["Connected.", "The"] * 2, "Connected."]
    assert not flag.exists()
