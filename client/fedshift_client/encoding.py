"""A node puts its rows through the run's encoder, for a few seconds at a time."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
from flwr.app import RecordDict

from fedshift import protocol
from fedshift.data.schema import embedding_of
from fedshift_client.node import Node


@dataclass
class _Work:
    steps: Iterator[float]
    done: float


_under_way = WeakKeyDictionary[Node, _Work]()


def encode_rows(node: Node, content: RecordDict) -> RecordDict:
    """Replies with the share of its rows that are done."""
    request, settings = protocol.body_of(content, protocol.EncodingRequest), node.settings
    if node not in _under_way:
        rows = node.site.train, node.site.test
        steps = embedding_of(node.schema).work(rows, settings.device, settings.threads)
        _under_way[node] = _Work(steps, next(steps))
    work, deadline = _under_way[node], _first_heard(request.call) + request.seconds
    while work.done < 1 and time.monotonic() < deadline:
        work.done = next(work.steps)
    if not node.peers:
        logging.getLogger("flwr").warning("Encoded %d%% of this site's rows", 100 * work.done)
    return protocol.sums_content({"done": np.array([work.done, work.done == 1], float)})


@lru_cache(maxsize=1)
def _first_heard(call: str) -> float:
    """The nodes of one worker share the call's seconds."""
    return time.monotonic()
