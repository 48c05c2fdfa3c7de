"""Runs a plug-in's code, so that neither an exit nor a blocked loop takes the worker with it.

A thread looks a few times a second whether one call has held the loop for too long, and then has a
signal's handler raise inside it. A call itself costs no system call.
"""

import asyncio
import functools
import signal
import threading
import time
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

T = TypeVar("T")

BLOCKED_SECONDS = 1.0
_SIGNAL = signal.SIGVTALRM  # Nothing else in a worker has a use for it.


class _Blocked(BaseException):
    """Not an `Exception`, so that a retry loop does not catch it."""


class Interrupter:
    def __init__(self) -> None:
        self._deadline: float | None = None
        self._interrupted = False
        # Only the main thread gets signals. Under a WSGI server, the loop runs on another.
        if threading.current_thread() is threading.main_thread():
            signal.signal(_SIGNAL, self._on_signal)
            target = functools.partial(self._watch, threading.get_ident())
            threading.Thread(target=target, name="plug-in watch", daemon=True).start()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Whatever goes wrong in it comes out as an `Exception`."""
        try:
            return self._step(function, *arguments)
        except asyncio.CancelledError as error:
            raise RuntimeError("the plug-in raised CancelledError") from error

    async def wait(self, awaitable: Awaitable[T]) -> T:
        """The same for each stretch between two of its awaits."""
        return await self._steps(awaitable.__await__())

    @types.coroutine
    def _steps(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        resume: Callable[[Any], Any] = steps.send
        value = None
        while True:
            try:
                awaited = self._step(resume, value)
            except StopIteration as stop:
                result: T = stop.value
                return result
            try:
                resume, value = steps.send, (yield awaited)
            except (Exception, asyncio.CancelledError) as error:
                resume, value = steps.throw, error

    def _step(self, function: Callable[..., T], *arguments: Any) -> T:
        self._interrupted = False
        try:
            try:
                self._deadline = time.monotonic() + BLOCKED_SECONDS
                return function(*arguments)
            finally:
                self._deadline = None
                if self._interrupted:  # even if the plug-in caught that
                    raise TimeoutError(f"the plug-in held the event loop for {BLOCKED_SECONDS:g} s")
        except (Exception, asyncio.CancelledError):
            raise
        except BaseException as error:
            raise RuntimeError(f"the plug-in raised {type(error).__name__}") from error

    def _is_overdue(self) -> bool:
        deadline = self._deadline
        return deadline is not None and time.monotonic() > deadline

    def _watch(self, thread: int) -> None:
        while True:
            time.sleep(BLOCKED_SECONDS / 4)
            if self._is_overdue():
                signal.pthread_kill(thread, _SIGNAL)

    def _on_signal(self, *_: object) -> None:
        if self._is_overdue():
            self._deadline, self._interrupted = None, True
            raise _Blocked


@functools.cache
def interrupter() -> Interrupter:
    """A process has one, made when its first plug-in is."""
    return Interrupter()
