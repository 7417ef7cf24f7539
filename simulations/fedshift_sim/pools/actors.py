"""Workers as long-lived Ray actors."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pickle import PicklingError
from typing import Any

import ray
from flwr.app import ArrayRecord
from ray.exceptions import ActorUnschedulableError, OutOfMemoryError, RayActorError, RayTaskError

from fedshift.data.sites import Site
from fedshift.errors import InputError, RunError
from fedshift.support.plugins import Objects
from fedshift_sim.pools.cluster import MOST_BYTES_IN_A_CALL, Placement
from fedshift_sim.pools.remote import Pending, WorkerDiedError, answered
from fedshift_sim.worker import Answer, Call, Worker

START_SECONDS, PATIENCE_SECONDS = 600, 2
DEATHS = (RayActorError, ActorUnschedulableError, OutOfMemoryError)


class ActorPool:
    def __init__(self, placement: Placement) -> None:
        self.placement, self.size = placement, placement.actors
        self._remote: Any = ray.remote(Worker).options(
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
            scheduling_strategy="SPREAD",
            enable_task_events=False,
        )
        self.actors: list[Any] = [self._remote.remote() for _ in range(self.size)]
        self._machines = _machines()
        self._load_arguments: tuple[Any, ...] = ()
        self._loading: list[Any] = []

    def load(self, sites: Sequence[Site], code: Objects) -> None:
        """One copy in each machine's object store serves all of its actors."""
        try:
            sent = ray.put(code)
        except (TypeError, PicklingError, RuntimeError) as error:
            raise InputError(
                f"Ray cannot send {', '.join(code)} to its workers ({error.__cause__ or error}). "
                "Keep open files, locks and connections out of what it refers to, or set workers=0."
            ) from None
        self._load_arguments = ray.put(sites), sent
        self._loading = [actor.load.remote(*self._load_arguments) for actor in self.actors]

    def close(self) -> None:
        for actor in self.actors:
            ray.kill(actor)
        self.actors, self._load_arguments = [], ()  # which frees the rows in the object store

    def answer(self, calls: dict[int, Call], arrays: dict[str, ArrayRecord]) -> list[Answer]:
        size = len(calls) * sum(record.count_bytes() for record in arrays.values())
        shared = arrays if size < MOST_BYTES_IN_A_CALL else ray.put(arrays)
        return answered(calls, partial(self._send, shared), self._replace)

    def _send(self, arrays: object, worker: int, call: Call) -> Pending:
        self._await_loading()
        return partial(_receive, self.actors[worker].answer.remote(call, arrays))

    def _replace(self, worker: int) -> None:
        """If a machine was lost there may be no room. Then a survivor takes this share too."""
        dead, fresh = self.actors[worker], self._remote.remote()
        ray.kill(dead)
        loading = fresh.load.remote(*self._load_arguments)
        for _ in range(START_SECONDS // PATIENCE_SECONDS):
            if ray.wait([loading], timeout=PATIENCE_SECONDS)[0]:
                break
            if self._machines - _machines() and (survivor := self._least_busy(dead)):
                ray.kill(fresh)
                self.actors[worker] = survivor
                return
        else:
            raise self._no_room()
        self.actors[worker], self._loading = fresh, [loading]

    def _least_busy(self, dead: Any) -> Any:
        """Of the other actors that answer."""
        for actor in sorted(set(self.actors) - {dead}, key=self.actors.count):
            with suppress(*DEATHS):
                ray.get(actor.__ray_ready__.remote())
                return actor
        return None

    def _await_loading(self) -> None:
        loading, self._loading = self._loading, []
        if loading and ray.wait(loading, num_returns=len(loading), timeout=START_SECONDS)[1]:
            raise self._no_room()
        for loaded in loading:
            try:
                ray.get(loaded)
            except RayTaskError as error:
                raise InputError(
                    f"A worker cannot load the run ({str(error).strip().splitlines()[-1]}). The "
                    "modules that your code uses must be installed or lie in the working folder, "
                    "on every machine that takes part."
                ) from None
            except DEATHS:
                continue  # its next call fails too, and has it replaced

    def _no_room(self) -> RunError:
        return RunError(
            f"Ray found no room for {self.size} workers in {START_SECONDS} s. "
            "Lower --workers, or free the cluster."
        )


def _receive(pending: "ray.ObjectRef[Answer]") -> Answer:
    try:
        return ray.get(pending)
    except DEATHS as error:
        raise WorkerDiedError(str(error).strip().splitlines()[-1]) from None


def _machines() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]
