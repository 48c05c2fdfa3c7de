"""Running totals of this replica's handle calls on the link. The meter reads them."""

from collections import defaultdict

DeploymentKey = tuple[str, str]


class CalleeTally:
    __slots__ = ("carried", "not_carried", "queue_seconds", "seconds")

    def __init__(self) -> None:
        self.carried = 0
        self.seconds = self.queue_seconds = 0.0  # of the carried calls
        self.not_carried: dict[str, int] = {}  # by reason


# Written from any thread. Each update is one addition, which the interpreter does not interrupt.
by_callee: defaultdict[DeploymentKey, CalleeTally] = defaultdict(CalleeTally)


def count_carried(callee: DeploymentKey, seconds: float, queue_seconds: float) -> None:
    """A call has ended. `seconds` run from when its arguments were ready, and include the queue."""
    tally = by_callee[callee]
    tally.carried += 1
    tally.seconds += seconds
    tally.queue_seconds += queue_seconds


def count_not_carried(callee: DeploymentKey, reason: str) -> None:
    """A call goes through Serve's router. `reason` is one of a few fixed words: a label."""
    reasons = by_callee[callee].not_carried
    reasons[reason] = reasons.get(reason, 0) + 1
