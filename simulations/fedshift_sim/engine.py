"""Runs simulations, one after another, on workers that are started once."""

import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from fedshift.data.checks.fingerprint import fingerprints
from fedshift.data.deal.partition_files import partition_json
from fedshift.data.sites import Site
from fedshift.data.sources import holds_sites, load_sites
from fedshift.runs.folder import RunFolder
from fedshift.runs.records import Listener, Summary
from fedshift.runs.resuming import check_data
from fedshift.runs.store import FolderStore
from fedshift.settings import Settings
from fedshift.support import plugins
from fedshift.support.offline import switch_off_telemetry
from fedshift_sim.machine import importing, is_brief, local_slots, may_fork, needs_ray
from fedshift_sim.reporter import Reporter

if TYPE_CHECKING:
    from fedshift_sim.grid import Pool
    from fedshift_sim.pools.actors import ActorPool


class Engine(ExitStack):
    """`machine` says where to run. Flower and Ray are imported only once the data have loaded."""

    def __init__(self, machine: Settings, own_process: bool = False) -> None:
        super().__init__()
        switch_off_telemetry()
        self.machine, self.forks = machine, may_fork(machine, own_process)
        self._actors: ActorPool | None = None
        self._loaded: tuple[Settings, list[Site]] | None = None
        self._started: float | None = time.monotonic()
        reports = self.forks and machine.report
        self._report = self.enter_context(closing(Reporter())).write if reports else None

    def sites(self, settings: Settings) -> list[Site]:
        if self._loaded is None or self._loaded[0] != settings:
            self._loaded = settings, load_sites(settings)
        return self._loaded[1]

    def run(self, folder: RunFolder, listener: Listener | None = None) -> Summary:
        """Run the folder's settings, or go on from its checkpoint."""
        started, self._started = self._started or time.monotonic(), None
        with folder.locked():
            settings = folder.settings()
            sites = self.sites(settings)
            data = fingerprints(sites)
            check_data(folder, data, settings.dataset)
            with importing():
                pool = self._pool(settings, sites)
            pool.load(sites, plugins.code_of(settings))

            if not holds_sites(settings):
                folder.write_partition(partition_json(sites, settings.validation))

            from fedshift_server.coordinator import Coordinator
            from fedshift_server.roster import Roster
            from fedshift_sim.grid import PoolGrid

            grid = PoolGrid(pool, [site.name for site in sites], FolderStore(folder.path))
            parts = grid, folder, listener, Roster(data), started
            if sites[0].periods is None:
                coordinator = Coordinator(*parts)
            else:
                from fedshift_sim.following import Following

                coordinator = Following(*parts)
                coordinator.sites = sites
            return coordinator.run(self._report)

    def _pool(self, settings: Settings, sites: list[Site]) -> "Pool":
        machine = self.machine
        free = machine.workers is None and not needs_ray(machine)
        if free and self.forks:
            from fedshift_sim.pools.forks import ForkPool

            size = min(len(sites), settings.nodes_per_round, local_slots(machine))
            return self.enter_context(closing(ForkPool(size)))
        if machine.workers == 0 or (free and is_brief(settings, sites)):
            from fedshift_sim.grid import InProcessPool

            return InProcessPool()
        return self._actor_pool(len(sites))

    def _actor_pool(self, nodes: int) -> "Pool":
        from fedshift_sim.pools import cluster
        from fedshift_sim.pools.actors import ActorPool

        if self._actors is None:
            self.enter_context(cluster.connected(self.machine))
        placement = cluster.place(self.machine, nodes, *cluster.resources(self.machine))
        if self._actors is None or self._actors.placement != placement:
            if self._actors:
                self._actors.close()
            self._actors = self.enter_context(closing(ActorPool(placement)))
        return self._actors
