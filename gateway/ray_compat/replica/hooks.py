"""Observes methods of Serve's objects where Serve has no event, without ever failing them."""

import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any

logger = logging.getLogger("ray.serve")

# It gets the call's positional arguments, its keywords and its result.
Observer = Callable[[tuple[Any, ...], dict[str, Any], Any], None]


class Hooks:
    def __init__(self) -> None:
        self._hooks: list[tuple[Any, str, Any, Any]] = []
        self._has_failed = False

    def observe(self, owner: Any, name: str, observer: Observer) -> None:
        """Call `observer` after each call of the method. Serve's caller sees no difference."""
        method = getattr(owner, name)

        @functools.wraps(method)
        def hook(*arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            try:
                observer(arguments, keywords, result)
            except Exception:
                self.report_failure(name)
            return result

        self.replace(owner, name, hook)

    def surround(
        self, owner: Any, name: str, context: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Await each call of the async method inside a new `context()`."""
        method = getattr(owner, name)

        async def inside(call: Awaitable[Any]) -> Any:
            with context():
                return await call

        @functools.wraps(method)
        def hook(*arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            return inside(result) if inspect.isawaitable(result) else result

        self.replace(owner, name, hook)

    def replace(self, owner: Any, name: str, hook: Any) -> None:
        self._hooks.append((owner, name, getattr(owner, name), hook))
        setattr(owner, name, hook)

    def report_failure(self, name: str) -> None:
        """Logs the current exception, but only the first, since each request may raise one."""
        if not self._has_failed:
            self._has_failed = True
            logger.exception("The gateway's agent could not follow Serve's %s.", name)

    def remove_all(self) -> None:
        for owner, name, original, hook in self._hooks:
            # If another agent has wrapped ours since, ours stays and only passes calls on.
            if getattr(owner, name) is hook:
                setattr(owner, name, original)
