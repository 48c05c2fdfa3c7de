"""The forms of a plain model's methods."""

import functools
import sqlite3
from types import SimpleNamespace

import pytest

from gateway.agent.llm_call import ModelRequest, PlainModel
from tests.unit.agent.replica import on_a_loop


def rows(database):
    for number in range(3):
        yield database.execute("select ?", [number]).fetchone()[0]
    database.close()


def generator(body):
    yield from rows(sqlite3.connect(":memory:"))


def returns_a_generator(body):
    return rows(sqlite3.connect(":memory:"))


async def async_generator(body):
    for number in range(3):
        yield number


async def returns_an_async_generator(body):
    return async_generator(body)


@functools.wraps(async_generator)
def decorated(body):
    return async_generator(body)


def returns_an_async_generator_at_once(body):
    return async_generator(body)


FORMS = [
    generator,
    returns_a_generator,
    async_generator,
    returns_an_async_generator,
    returns_an_async_generator_at_once,
    decorated,
]


@pytest.mark.parametrize("threads", [False, True], ids=["on the loop", "with threads"])
@pytest.mark.parametrize("chat", FORMS)
@on_a_loop
async def test_every_form_yields_its_items(chat, threads):
    code = SimpleNamespace(
        instance=SimpleNamespace(chat=chat), runs_sync_in_threads=threads, is_multiplexed=bool
    )
    items = await PlainModel(code).generate(ModelRequest("chat", {}, {}, "", {}))
    assert [item async for item in items] == [0, 1, 2]
