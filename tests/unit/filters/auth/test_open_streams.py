"""What becomes of an open stream when its credential ends. The clients and sockets are real."""

import asyncio
import time

import grpc
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from gateway.base.request import WEBSOCKET
from gateway.control.messages import ConfigUpdate, ProviderKeys
from gateway.control.records import ClusterOptions, Snapshot
from gateway.filters.auth import authentication
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.support.provider import key_set
from tests.unit.agent.replica import on_a_loop, replica_of, until
from tests.unit.filters.auth.issuer import SIGNER, SOURCE, issuer
from tests.unit.rig import (
    ECHO,
    Echo,
    Plane,
    add_replica,
    all_is_released,
    ask,
    grpc_listening,
    key,
    on_uvloop,
    stack,
)

CONFIG = {"keys": [key("a", expires="2099-01-01"), key("b")], "jwt": [issuer(cookie="token")]}
KEY, TOKEN = {"x-api-key": "a"}, SIGNER.bearer(exp=4e9)
COOKIE = {"cookie": f"token={SIGNER.token(exp=4e9)}"}


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(authentication, "SWEEP_SECONDS", 0.001)


def reload(plane, **changes):
    config = CONFIG | changes
    plane.tell(ConfigUpdate(config, {each["name"]: n for n, each in enumerate(config["keys"])}))


def expire(plane, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 5e9)


ENDINGS = {
    "key removed": (KEY, lambda plane, _: reload(plane, keys=[key("b")])),
    "key replaced": (
        KEY,
        lambda plane, _: reload(plane, keys=[key("b"), key("c") | {"name": "a"}]),
    ),
    "key narrowed": (KEY, lambda plane, _: reload(plane, keys=[key("a", apps=["x"]), key("b")])),
    "key expired": (KEY, expire),
    "token expired": (TOKEN, expire),
    "cookie expired": (COOKIE, expire),
    "signing key withdrawn": (TOKEN, lambda p, _: p.tell(ProviderKeys({SOURCE: key_set()}))),
    "issuer removed": (TOKEN, lambda plane, _: reload(plane, jwt=[])),
    "claim required": (TOKEN, lambda plane, _: reload(plane, jwt=[issuer(require={"a": "b"})])),
}


@pytest.mark.parametrize("ending", ENDINGS)
@on_uvloop
async def test_a_websocket_ends_with_its_credential(ending, monkeypatch):
    headers, end = ENDINGS[ending]
    async with stack(config=CONFIG) as served:
        plane, url = served.plane, f"ws://127.0.0.1:{served.target.port}/app/echo"
        plane.tell(ProviderKeys({SOURCE: key_set(SIGNER)}))
        async with (
            connect(url, additional_headers=headers, proxy=None) as ours,
            connect(url, additional_headers={"x-api-key": "b"}, proxy=None) as other,
        ):
            reload(plane, limits={"max_queued": 5})
            await asyncio.sleep(10 * authentication.SWEEP_SECONDS)
            await ours.send("before")
            assert await ours.recv() == "before"
            end(plane, monkeypatch)
            with pytest.raises(ConnectionClosed) as closed:
                await ours.recv()
            assert closed.value.rcvd.code == 1008
            await other.send("after")
            assert await other.recv() == "after"
        await all_is_released(served)


@on_uvloop
async def test_a_grpc_stream_ends_with_its_key_unless_it_takes_no_more_messages(monkeypatch):
    arrived, finish = [], asyncio.Event()

    async def slow_upload(self, notes):
        arrived.extend([note async for note in notes])
        await finish.wait()
        return Note(text="done")

    monkeypatch.setattr(Echo, "ClientStream", slow_upload)
    plane, metadata = Plane(CONFIG), tuple(KEY.items())
    plane.change(Snapshot(ClusterOptions(grpc=ECHO)).changes_since())
    async with (
        replica_of(None, 4, instance=Echo()) as replica,
        grpc_listening(plane) as server,
        grpc.aio.insecure_channel(f"127.0.0.1:{server.clients.port}") as channel,
    ):
        add_replica(plane, replica)
        upload = EchoStub(channel).ClientStream(iter([Note()]), metadata=metadata)
        chat = EchoStub(channel).Bidi(metadata=metadata)
        await chat.write(Note(text="before"))
        assert (await chat.read()).text == "before"
        await until(lambda: arrived)
        reload(plane, keys=[key("b")])
        assert await chat.code() is grpc.StatusCode.UNAUTHENTICATED
        finish.set()
        assert (await upload).text == "done"
    await plane.close()


@on_a_loop
async def test_only_streams_that_need_the_credential_end():
    apps = {"open": {"auth": "none"}, "front": {"auth": "none", "split": {"app": 100}}}
    plane = Plane(CONFIG | {"apps": apps}, ("app", "open", "front"))
    plain = ask(plane, KEY)
    opened, split = (ask(plane, KEY, path, protocol=WEBSOCKET) for path in ("/open", "/front"))
    reload(plane, keys=[key("b")], apps=apps)
    await split.ended.wait()
    assert (split.status, plain.status, opened.status) == (401, None, None)
    reload(plane, keys=[key("b")])
    await opened.ended.wait()
    assert (opened.status, plain.status) == (401, None)
