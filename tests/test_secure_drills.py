"""--secure on real processes, with sites and the server killed in the middle of a sum."""

import pytest

from deployment import Federation, Gate
from fedshift.protocol import TRAIN
from fedshift.secure_protocol import DEAL, REVEAL

pytestmark = pytest.mark.drill

JOB = {"model": "gated_model:plain", "secure": True, "local_steps": 10, "calibration": "none"}


def kinds_sent(federation, name):
    lines = (federation.folder / f"fedshift-{name}" / "sent.log").read_text().splitlines()
    return {tuple(line.split()[3:5]) for line in lines}


def test_a_run_outlives_a_site_killed_at_each_step(tmp_path):
    with Federation(tmp_path, tuple("abcde")) as federation:
        federation.start(["--require-secure"])
        plan = {"e": (2, REVEAL), "d": (3, DEAL), "c": (4, TRAIN)}
        gates = {name: Gate(federation, name, "thin", *when) for name, when in plan.items()}
        run = federation.run("thin", method="fedavg", rounds=5, eval_every=0, quorum=0.3, **JOB)
        for name, gate in gates.items():
            gate.reached(run)
            federation.sites[name].crash()
        output = run.ends()
        assert "e did not help to unmask round 2" in output
        assert "Left out d in round 3" in output and "Left out c in round 4" in output
        rounds = federation.result("thin").rounds()
        assert [record.nodes for record in rounds] == [5, 5, 3, 2, 2]
        assert rounds[-1].loss < rounds[0].loss
        assert {how for kind, how in kinds_sent(federation, "a") if kind == TRAIN} == {"masked"}


def test_a_server_killed_while_it_unmasks_resumes_to_the_simulated_model(tmp_path):
    with Federation(tmp_path, tuple("abc")) as federation:
        federation.start(["--min-sites=3"])
        gate = Gate(federation, "b", "resumed", 2, REVEAL)
        run = federation.run("resumed", rounds=3, predictor_rounds=1, **JOB)
        gate.reached(run)
        federation.server.crash()
        run.ends(1)
        gate.open()
        federation.serve()
        assert "Resuming" in federation.fedshift("server", "run", "--resume", "resumed").ends()
        federation.assert_equals_simulation("resumed")
        assert (federation.at_site("a", "resumed") / "report.html").exists()
