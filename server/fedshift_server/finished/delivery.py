"""Handing a finished run's model to sites that were away at its end. They send nothing back."""

from collections.abc import Callable, Mapping

from flwr.serverapp import Grid

from fedshift import protocol, queries
from fedshift.protocol import FinishRequest, Plan
from fedshift.runs.card import read_card
from fedshift.runs.checkpoint import Checkpoint, read_arrays
from fedshift.runs.folder import CHECKPOINT, MODEL, RunFolder
from fedshift.runs.store import Kept
from fedshift.shift.rule import Rule
from fedshift_server.federation import Federation, Member


def plan_of(run: RunFolder) -> Plan:
    name = Checkpoint.read(run.path / CHECKPOINT).progress.run
    return Plan(settings=run.settings(), run=name, data_schema=read_card(run.path).data_schema)


def absentees(run: RunFolder) -> set[str]:
    """Those who took part in a finished run, and did not answer its last message."""
    return Checkpoint.read(run.path / CHECKPOINT).progress.nodes.keys() - run.nodes().names


def deliver(
    grid: Grid, run: RunFolder, sites: Mapping[int, str], warn: Callable[[str], None]
) -> list[str]:
    """`sites` are named by Flower id. Returns those that now have their answer."""
    plan, saved = plan_of(run), Checkpoint.read(run.path / CHECKPOINT)
    card, progress = read_card(run.path), saved.progress
    request = FinishRequest(
        round=progress.round,
        trained_prior=card.trained_prior,
        rule=Rule(**{name: getattr(card, name) for name in Rule.model_fields}),
        tallied=run.scores().classes,
        pooled_mix=card.pooled_mix or [],
    )
    federation = Federation(grid, plan.settings.round_timeout, warn=warn)
    federation.announce(plan)
    kept = {}
    for node_id, name in sorted(sites.items(), key=lambda site: site[1]):
        trained = progress.accepted.get(name, 0)
        last = progress.round + 1 if name in progress.concluded else trained
        kept[Member(name, node_id)] = protocol.kept_config(Kept(last, trained))
    final, _ = read_arrays(run.path / MODEL)  # a method's last step comes after the checkpoint
    records = {"arrays": protocol.to_record({name: final[name] for name in saved.model})}
    total = federation.put(queries.DELIVER, request, list(kept), records, kept, required=False)
    return [member.name for member in total.senders]
