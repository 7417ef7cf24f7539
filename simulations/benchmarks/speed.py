"""The same FedAvg work on fedshift, Flower's simulation runtime, pfl and bare PyTorch.

Each contestant is a fresh command on two processes, and one stopwatch times them all: the moments
at which they add a line to a file, once a round. They take turns, and a ratio is the median of
those within a turn. Needs Linux, the `dev` extra and pfl.
"""

import math
import os
import statistics
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import click
import tomli_w
from measure import Measurement, level_the_field, measure, measure_simulation, paired_ratio
from torch.nn.modules.module import register_module_forward_pre_hook
from work import BATCH_SIZE, PROCESSES, StepCounter, Work

from fedshift.deployment.processes import LOOPBACK, free_port
from fedshift.report.table import Table
from fedshift.runs.folder import RunFolder
from fedshift.settings import Settings
from fedshift.support.offline import QUIET, switch_off_telemetry
from fedshift_sim.cluster import KEEP_MEMORY

HERE = Path(__file__).resolve().parent
# NODES,MODEL,LOCAL_STEPS: rounds, and rounds for Flower's runtime, whose rounds take longer.
ROWS = {
    "5,lenet,1": (80, 12),
    "100,lenet,1": (8, 4),
    "200,mlp,1": (14, 3),
    "100,lenet,10": (3, 3),
}
PEERS = {"pfl": "pfl", "flower": "Flower", "ray": "fedshift on Ray", "bare": "Bare steps"}
USUAL_PEERS = ("pfl", "flower")
Seconds = dict[str, dict[str, list[float]]]  # by row and contestant, for each turn
FLOWER_APP = {
    "project": {"name": "benchmark", "version": "1.0.0", "dependencies": []},
    "tool": {
        "flwr": {
            "app": {
                "publisher": "fedshift",
                "components": {
                    "serverapp": "peer_flower:server",
                    "clientapp": "peer_flower:client",
                },
            }
        }
    },
}


@dataclass(frozen=True)
class Result:
    timing: Measurement
    counts: tuple[float, float]  # steps and rows in a round


def run_fedshift(work: Work, **changes: object) -> Result:
    """Its first rounds must give the losses of the plain loop, whose steps were counted."""
    timed = RunFolder(Path(work.folder, "timed"))
    timing = measure_simulation(work.settings() | changes, timed.path, False, work.rounds)
    losses, counts = plain_loop(replace(work, rounds=0, folder=""))
    pairs = zip(timed.rounds(), losses, strict=False)
    same = all(math.isclose(record.loss, loss, rel_tol=1e-5) for record, loss in pairs)
    if not same or [r.nodes for r in timed.rounds()] != [work.nodes] * work.rounds:
        raise click.ClickException("fedshift's timed run did other work than its counted one.")
    return Result(timing, counts)


@cache
def plain_loop(work: Work) -> tuple[list[float], tuple[float, float]]:
    """In this process, node by node. Only a second round's loss shows what a fused step did."""
    from fedshift_sim import simulate

    rounds, counter = 2 if work.local_steps == 1 else 1, StepCounter()
    plain = {"rounds": rounds, "workers": 0, "stack": 1, "report": False}
    with tempfile.TemporaryDirectory() as out, register_module_forward_pre_hook(counter):
        losses = simulate(out=out, **work.settings() | plain).history["loss"].tolist()
    return losses, (counter.steps / rounds, counter.rows / rounds)


def run_flower(work: Work) -> Result:
    """`flwr run` with the state in memory, an actor a core, and the actors' logs off."""
    home = Path(work.folder)
    (home / "app").mkdir()
    (home / "app" / "pyproject.toml").write_text(tomli_w.dumps(FLOWER_APP))
    (home / "config.toml").write_text('[superlink.local]\naddress = ":local-in-memory:"\n')
    # Without this file in its home, Ray asks cloud metadata addresses when it starts.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    environment = {
        **QUIET,
        "HOME": str(home),
        "FLWR_HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on the loopback address
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
        "FLWR_LOCAL_CONTROL_API_PORT": str(free_port()),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
        "PYTHONPATH": str(HERE),
        "no_proxy": LOOPBACK,
    }
    federation = (
        f"num-supernodes={work.nodes} client-resources-num-cpus=1 "
        f"init-args-num-cpus={PROCESSES} init-args-log-to-driver=false"
    )
    command = ["flwr", "run", str(home / "app"), "local", "--stream"]
    return run_peer(work, [[*command, "--federation-config", federation]], environment)


def run_pfl(work: Work, installed_in: Path | None) -> Result:
    environment = {
        "PFL_WORKER_ADDRESSES": ",".join(f"{LOOPBACK}:{free_port()}" for _ in range(PROCESSES)),
        "PFL_PYTORCH_DEVICE": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    if installed_in:
        environment["PYTHONPATH"] = str(installed_in)
    command = [sys.executable, str(HERE / "peer_pfl.py")]
    ranks = [["env", f"PFL_WORKER_RANK={rank}", *command] for rank in range(PROCESSES)]
    return run_peer(work, ranks, environment)


def run_bare(work: Work) -> Result:
    return run_peer(work, [[sys.executable, str(HERE / "peer_bare.py")]], {})


def run_peer(work: Work, commands: list[list[str]], environment: dict[str, str]) -> Result:
    variables = KEEP_MEMORY | work.environment() | environment
    timing = measure(*commands, rounds_file=work.rounds_file, environment=variables, memory=False)
    return Result(timing, work.counts())


def check_counts(name: str, work: Work, result: Result) -> None:
    steps = work.nodes * work.local_steps
    if result.counts != (steps, steps * BATCH_SIZE):
        raise click.ClickException(
            f"{name} took {result.counts[0]:g} steps on {result.counts[1]:g} rows a round, "
            f"not {steps} on {steps * BATCH_SIZE}."
        )


def table(title: str, seconds: Seconds, digits: int) -> Table:
    """Each contestant's median, and each peer's median multiple of fedshift's in the same turn."""
    names = list(next(iter(seconds.values())))
    rows = [
        [
            row.replace(",", ", "),
            *(f"{statistics.median(times[name]):.{digits}f}" for name in names),
            *(f"{paired_ratio(times[name], times['fedshift']):.2f}×" for name in names[1:]),
        ]
        for row, times in seconds.items()
    ]
    ratios = [f"{name} ÷ fedshift" for name in names[1:]]
    return Table(["Nodes, model, local steps", *names, *ratios], rows, title)


@click.command(help=__doc__)
@click.option("--data-dir", default=Settings().data_dir, help="Where Fashion-MNIST lies.")
@click.option("--row", "rows", multiple=True, type=click.Choice(list(ROWS)), help="Default: all.")
@click.option("--peer", "peers", multiple=True, type=click.Choice(list(PEERS)), default=USUAL_PEERS)
@click.option("--rounds", type=click.IntRange(2), help="Rounds for every row and contestant.")
@click.option("--repeats", type=click.IntRange(1), default=5, help="Most turns.")
@click.option("--minutes", default=12.0, help="No further turn begins that would end after these.")
@click.option(
    "--pfl-dir",
    type=click.Path(exists=True, resolve_path=True, path_type=Path),
    help="Where `pip install --target` put pfl, to keep its pins out of this environment.",
)
def main(
    data_dir: str,
    rows: tuple[str, ...],
    peers: tuple[str, ...],
    rounds: int | None,
    repeats: int,
    minutes: float,
    pfl_dir: Path | None,
) -> None:
    switch_off_telemetry()
    if "pfl" in peers and not (pfl_dir or find_spec("pfl")):
        raise click.UsageError("pfl is not installed. Install it, or name other peers with --peer.")
    level_the_field()
    runners = {
        "flower": run_flower,
        "pfl": partial(run_pfl, installed_in=pfl_dir),
        "ray": partial(run_fedshift, workers=PROCESSES),
        "bare": run_bare,
    }
    # pfl, the nearest rival, runs right after fedshift.
    contestants = {"fedshift": run_fedshift} | {PEERS[p]: runners[p] for p in PEERS if p in peers}
    per_round: Seconds = defaultdict(lambda: defaultdict(list))
    first_round: Seconds = defaultdict(lambda: defaultdict(list))
    data, deadline = str(Path(data_dir).expanduser().resolve()), time.monotonic() + 60 * minutes
    for turn in range(1, repeats + 1):
        spent = 0.0
        for row, (name, run) in product(rows or ROWS, contestants.items()):
            nodes, model, steps = row.split(",")
            with tempfile.TemporaryDirectory() as folder:
                count = rounds or ROWS[row][run is run_flower]
                work = Work(int(nodes), model, int(steps), count, data, folder)
                result = run(work)
            check_counts(name, work, result)
            timing = result.timing
            spent += timing.seconds
            per_round[row][name].append(timing.seconds_per_round)
            first_round[row][name].append(timing.seconds_to_first_round)
            click.echo(
                f"Turn {turn}, {row}, {name}: {timing.seconds_per_round:.4f} s a round, "
                f"{timing.seconds_to_first_round:.1f} s to the first",
                err=True,
            )
        if time.monotonic() + spent > deadline:
            break
    click.echo(table(f"Seconds per round, over {turn} turns", per_round, 4).markdown())
    click.echo(table("Seconds from the command to the end of round 1", first_round, 1).markdown())


if __name__ == "__main__":
    main()
