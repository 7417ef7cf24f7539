"""Runs a SuperNode's requests, in place of Flower's SuperExec: python -m ... HOST:PORT

Each request still gets a process of its own. But that process is forked from this one, so it
does not spend seconds importing Flower and PyTorch. Nothing here may start CUDA, which a fork
cannot inherit.
"""

import multiprocessing
import pkgutil
import sys
import time

import httpx
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import run_clientapp

from fedshift_client.app import HANDLERS

POLL_SECONDS = 0.3


def work(address: str) -> None:
    """Ends when the SuperNode does."""
    for name in (*HANDLERS.values(), "pandas"):
        pkgutil.resolve_name(name)
    wanted = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
    supernode = RuntimeHttpClient.from_server_address(address, True, None, ())
    while True:
        try:
            token = supernode.AcquireTask(wanted).token
        except httpx.HTTPError:
            return
        if token:
            request = multiprocessing.get_context("fork").Process(
                target=run_clientapp,
                args=(address, token),
                kwargs={"insecure": True},  # plain HTTP on loopback, as Flower has it
            )
            request.start()
            request.join()
        else:
            time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    work(sys.argv[1])
