"""Who may talk to the bridge and to agents, and what becomes of a peer that talks nonsense."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from gateway.wire import channel, frames
from gateway.wire.handshake import VERSION, HandshakeError
from tests.support.callers import call
from tests.support.gateways import TOKEN, Gateway
from tests.support.peers import replicas_of, to_agent, to_bridge
from tests.support.process import eventually

OPEN, DATA, CREDIT = (frames.NUMBERS[c] for c in (frames.Open, frames.Data, frames.Credit))


def block(*messages):
    packed = [msgpack.packb(message) for message in messages]
    return channel.encode_block(packed, sum(map(len, packed)))


def opening(stream):
    """A POST whose body is still to come."""
    head = ("POST", "/", "id", "", "", (), None, None, "1.1", "http", "", "/", b"/", b"", None)
    return (OPEN, stream, False, "http", head, b"", True)


def load_report(demand):
    return {"type": "load", "queued": (), "demand": demand, "apps": ()}


NOT_FRAMES = {
    "oversized": b"\xff\xff\xff\xff",
    "not msgpack": b"\0\0\0\2\xc1\xc1",
    "not a list": b"\0\0\0\1\x05",
    "not a frame": block(7),
}
FOR_AN_AGENT = NOT_FRAMES | {
    "too few fields": block((OPEN, 1)),
    "stream used twice": block(opening(1), opening(1)),
    "credit is text": block(opening(1), (CREDIT, 1, "x")),
    "over the window": block(opening(1), (DATA, 1, bytes(frames.WINDOW + 1), True)),
}
FOR_THE_BRIDGE = NOT_FRAMES | {
    "too few fields": block({"type": "load"}),
    "demand is text": block(load_report("x")),
    "demand is negative": block(load_report({"requests a": -1})),
}


@pytest.fixture(scope="module")
def replicas(bridge, door):
    return asyncio.run(replicas_of(bridge))


@pytest.fixture
def bystander(door, configure, journal):
    """A request that is inside `outer` for the whole test, and must not notice it."""
    configure()
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(call, door, "http", "outer", journal.holding_in("outer"))
        eventually(lambda: journal.entries("outer", "holding"))
        yield
        journal.release()
        assert answer.result().status == 200


def test_a_link_key_opens_one_replica_only(replicas, bystander):
    async def check():
        (await to_agent(replicas["outer"])).channel.close()
        for wrong in ({"key_for": replicas["inner"]}, {"token": "another"}, {"token": ""}):
            with pytest.raises(HandshakeError):
                await to_agent(replicas["outer"], **wrong)

    asyncio.run(check())


def test_a_stranger_is_dropped_and_learns_nothing(bridge, replicas, bystander):
    for port in (bridge.port, replicas["outer"]["port"]):
        with socket.create_connection(("127.0.0.1", port), 30) as sock:
            # A wrong proof, and then a request as if it had been accepted.
            sock.sendall(bytes([VERSION]) + b"\1" * 80 + block(opening(1)))
            greeting_size = 22
            assert sock.makefile("rb").read()[greeting_size:] == bytes(32)
    eventually(lambda: "failed authentication" in bridge.log)


@pytest.mark.parametrize("nonsense", FOR_AN_AGENT)
def test_an_agent_drops_a_garbled_peer_and_frees_its_slot(door, configure, replicas, nonsense):
    async def check():
        other, peer = await to_agent(replicas["narrow"]), await to_agent(replicas["narrow"])
        peer.channel.transport.write(FOR_AN_AGENT[nonsense])
        await peer.dropped()
        assert (await asyncio.to_thread(call, door, "http", "narrow")).status == 200
        assert not other.channel.closed
        other.channel.close()

    configure()
    asyncio.run(check())


def test_the_bridge_drops_a_garbled_peer_and_serves_the_others(encrypted_bridge):
    async def check():
        other = await to_bridge(encrypted_bridge)
        await other.next("table")
        for nonsense in FOR_THE_BRIDGE.values():
            peer = await to_bridge(encrypted_bridge)
            await peer.next("table")
            peer.channel.transport.write(nonsense)
            await peer.dropped()
        other.channel.send(load_report({"requests a": 1}))
        while (shares := (await other.next("beat"))["shares"]) == {}:
            pass
        assert shares == {"requests a": pytest.approx(1)}
        other.channel.close()

    asyncio.run(asyncio.wait_for(check(), 120))


def test_encrypt_covers_the_bridges_port_and_every_link(bridge, encrypted_bridge):
    async def encrypted(bridge):
        peers = [await to_agent(replica) for replica in (await replicas_of(bridge)).values()]
        peers.append(await to_bridge(bridge))
        for peer in peers:
            peer.channel.abort()
        assert len(peers) > 3
        return {peer.encrypted for peer in peers}

    assert asyncio.run(encrypted(encrypted_bridge)) == {True}
    assert asyncio.run(encrypted(bridge)) == {False}


@pytest.mark.parametrize(
    ("bridge_name", "token", "alternative"),
    [
        ("bridge", "the-new-token", TOKEN),
        ("encrypted_bridge", TOKEN, ""),
        ("encrypted_bridge", "the-new-token", ""),
    ],
    ids=["gateway ahead", "bridge ahead", "gateway finished"],
)
def test_each_step_of_a_token_rotation_serves(request, tmp_path, bridge_name, token, alternative):
    env = {"GATEWAY_TOKEN": token, "GATEWAY_TOKEN_ALT": alternative}
    with Gateway(tmp_path, bridges=[request.getfixturevalue(bridge_name)], env=env) as gateway:
        assert call(gateway.wait_until_ready(), "http", "outer").status == 200


def test_a_gateway_with_another_token_stops_and_says_why(bridge, tmp_path):
    with Gateway(tmp_path, bridges=[bridge], env={"GATEWAY_TOKEN": "the-new-token"}) as gateway:
        assert gateway.wait() == 1
        assert "has another token" in gateway.log
        assert "the-new-token" not in gateway.log
