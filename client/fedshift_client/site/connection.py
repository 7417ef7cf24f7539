"""`fedshift client start`: stay connected, answer each run, and say why when that cannot be."""

import math
import ssl
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import httpx
from flwr.app import Message

from fedshift.deployment import signing
from fedshift.deployment.bundle import Address, Bundle, damaged
from fedshift.errors import InputError, Refusal
from fedshift_client.privacy import keyring
from fedshift_client.site import worker
from fedshift_client.site.supernode import SuperNode
from fedshift_client.site.visits import run_of
from fedshift_client.site.worker import NodeConfig, Worker

RETRY_SECONDS = 3
IDLE_SECONDS = 2  # between polls, should the server not hold them
NOT_ADMITTED = (
    "Not admitted yet. After a crash, the server holds this site's old connection for half a "
    "minute. If this goes on, the key is in use elsewhere."
)
FOREIGN = (
    "It runs only the fedshift that it installed. This run's app is another program, or another "
    "version of fedshift."
)


class Connection:
    def __init__(self, path: Path, bundle: Bundle, say: Callable[[str], None]) -> None:
        self._bundle, self._say, self._state = bundle, say, ""
        self._address = str(Address.parse(bundle.address))
        self.run: str | None = None  # the name of the last one that it answered
        try:
            self._key = signing.read_private((bundle.key or "").encode())
            self._node = SuperNode(self._address, bundle.authority, self._key)
        except (ValueError, TypeError, ssl.SSLError):
            raise damaged(path) from None

    def keep(self, connected: Path, node_config: NodeConfig, once: bool = False) -> None:
        """Stay until interrupted or refused or, if `once`, until one run has ended.

        The file `connected` exists for as long as the site is.
        """
        node_config = {**node_config, keyring.KEY: signing.private_text(self._key)}
        connected.unlink(missing_ok=True)
        self._introduce()
        worker.prepare()
        while True:
            self._await_server()
            try:
                with self._node.online() as admitted:
                    if admitted:
                        connected.touch()
                        self._report("Connected. Ctrl-C leaves the federation.")
                        return self._take_part(node_config, once)
                self._report(NOT_ADMITTED)
            except httpx.HTTPError:
                self._report("The connection ended. Reconnecting.")
            finally:
                connected.unlink(missing_ok=True)
            time.sleep(RETRY_SECONDS)

    def _report(self, state: str) -> None:
        if state != self._state:
            self._say(state)
        self._state = state

    def _introduce(self) -> None:
        """Say the fingerprints, for the operator to compare with the coordinator and peers."""
        own = signing.fingerprint(signing.public_bytes(self._key.public_key()))
        maker = "" if self._bundle.fingerprint else ", of a key that the coordinator made"
        self._say(f"This site's fingerprint: {own}{maker}")
        self._say(f"The server's: {signing.authority_fingerprint(self._bundle.authority)}")

    def _take_part(self, node_config: NodeConfig, once: bool) -> None:
        message = None
        while True:
            message = message or self._next(lambda: True)
            assert message
            if ours := self._node.runs_fedshift(message.metadata.run_id):
                run = run_of(message)
                if once and self.run not in (None, run):  # its own ended while it was cut off
                    return
                self.run = run
                message = self._answer_run(message, node_config)
                if once:
                    return
                continue
            if ours is not None:
                self._say("Refused a run whose app is not this fedshift.")
                self._node.send(worker.decline(message, Refusal(FOREIGN), node_config))
            message = None

    def _answer_run(self, first: Message, node_config: NodeConfig) -> Message | None:
        """Until that run ends, or a message of the next one comes, which is returned."""
        run_id = first.metadata.run_id
        message: Message | None = first
        with closing(Worker(run_id, self._node.node_id, node_config)) as app:
            while message and message.metadata.run_id == run_id:
                self._node.send(app.answer(message))
                message = self._next(lambda: bool(self._node.runs_fedshift(run_id)))
        return message

    def _next(self, worth_waiting: Callable[[], bool]) -> Message | None:
        """An empty answer is also how the server wakes a site, so it is followed up at once."""
        asked = -math.inf
        while True:
            before, asked = asked, time.monotonic()
            if message := self._node.receive():
                return message
            if not worth_waiting():
                return None
            time.sleep(max(before + IDLE_SECONDS - time.monotonic(), 0))

    def _await_server(self) -> None:
        while obstacle := self._obstacle():
            self._report(f"Waiting for the server at {self._address}: {obstacle}")
            time.sleep(RETRY_SECONDS)

    def _obstacle(self) -> str | None:
        """What keeps this site out for now. Raises if waiting cannot help."""
        try:
            if self._node.is_known():
                return None
        except httpx.TransportError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise InputError(
                    f"The server at {self._address} has no valid certificate from this bundle's "
                    f"authority: {error}. Check the address, or ask for a new bundle."
                ) from None
            return str(error) or "no answer"
        except httpx.HTTPStatusError as error:
            if error.response.status_code == httpx.codes.UNAUTHORIZED:
                return "it refuses this site's signed time. Set both hosts' clocks."
            return f"it answers with HTTP status {error.response.status_code}."
        raise InputError(
            f"The server at {self._address} does not know {self._bundle.name}'s key: it "
            "was revoked, or never enrolled there. Ask the coordinator for a new bundle."
        )
