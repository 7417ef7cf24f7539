"""The defaults that follow from the data. docs/results.md gives their tuning."""

from typing import Any

from fedshift.data.scenarios import default_skew
from fedshift.methods import find_method
from fedshift.settings import Settings

MIRROR_SYMMETRIC = ("fashion-mnist", "cifar10", "cifar100")
MANY_ROWS = 5000


def are_pictures(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and min(shape[1:]) >= 16


def usual_defaults(
    settings: Settings, shape: tuple[int, ...], nodes: int, rows: int
) -> dict[str, Any]:
    """Before the method has its say."""
    pictures = are_pictures(shape)
    rounds, local_steps, augment = 30, 10, "none"
    if pictures:
        rounds, local_steps = (40, 20) if nodes <= 10 else (70, 10)
        augment = "shift-flip" if settings.dataset in MIRROR_SYMMETRIC else "shift"
    elif rows >= MANY_ROWS and settings.safeguards is not False:
        rounds, local_steps = min(max(rows // 200, 30), 100), 20
    safeguards = settings.safeguards
    return {
        "nodes": nodes,
        "skew": default_skew(settings.dataset),
        "safeguards": settings.predictor != "local" if safeguards is None else safeguards,
        "adapt": "prior" if find_method(settings.method).estimates_shift else "none",
        "model": "cnn" if pictures else "mlp",
        "augment": augment,
        "rounds": rounds,
        "local_steps": local_steps,
        "lr": 0.1,
        "momentum": 0.9,
        "weight_decay": 5e-4,
        "server_lr": 1e-3 if settings.server_optimizer == "adam" else 1.0,
        "predictor_steps": min(300, max(100, round(rows / nodes / 4))),
    }
