"""FedProx (Li et al., 2020): FedAvg whose nodes add (μ/2)·‖w − w_shared‖² to their loss."""

from typing import Any

from fedshift.protocol import Config
from fedshift_server.federation import Member
from fedshift_server.strategies.fedavg import FedAvg


class FedProx(FedAvg):
    """Sends `mu` as `proximal-mu`. The other arguments are FedAvg's."""

    _settings = ("mu",)

    def __init__(self, *, mu: float = 0.01, **options: Any) -> None:
        super().__init__(**options)
        self._mu = mu

    def _instruction(self, member: Member) -> Config:
        return {"proximal-mu": self._mu}
