"""Synchronous generators on a thread."""

import asyncio
import contextlib
import contextvars
import sqlite3
import threading

import pytest

from gateway.agent.threads import iterate_in_thread
from tests.unit.agent.replica import on_a_loop, until

name = contextvars.ContextVar("name")


@on_a_loop
async def test_each_generator_keeps_one_thread_and_one_context():
    def rows(own):
        with contextlib.closing(sqlite3.connect(":memory:")) as database:
            name.set(f"{name.get()} {own}")
            for number in range(50):
                yield name.get(), database.execute("select ?", [number]).fetchone()[0]

    async def collect(own):
        return [row async for row in iterate_in_thread(lambda: rows(own))]

    name.set("request")
    results = await asyncio.gather(*map(collect, range(4)))
    assert results == [[(f"request {own}", n) for n in range(50)] for own in range(4)]


@pytest.mark.parametrize("busy", [False, True], ids=["at a yield", "in user code"])
@on_a_loop
async def test_a_cancelled_generator_is_closed_on_its_own_thread(busy):
    threads, go_on = [], threading.Event()

    def endless():
        threads.append(threading.get_ident())
        try:
            while not busy or go_on.wait():
                yield
        finally:
            threads.append(threading.get_ident())

    async def consume():
        async with contextlib.aclosing(iterate_in_thread(endless)) as items:
            async for _ in items:
                await asyncio.Event().wait()

    task = asyncio.create_task(consume())
    await until(lambda: threads)
    task.cancel()
    await until(task.done)
    go_on.set()
    await until(lambda: len(threads) == 2)
    assert threads[0] == threads[1] != threading.get_ident()


@pytest.mark.parametrize("error", [ValueError, SystemExit])
@on_a_loop
async def test_an_error_reaches_the_consumer_after_the_items_before_it(error):
    def fails():
        yield 1
        raise error

    items = iterate_in_thread(fails)
    assert await anext(items) == 1
    with pytest.raises(error):
        await anext(items)
