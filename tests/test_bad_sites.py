"""The coordinator of a deployment, with one of five sites misbehaving."""

import json

import numpy as np
import pytest
from flwr.app import Array

from fedshift import protocol
from fedshift.runs.folder import RunFolder
from fedshift.runs.store import FolderStore
from fedshift.settings import Settings
from fedshift_server.coordinator import Coordinator
from fedshift_sim.grid import InProcessPool, PoolGrid
from tiny import model_of, site

SITES = [site(name, (40, 30, 20), (10, 10, 40)) for name in "abcd"]
SITES.append(site("e", (40, 30, 20), (60, 0, 0)))


def deployed(tmp_path, spoil=lambda kind, content: None, enrolled=None, **settings):
    class Grid(PoolGrid):
        def _deliver(self, messages):
            for message in messages:  # one at a time, as real sites reply
                (reply,) = super()._deliver([message])
                if self.names[message.metadata.dst_node_id] == "e":
                    spoil(message.metadata.message_type, reply.content)
                yield reply

    folder, pool = RunFolder(tmp_path), InProcessPool()
    quick = {"rounds": 3, "predictor_steps": 50, "report": False, "quorum": 0.5}
    folder.create(Settings(model="mlp-bn", **quick | settings))
    pool.load(SITES)
    grid = Grid(pool, [s.name for s in SITES], FolderStore(tmp_path))
    names = enrolled or (lambda names, folder: names)
    Coordinator(grid, folder, enrolled=lambda: names(grid.names, folder)).run()
    return folder


def array(name, change):
    def spoil(kind, content):
        if kind == protocol.TRAIN:
            content["arrays"][name] = change(content["arrays"][name])

    return spoil


def body(message_type, **values):
    def spoil(kind, content):
        if kind == message_type:
            content["config"]["body"] = json.dumps(json.loads(content["config"]["body"]) | values)

    return spoil


@pytest.mark.parametrize(
    "spoil",
    [
        array("1.weight", lambda a: Array(a.numpy() * 1e8)),
        array("2.running_var", lambda a: Array(-a.numpy())),
        array("1.bias", lambda a: Array(a.dtype, a.shape, a.stype, b"PK\x03\x04" + a.data)),
        body(protocol.CALIBRATE, hessian=np.full((4, 4), 1e30).tolist()),
        body(protocol.FINISH, accuracy=500),
    ],
)
def test_a_bad_reply_is_dropped_and_named(tmp_path, spoil):
    folder = deployed(tmp_path, spoil)
    assert list(folder.summary().dropped) == ["e"] and 0.8 < folder.summary().accuracy <= 1
    assert any(event.text.startswith("Left out e in") for event in folder.events())
    assert all(np.isfinite(weights).all() for weights in model_of(folder).values())


def test_a_revoked_site_counts_for_neither_quorum_nor_target(tmp_path):
    def enrolled(names, folder):
        return {key: name for key, name in names.items() if name != "e" or not folder.rounds()}

    folder = deployed(tmp_path, enrolled=enrolled, quorum=1.0, estimator="oracle")
    assert [record.nodes for record in folder.rounds()] == [5, 4, 4]
    trained_for = json.loads((tmp_path / "model.json").read_text())["trained_prior"]
    np.testing.assert_allclose(trained_for, [1 / 6, 1 / 6, 4 / 6])
