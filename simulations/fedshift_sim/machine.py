"""What this machine offers, and whether a run repays the seconds that Ray takes to start."""

import ctypes
import gc
import math
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from fedshift.data.sites import Site
from fedshift.runs.usual import are_pictures
from fedshift.settings import Settings

# glibc would hand a step's activations back to the system, and fault them in again in the next.
MMAP_THRESHOLD, TRIM_THRESHOLD = 2**25, 2**27
M_MMAP_THRESHOLD, M_TRIM_THRESHOLD = -3, -1
TINY = 1_000_000  # feature values
# With any of these changed, even tiny data can make a long run.
WORK = {
    "model", "encoder", "text", "nodes_per_round", "rounds", "local_steps", "local_epochs",
    "batch_size", "predictor", "olsa_steps",
}  # fmt: skip


def keep_memory() -> None:
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD)
        mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD)


@contextmanager
def importing() -> Iterator[None]:
    """What imports make lives on, so collecting garbage meanwhile only costs time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def local_slots(machine: Settings) -> int:
    from joblib import cpu_count

    return int(machine.workers or cpu_count() // machine.threads)


def has_gpu(machine: Settings) -> bool:
    """PyTorch takes seconds to import, so it is asked only where a GPU's driver is installed."""
    if machine.device != "auto":
        return machine.device == "cuda"
    if not any(map(shutil.which, ("nvidia-smi", "rocm-smi"))):
        return False
    from fedshift.models.flat import cuda_works

    return cuda_works()


def ray_is_running() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized())


def needs_ray(machine: Settings) -> bool:
    """For a cluster, for GPUs, and for a number of actors that the user gave."""
    return bool(machine.workers or machine.ray_address) or ray_is_running() or has_gpu(machine)


def is_brief(settings: Settings, sites: Sequence[Site]) -> bool:
    """Whether one process ends the run sooner than Ray would start."""
    usual = settings.model_dump(include=WORK) == Settings().model_dump(include=WORK)
    return usual and feature_values(sites) <= TINY and not any(map(_has_pictures, sites))


def feature_values(sites: Sequence[Site]) -> int:
    return sum((len(site.train) + len(site.test)) * math.prod(_shape(site)) for site in sites)


def _shape(site: Site) -> tuple[int, ...]:
    pool = site.train.pool
    return (len(pool.columns),) if hasattr(pool, "columns") else pool.shape[1:]


def _has_pictures(site: Site) -> bool:
    return are_pictures(_shape(site))
