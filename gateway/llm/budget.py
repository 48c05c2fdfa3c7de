"""One request's part in its caller's tokens a minute: reserved at admission, settled at the end."""

from collections.abc import Mapping
from typing import Any

from gateway.base.caller import Caller
from gateway.base.errors import Failure, Reason
from gateway.base.rates import Limit
from gateway.llm.errors import Refusal

# For a request that does not bound its answer. A small limit reserves a quarter of itself.
_USUAL_ANSWER, _MOST_OF_LIMIT = 1024, 0.25
# A worker that dies settles nothing, so a reservation must drain away in a few minutes.
_MOST_MINUTES = 5
_ANSWER_BOUNDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")


class Reservation:
    def __init__(
        self, caller: Caller, limit: Limit, prompt: int, fields: Mapping[str, Any] | None
    ) -> None:
        """Raises `Refusal` while the caller is in debt. With no `fields`, nothing is generated.

        Any room admits a request, so that small ones cannot keep a large one out for ever.
        """
        if wait := limit.wait():
            message = f"{caller.title} is over its tokens per minute."
            raise Refusal(Failure(Reason.RATE_LIMITED, message, wait))
        self._limit = limit
        self._amount = min(prompt + _answer(fields, limit), _MOST_MINUTES * limit.capacity)
        limit.charge(self._amount)

    def settle(self, used: int) -> None:
        self._limit.settle(self._amount, used)


def _answer(fields: Mapping[str, Any] | None, limit: Limit) -> int:
    if fields is None:
        return 0
    usual = int(min(_USUAL_ANSWER, _MOST_OF_LIMIT * limit.capacity))
    bound = next(filter(None, (_count(fields.get(name)) for name in _ANSWER_BOUNDS)), usual)
    return bound * (_count(fields.get("n")) or 1)


def _count(value: Any) -> int:
    """Servers also take a number that is written as 100.0 or "100"."""
    try:
        return max(int(float(value)), 0)
    except (TypeError, ValueError, OverflowError):
        return 0
