"""Each method's part at the node. A new method is one file and one line here."""

from fedshift_client.methods.fedavg import FedAvg
from fedshift_client.methods.fedbn import FedBN
from fedshift_client.methods.fedprox import FedProx
from fedshift_client.methods.iwerm import IWERM
from fedshift_client.methods.scaffold import Scaffold

METHODS: dict[str, type[FedAvg]] = {
    "fedavg": FedAvg,
    "iw-erm": IWERM,
    "balanced": IWERM,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "fedbn": FedBN,
}
