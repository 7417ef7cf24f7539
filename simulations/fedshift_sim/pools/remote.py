"""Workers in other processes. One that dies is replaced, and its call is made again."""

from collections.abc import Callable

from fedshift.errors import RunError
from fedshift_sim.worker import Answer, Call

MOST_DEATHS_IN_ONE_CALL = 3

# It waits for a call's answer, and raises WorkerDiedError if none will come.
Pending = Callable[[], Answer]


class WorkerDiedError(Exception):
    """With what is known of the cause."""


def answered(
    calls: dict[int, Call], send: Callable[[int, Call], Pending], replace: Callable[[int], None]
) -> list[Answer]:
    def result(worker: int, pending: Pending) -> Answer:
        for _ in range(MOST_DEATHS_IN_ONE_CALL):
            try:
                return pending()
            except WorkerDiedError as death:
                reason = str(death)
                replace(worker)
                pending = send(worker, calls[worker])
        raise RunError(
            f"A worker died {MOST_DEATHS_IN_ONE_CALL} times in a row ({reason[:300]}). If memory "
            "ran out, lower --workers and resume the run. Each machine needs fedshift installed."
        )

    sent = {worker: send(worker, call) for worker, call in calls.items()}
    return [result(worker, pending) for worker, pending in sent.items()]
