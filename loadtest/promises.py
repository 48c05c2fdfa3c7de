"""Which failures a killed process excuses. docs/reliability.md states the promises."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tests.support.load import Failure

# A request that is sent this soon after a kill can still meet the dying process.
_NOTICE_SECONDS = 1.0
# The status that a client may see, where None is a broken connection.
_EXCUSED = {"replica": 500, "worker": None}


@dataclass
class Kill:
    victim: str
    at: float
    # How many requests the victim can have held.
    may_cost: int
    cost: list[Failure] = field(default_factory=list)

    def excuses(self, failure: Failure) -> bool:
        return (
            len(self.cost) < self.may_cost
            and (self.victim, failure.status) in _EXCUSED.items()
            and failure.at - failure.seconds - _NOTICE_SECONDS <= self.at <= failure.at
            # A request must fail promptly, not hang.
            and failure.at - self.at < 5
        )


def charge(failures: Iterable[Failure], kills: Sequence[Kill]) -> list[Failure]:
    """Add each failure to the cost of a kill that excuses it. Returns the others."""
    unexcused: list[Failure] = []
    for failure in failures:
        cause = next((kill for kill in kills if kill.excuses(failure)), None)
        (cause.cost if cause else unexcused).append(failure)
    return unexcused
