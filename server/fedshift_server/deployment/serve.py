"""`fedshift server start`: the SuperLink behind nginx, kept in step with the registry."""

import signal
import time
from base64 import b64encode
from collections.abc import Callable
from contextlib import ExitStack, closing

from fedshift.deployment.processes import child, exclusive, free_port
from fedshift.errors import RunError
from fedshift.support.files import write_atomically
from fedshift_server.deployment import gateway, keys
from fedshift_server.deployment.courier import Courier
from fedshift_server.deployment.folder import Live, ServerFolder
from fedshift_server.deployment.link import Link

POLL_SECONDS = 1


def serve(folder: ServerFolder, say: Callable[[str], None]) -> None:
    """Serve until interrupted, or until a child ends."""
    with ExitStack() as stack:
        stack.enter_context(exclusive(folder.server_lock, f"{folder.path} is already serving."))
        folder.live_file.unlink(missing_ok=True)
        stack.callback(folder.live_file.unlink, missing_ok=True)
        port = free_port()
        nginx = gateway.prepare(folder.work, folder.address, port)
        folder.renew()  # the address may have been edited
        keys.prepare_link(folder.tls)
        link = Link(folder.tls, port)

        log = stack.enter_context(folder.server_log.open("ab"))
        children = {"Flower's SuperLink": stack.enter_context(child(link.command(), log))}
        stack.callback(link.close)  # the SuperLink does not stop while a connection is open

        def pause() -> None:
            time.sleep(POLL_SECONDS)
            for name, process in children.items():
                if process.poll() is not None:
                    raise RunError(f"{name} ended, so the server stopped. See {folder.server_log}.")

        while not link.answers():
            pause()
        # Keys come first: a returning site that is told its key is unknown gives up.
        guests = GuestList(folder, link, say)
        guests.admit()
        children["nginx"] = stack.enter_context(child(nginx, log))
        while not (folder.work / gateway.PID_FILE).exists():
            pause()
        say(f"Serving at {folder.address}. Ctrl-C stops the server.")
        loaded = _read_by_nginx(folder)
        courier = stack.enter_context(closing(Courier(folder)))
        while True:
            guests.admit()
            courier.step(guests.announce())
            if keys.is_due(folder.tls):
                folder.renew()
                say("Renewed the server's certificate.")
            if loaded != (loaded := _read_by_nginx(folder)):
                children["nginx"].send_signal(signal.SIGHUP)  # requests under way go on
            pause()


def _read_by_nginx(folder: ServerFolder) -> list[bytes]:
    files = folder.work / gateway.KEYS_FILE, folder.tls / keys.CERTIFICATE
    return [file.read_bytes() for file in files]


class GuestList:
    """The sites that the SuperLink knows."""

    def __init__(self, folder: ServerFolder, link: Link, say: Callable[[str], None]) -> None:
        self._folder, self._link, self._say = folder, link, say
        self._node_ids: dict[str, int] = {}  # by public key
        self._live: Live | None = None
        self._online: set[str] = set()

    def admit(self) -> None:
        """Make the SuperLink know the enrolled keys and no others."""
        sites = self._folder.registry().sites
        for key in self._node_ids.keys() - sites.values():
            self._link.unregister(self._node_ids.pop(key))
        for key in sites.values() - self._node_ids.keys():
            self._node_ids[key] = self._link.register(key)
        nodes = {self._node_ids[key]: name for name, key in sites.items()}
        if not self._live or nodes != self._live.nodes:
            gateway.exempt(self._folder.work, self._node_ids)
            self._live = Live(port=self._link.port, nodes=nodes)
            write_atomically(self._folder.live_file, self._live.model_dump_json())

    def announce(self) -> set[str]:
        """Say who came and went. Returns those that are online."""
        online = self._link.online(self._live.nodes if self._live else {})
        for name in sorted(online ^ self._online):
            self._say(f"{name} is {'online' if name in online else 'offline'}.")
        self._online = online
        if (refused := self._folder.stock_key).exists():
            said = refused.read_bytes()
            refused.unlink()
            for key, node_id in self._node_ids.items():
                if b64encode(key.encode()) == said and self._live:
                    self._say(f"Refused {self._live.nodes[node_id]}. {gateway.STOCK}")
        return online
