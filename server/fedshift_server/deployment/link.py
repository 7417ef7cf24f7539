"""Flower's SuperLink on loopback: the command that starts it, and the operator's requests."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import httpx
from flwr.proto import control_pb2 as control
from flwr.proto.fab_pb2 import Fab
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from fedshift.deployment.processes import LOOPBACK
from fedshift.deployment.wire import app_bundle
from fedshift.errors import RunError
from fedshift_server.deployment import keys
from fedshift_server.deployment.grid import SiteGrid

Client = TypeVar("Client", ControlHttpClient, RuntimeHttpClient)
STOPPED = "The server stopped, or gave this run up. See that it is running."


class Link:
    def __init__(self, tls: Path, port: int) -> None:
        self._tls, self.port = tls, port
        self._control = self._connect(ControlHttpClient)
        self._runtime = self._connect(RuntimeHttpClient)

    def _connect(self, kind: type[Client], *credentials: RuntimeTokenHttpInterceptor) -> Client:
        """It shows the doorman the secret that only the folder's owner can read."""
        authority = (self._tls / keys.AUTHORITY).read_bytes()
        client = kind.from_server_address(f"{LOOPBACK}:{self.port}", False, authority, credentials)
        client._client.headers[keys.SECRET_HEADER] = (self._tls / keys.SECRET).read_text()
        return client

    def command(self) -> list[str | Path]:
        # With process isolation the SuperLink starts no app, and unpacks no bundle.
        return [
            sys.executable, "-P", "-m", "fedshift_server.deployment.superlink",
            "--host", LOOPBACK, "--port", str(self.port),
            "--ssl-ca-certfile", self._tls / keys.AUTHORITY,
            "--ssl-certfile", self._tls / keys.LINK_CERTIFICATE,
            "--ssl-keyfile", self._tls / keys.LINK_KEY,
            "--enable-supernode-auth", "--disable-runtime-dependency-installation",
            "--isolation", "process",
        ]  # fmt: skip

    def close(self) -> None:
        self._control.close()
        self._runtime.close()

    def answers(self) -> bool:
        with suppress(RunError):
            self.online({})
            return True
        return False

    def online(self, names: Mapping[int, str]) -> set[str]:
        """Those of `names`, keyed by node id, that are connected."""
        with _asking():
            nodes = self._control.ListNodes(control.ListNodesRequest()).nodes_info
        return {names[n.node_id] for n in nodes if n.status == "online" and n.node_id in names}

    def register(self, public_key: str) -> int:
        request = control.RegisterNodeRequest(public_key=public_key.encode())
        with _asking():
            return self._control.RegisterNode(request).node_id

    def unregister(self, node_id: int) -> None:
        with _asking():
            self._control.UnregisterNode(control.UnregisterNodeRequest(node_id=node_id))

    @contextmanager
    def run(self) -> Iterator[SiteGrid]:
        """Open a run for the length of the block."""
        try:
            with _asking():
                self._stop_runs()  # one that a killed command left behind
                self._control.StartRun(control.StartRunRequest(fab=Fab(content=app_bundle())))
                wanted = AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
                token = self._runtime.AcquireTask(wanted).token
                client = self._connect(RuntimeHttpClient, RuntimeTokenHttpInterceptor(token))
                grid = SiteGrid(client, token)
            with closing(grid):
                yield grid
        except httpx.HTTPError:
            raise RunError(STOPPED) from None
        finally:
            with suppress(httpx.HTTPError):
                self._stop_runs()

    def _stop_runs(self) -> None:
        for run_id, run in self._control.ListRuns(control.ListRunsRequest()).run_dict.items():
            if run.status.status != "finished":
                self._control.StopRun(control.StopRunRequest(run_id=run_id))


@contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        cause = str(error).partition("\n")[0]
        raise RunError(f"Flower's SuperLink failed: {cause}. Restart the server.") from None
