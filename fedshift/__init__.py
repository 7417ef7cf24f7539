"""Federated learning under label shift."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedshift.shift.prevalence import PriorEstimate, estimate_prior

__all__ = ["PriorEstimate", "estimate_prior"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that `import fedshift` and `--help` do not wait for NumPy.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fedshift.shift import prevalence

    return getattr(prevalence, name)
