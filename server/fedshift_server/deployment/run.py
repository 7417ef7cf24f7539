"""`fedshift server run`: one run with the sites of a running server."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import httpx

from fedshift.deployment.processes import exclusive
from fedshift.deployment.wire import app_bundle
from fedshift.errors import InputError, RunError
from fedshift.runs.folder import RunFolder
from fedshift.runs.records import Event
from fedshift_server.coordinator import Coordinator
from fedshift_server.deployment.folder import ServerFolder
from fedshift_server.deployment.link import Link

STOPPED = "The server stopped, or gave this run up. See that it is running."


@contextmanager
def turn(folder: ServerFolder) -> Iterator[Link]:
    """The running server, for one run at a time: a site works on one request at a time."""
    live = folder.live()
    if not live:
        raise InputError(f"{folder.path} is not serving. Start it with `fedshift server start`.")
    if not live.nodes:
        raise InputError("No site is enrolled. Add each with `fedshift server enroll NAME`.")
    with exclusive(folder.run_lock, "This server is busy with another run. Wait, or stop that."):
        yield Link(folder.tls, live.port)


def conduct(
    folder: ServerFolder, link: Link, run: RunFolder, listener: Callable[[Event], None]
) -> None:
    """Run or resume `run`. Returns once it is finished, and raises if it will not be."""
    run = RunFolder(run.path.resolve())
    folder.note_run(run.path)
    flags = shlex.join(["--dir", str(folder.path), "--resume", str(run.path)])
    again = f"To go on from the last checkpoint: fedshift server run {flags}"

    def tell(event: Event) -> None:
        if event.kind != "failed":  # that one is raised too
            listener(event)

    def enrolled() -> dict[int, str]:
        if not (live := folder.live()):
            raise RunError(STOPPED)
        return live.nodes

    try:
        with run.locked(), link.run(app_bundle()) as grid:
            Coordinator(grid, run, tell, enrolled).run()
    except httpx.HTTPError:
        raise RunError(f"{STOPPED} {again}") from None
    except RunError as error:
        raise RunError(f"{error}\n{again}") from None
    except KeyboardInterrupt:
        if not run.finished:
            interrupted = RunError(f"The run was interrupted. {again}")
            interrupted.exit_status = 130
            raise interrupted from None
