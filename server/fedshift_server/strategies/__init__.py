"""Each method's part at the server. A new method is one file and one line here."""

from fedshift_server.strategies.fedavg import FedAvg
from fedshift_server.strategies.fedbn import FedBN
from fedshift_server.strategies.fedprox import FedProx
from fedshift_server.strategies.iwerm import IWERM, Balanced
from fedshift_server.strategies.scaffold import Scaffold

__all__ = ["IWERM", "STRATEGIES", "Balanced", "FedAvg", "FedBN", "FedProx", "Scaffold"]

STRATEGIES: dict[str, type[FedAvg]] = {
    "fedavg": FedAvg,
    "iw-erm": IWERM,
    "balanced": Balanced,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "fedbn": FedBN,
}
