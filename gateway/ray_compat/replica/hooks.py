"""The one way in which code in a replica patches Ray and Serve.

Prefer `observe`: it passes any arguments on, and a fault in the observer never reaches Serve.
"""

import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

logger = logging.getLogger("ray.serve")

# An observer gets the call's positional arguments, its keywords and its result.
Observer = Callable[[tuple[Any, ...], dict[str, Any], Any], None]
_INHERITED = object()


class _Patch(NamedTuple):
    owner: Any
    name: str
    original: Any  # `_INHERITED` if the owner had it from its class or from a base class
    hook: Any


class Hooks:
    """A set of patches that can be removed together. An owner is a class or an instance."""

    def __init__(self) -> None:
        self._patches: list[_Patch] = []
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

    def observe_result(self, owner: Any, name: str, observer: Observer) -> None:
        """`observe` for an async method, whose observer gets the awaited result."""
        method = getattr(owner, name)

        @functools.wraps(method)
        async def hook(*arguments: Any, **keywords: Any) -> Any:
            result = await method(*arguments, **keywords)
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
        """Put `hook` in the method's place. It must handle its own faults."""
        self._patches.append(_Patch(owner, name, vars(owner).get(name, _INHERITED), hook))
        setattr(owner, name, hook)

    def report_failure(self, name: str) -> None:
        """Logs the current exception, but only the first, since each request may raise one."""
        if not self._has_failed:
            self._has_failed = True
            logger.exception("The gateway's agent could not follow Serve's %s.", name)

    def remove_all(self) -> None:
        while self._patches:
            owner, name, original, hook = self._patches.pop()
            # If another agent has wrapped ours since, ours stays and only passes calls on.
            if vars(owner).get(name) is not hook:
                continue
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
