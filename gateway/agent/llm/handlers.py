"""Calls a model's method, in any of the forms that Serve accepts for a streaming call."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from anyio import to_thread

from ..generators import iterate_in_thread


def is_sync(handler: Any) -> bool:
    return not any(
        inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        for function in (handler, inspect.unwrap(handler))
    )


async def open_stream(call: Callable[[], Any], in_thread: bool) -> AsyncGenerator[Any, None]:
    """`call` may return a generator of either kind, or a coroutine that returns one."""
    result = await to_thread.run_sync(call) if in_thread else call()
    if inspect.isawaitable(result):
        result = await result
    if isinstance(result, AsyncGenerator):
        return result
    items = _generator(result)
    return iterate_in_thread(lambda: items) if in_thread else _on_the_loop(items)


def _generator(result: Any) -> Generator[Any, None, Any]:
    if not isinstance(result, Generator):
        raise TypeError(f"A model's method must be a generator, not return {type(result)}.")
    return result


async def _on_the_loop(items: Generator[Any, None, Any]) -> AsyncGenerator[Any, None]:
    with contextlib.closing(items):
        for item in items:
            yield item
            await asyncio.sleep(0)  # lets a cancel arrive
