"""`fedshift client start`: keep a SuperNode connected, and say why when it cannot be."""

import ssl
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

import httpx
import tomli_w
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from fedshift.deployment.bundle import PRIVATE, Address, Bundle, damaged
from fedshift.deployment.processes import LOOPBACK, child, free_port
from fedshift.errors import InputError
from fedshift.support.files import write_atomically
from fedshift_client import identity
from fedshift_client.supernode import KeyProbe

POLL_SECONDS = 0.2
RETRY_SECONDS = 3
REFUSED_SECONDS = 10
OUTAGE_SECONDS = 120  # a SuperNode rides out a shorter outage, and keeps the reply it has ready


class Connection:
    def __init__(self, path: Path, bundle: Bundle, say: Callable[[str], None]) -> None:
        self._bundle, self._say = bundle, say
        self._address = str(Address.parse(bundle.address))
        try:
            key = load_ssh_private_key(bundle.key.encode(), password=None)
            if not isinstance(key, ec.EllipticCurvePrivateKey):
                raise ValueError
            self._probe = KeyProbe(self._address, bundle.authority, key)
        except (ValueError, TypeError, UnsupportedAlgorithm, ssl.SSLError):
            raise damaged(path) from None

    def keep(self, work: Path, node_config: Mapping[str, str | int]) -> None:
        """Stay in the federation until interrupted, or until the server refuses this site."""
        connected, key = work / "connected", work / "site.key"
        write_atomically(work / "authority.crt", self._bundle.authority)
        write_atomically(work / "node.toml", tomli_w.dumps({**node_config, identity.KEY: str(key)}))
        flags: list[str | Path] = [
            "--superlink", self._address, "--root-certificates", work / "authority.crt",
            "--auth-supernode-private-key", key, "--node-config", work / "node.toml",
            "--max-wait-time", str(OUTAGE_SECONDS), "--isolation", "process",
        ]  # fmt: skip
        try:
            write_atomically(key, self._bundle.key, PRIVATE)
            while True:
                connected.unlink(missing_ok=True)
                self._await_server()
                _run_supernode(flags, connected)
                if connected.exists():
                    self._say("The connection ended. Reconnecting.")
                else:
                    self._say(
                        "Not admitted yet. After a crash, the server holds this site's old "
                        "connection for up to a minute. If this goes on, the bundle is in use "
                        "elsewhere."
                    )
                    time.sleep(REFUSED_SECONDS)
        finally:
            connected.unlink(missing_ok=True)
            key.unlink(missing_ok=True)

    def _await_server(self) -> None:
        reported = None
        while obstacle := self._obstacle():
            if obstacle != reported:
                self._say(f"Waiting for the server at {self._address}: {obstacle}")
                reported = obstacle
            time.sleep(RETRY_SECONDS)

    def _obstacle(self) -> str | None:
        """What keeps this site out for now. Raises if waiting cannot help."""
        try:
            if self._probe.is_known():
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


def _run_supernode(flags: list[str | Path], connected: Path) -> None:
    """A SuperNode and, once it has connected, its worker. Returns when either has ended."""
    module, port = (sys.executable, "-P", "-m", "fedshift_client.supernode"), str(free_port())
    supernode = [*module, "node", connected, "--port", port, *flags]
    worker = [*module, "worker", f"{LOOPBACK}:{port}"]
    with ExitStack() as stack:
        running = [stack.enter_context(child(supernode))]
        while all(process.poll() is None for process in running):
            if len(running) == 1 and connected.exists():
                running.append(stack.enter_context(child(worker)))
            time.sleep(POLL_SECONDS)
