"""Divides an application's traffic among applications."""

import itertools
from collections.abc import Callable, Mapping

from gateway.base.request import Request
from gateway.proxy.exchange import Exchange
from gateway.proxy.router import RouteConfig
from gateway.routing.ring import stable_hash


class Split:
    def __init__(
        self,
        app: str,
        percentages: Mapping[str, float],
        random: Callable[[], float],
        header: str | None = None,
    ) -> None:
        self._header = header.lower().encode() if header else None
        self._by_value = {name.encode(): name for name in percentages}
        self._salt = f"split {app} ".encode()
        self._random = random
        # Each application gets a range of 0 to 100. They are sorted by name, so that reordering the
        # file moves no session.
        names = sorted(name for name, share in percentages.items() if share)
        ends = itertools.accumulate(percentages[name] for name in names)
        self._ranges = list(zip(ends, names, strict=True))

    def asked_for(self, request: Request) -> str | None:
        """The application that `split_header` names, even if its share is 0."""
        return self._by_value.get(request.header(self._header) or b"") if self._header else None

    def choose(self, session_id: str) -> str:
        """A session always gets the same answer, from every gateway."""
        if session_id:
            point = 100 * stable_hash(self._salt + session_id.encode()) / 2**32
        else:
            point = 100 * self._random()
        return next((name for end, name in self._ranges if point < end), self._ranges[-1][1])

    def target(self, exchange: Exchange) -> RouteConfig | None:
        """None if it stays here, as when the target is missing or closed to its caller."""
        request = exchange.request
        name = request.home_app or self.asked_for(request) or self.choose(request.session_id)
        target = exchange.router.route(name)
        if target and target.app.name != request.info.app and target.is_open_to(request):
            return target
        return None

    def apply(self, exchange: Exchange) -> None:
        """The filter, which redirects the request if it has a target."""
        if target := self.target(exchange):
            exchange.redirect(target)
