"""Speaks to a test cluster's bridge and agents as a gateway would, or not quite."""

import asyncio

from gateway.control.records import REPLICA
from gateway.wire.channel import MAX_CONTROL_BLOCK, MAX_LINK_BLOCK
from gateway.wire.handshake import bridge_key, dial, link_key
from tests.support.gateways import TOKEN


class Peer:
    """An authenticated connection. `frames` is a queue of what arrives."""

    def __init__(self, channel):
        self.channel = channel
        self.encrypted = channel.transport.get_extra_info("ssl_object") is not None
        self.frames = asyncio.Queue()
        self._closed = asyncio.Event()
        channel.start(self.frames.put_nowait, self._closed.set)

    async def dropped(self):
        await asyncio.wait_for(self._closed.wait(), 30)

    async def next(self, kind):
        """The bridge's next message of this type."""
        while (message := await asyncio.wait_for(self.frames.get(), 60))["type"] != kind:
            pass
        return message


async def to_bridge(bridge, token=TOKEN):
    keys = [bridge_key(token)]
    peer = Peer(await dial("127.0.0.1", bridge.port, keys, MAX_CONTROL_BLOCK, require_tls=False))
    peer.channel.send({"type": "subscribe", "gateway": f"test-{id(peer)}", "deployments": []})
    return peer


async def to_agent(replica, token=TOKEN, key_for=None):
    keys = [link_key(token, (key_for or replica)["id"])]
    address = (replica["host"], replica["port"])
    return Peer(await dial(*address, keys, MAX_LINK_BLOCK, require_tls=False))


async def replicas_of(bridge):
    """One replica's record for each application."""
    peer = await to_bridge(bridge)
    changes = (await peer.next("table"))["changes"]
    peer.channel.close()
    replicas = {key: record for kind, key, record in changes if kind == REPLICA}
    return {record["deployment"][0]: {**record, "id": id} for id, record in replicas.items()}
