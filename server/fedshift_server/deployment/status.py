"""`fedshift server status`: the server, its sites and its runs, as lines of text."""

from collections.abc import Iterator
from pathlib import Path

from fedshift.deployment import signing
from fedshift.deployment.processes import is_held
from fedshift.runs.folder import RunFolder
from fedshift_server.deployment import keys
from fedshift_server.deployment.folder import ServerFolder


def status_lines(folder: ServerFolder) -> Iterator[str]:
    registry, live = folder.registry(), folder.live()
    online: set[str] = set()
    if live:
        from fedshift_server.deployment.link import Link

        online = Link(folder.tls, live.port).online(live.nodes)
    yield f"Server at {folder.address}: {'running' if live else 'stopped'}"
    yield f"Fingerprint: {signing.authority_fingerprint(folder.authority())}"
    yield f"Certificate: valid until {keys.expiry(folder.tls):%Y-%m-%d}, and renewed by the server"
    yield f"\nSites: {len(registry.sites)} enrolled, {len(online)} online"
    width = max(map(len, registry.sites), default=0)
    for name, key in sorted(registry.sites.items()):
        state = "online" if name in online else "offline"
        yield f"  {state:<12}{name:<{width}}  {signing.fingerprint(key.encode())}"
        if name in registry.owed:
            yield f"{'':<14}has yet to get the model of {registry.owed[name]}"
    yield f"\nRuns: {len(registry.runs)}"
    for path in registry.runs:
        run = RunFolder(Path(path))
        running = path == registry.runs[-1] and is_held(folder.run_lock)
        yield f"  {_state(run, running):<12}{path}  (rounds done: {len(run.rounds())})"


def _state(run: RunFolder, running: bool) -> str:
    if run.finished:
        return "finished"
    if not run.started:
        return "removed"
    if running:
        return "running"
    return "failed" if [event.kind for event in run.events()][-1:] == ["failed"] else "interrupted"
