"""`fedshift server run` and `deliver`: one run with the sites of a running server."""

import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from fedshift.deployment.processes import exclusive, is_held
from fedshift.errors import InputError, RunError
from fedshift.runs.folder import CHECKPOINT, RunFolder
from fedshift.runs.records import Event
from fedshift.settings import suggestion
from fedshift.support.plugins import AT_SITES
from fedshift.support.spelling import listed
from fedshift.support.stamps import stamped
from fedshift_server.deployment.folder import PATIENCE_SECONDS, Live, ServerFolder
from fedshift_server.deployment.link import STOPPED, Link
from fedshift_server.finished import delivery

BUSY = "This server is busy with another run. Wait, or stop that."


@contextmanager
def turn(folder: ServerFolder) -> Iterator[Link]:
    """The running server, for one run at a time: a site works on one request at a time."""
    live = _serving(folder)
    with ExitStack() as stack:
        with _no_other_delivery(folder):
            stack.enter_context(exclusive(folder.run_lock, BUSY))
        yield Link(folder.tls, live.port)


def conduct(
    folder: ServerFolder, link: Link, run: RunFolder, listener: Callable[[Event], None]
) -> None:
    """Run or resume `run`. Returns once it is finished, and raises if it will not be."""
    run = RunFolder(run.path.resolve())
    folder.note_run(run.path)  # ahead of the slow import, or `status` calls the last run running
    from fedshift_server.coordinator import Coordinator
    from fedshift_server.roster import Enrolled

    def again() -> str:
        flags = shlex.join(["--dir", str(folder.path), "--resume", str(run.path)])
        start = "the last checkpoint" if (run.path / CHECKPOINT).is_file() else "the start"
        return f"To go on from {start}: fedshift server run {flags}"

    def tell(event: Event) -> None:
        if event.kind != "failed":  # that one is raised too
            listener(event)

    try:
        with run.locked(), link.run() as grid:
            Coordinator(grid, run, tell, Enrolled(lambda: enrolled(folder))).run()
    except RunError as error:
        raise RunError(f"{error}\n{again()}") from None
    except KeyboardInterrupt:
        if not run.finished:
            interrupted = RunError(f"The run was interrupted. {again()}")
            interrupted.exit_status = 130
            raise interrupted from None
    folder.note_end(run.path, run.nodes().names, delivery.absentees(run))


def hand_over(
    folder: ServerFolder, run: RunFolder, names: Collection[str], say: Callable[[str], None]
) -> None:
    """Give a finished run's model to `names`, or else to those that missed its end."""
    check_finished(run)
    run, live = RunFolder(run.path.resolve()), _serving(folder)
    known = set(live.nodes.values())
    for name in sorted(set(names) - known):
        raise InputError(f"No site called {name} is enrolled.{suggestion(name, known)}")
    if not (wanted := set(names) or delivery.absentees(run) & known):
        raise InputError("No enrolled site missed the end of this run. Name those to get it.")
    title = delivery.plan_of(run).run
    sites = {node_id: name for node_id, name in live.nodes.items() if name in wanted}
    with _no_other_delivery(folder):
        if is_held(folder.run_lock):
            raise InputError(BUSY)
        with Link(folder.tls, live.port).run() as grid:
            done = delivery.deliver(grid, run, sites, lambda text: say(stamped(text, title)))
    folder.note_delivery(run.path, done)
    for name in done:
        say(stamped(f"{name} has the model, and its own answer.", title))
    if missed := sorted(wanted - set(done)):
        raise RunError(f"The model of {run.path} did not reach {listed(missed)}.")


def check_finished(run: RunFolder, cure: str = "") -> None:
    if not run.finished or run.is_a_sites or run.settings().dataset != AT_SITES:
        raise InputError(f"{run.path} is not a finished run of `fedshift server run`.{cure}")


def enrolled(folder: ServerFolder) -> dict[int, str]:
    if not (live := folder.live()):
        raise RunError(STOPPED)
    return live.nodes


def _serving(folder: ServerFolder) -> Live:
    live = folder.live()
    if not live:
        raise InputError(f"{folder.path} is not serving. Start it with `fedshift server start`.")
    if not live.nodes:
        raise InputError("No site is enrolled. Add each with `fedshift server enroll NAME`.")
    return live


def _no_other_delivery(folder: ServerFolder) -> AbstractContextManager[None]:
    """The server starts deliveries by itself, so a command waits for one to end."""
    busy = "This server is handing a site an earlier run's model. Try again later."
    return exclusive(folder.delivery_lock, busy, PATIENCE_SECONDS)
