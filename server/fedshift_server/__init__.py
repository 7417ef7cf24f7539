"""What runs at the coordinator. The Flower ServerApp is `fedshift_server.app:app`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedshift_server.strategies import IWERM, Balanced, FedAvg, FedBN, FedProx, Scaffold

__all__ = ["IWERM", "Balanced", "FedAvg", "FedBN", "FedProx", "Scaffold"]


def __getattr__(name: str) -> Any:
    """Import Flower only when a strategy is asked for, so that `--help` stays quick."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fedshift_server import strategies

    return getattr(strategies, name)
