"""What open links cost while they carry no request: real sockets, with no replica behind them."""

import asyncio
import statistics
import time

from gateway.base import addresses
from gateway.proxy.table import Table
from gateway.routing.replica import Endpoint, Replica, RoutingContext
from gateway.wire import channel as blocks
from gateway.wire import frames
from gateway.wire.channel import Channel
from gateway.wire.handshake import Listener, link_key
from gateway.wire.link import Links


async def measure(count: int, rounds: int) -> dict[str, float]:
    """CPU microseconds for a second of one link's upkeep: one report of stats and two checks."""
    agents: list[Channel] = []
    sock = addresses.listen("127.0.0.1", 0, "--port")
    keys = [link_key("secret", "replica")]
    listener = Listener(sock, lambda: keys, agents.append, blocks.MAX_LINK_BLOCK, None)
    links, pool = Links(), Table(RoutingContext(time.monotonic, float)).pool("app", "Model")
    links.secrets = ["secret"]
    endpoint = Endpoint("127.0.0.1", sock.getsockname()[1], capacity=5)
    try:
        for opened in range(1, count + 1):
            link = links.to(pool, Replica("replica", endpoint))
            while link.channel is None or len(agents) < opened:
                await asyncio.sleep(0)
        seconds = [await _one_second(agents, links, number) for number in range(rounds)]
    finally:
        links.close()
        listener.close()
        for channel in agents:
            channel.close()
    replica, worker = (1e6 * statistics.median(end) / count for end in zip(*seconds, strict=True))
    return {"replica": replica, "worker": worker}


async def _one_second(agents: list[Channel], links: Links, number: int) -> tuple[float, float]:
    start = time.thread_time()
    for channel in agents:
        channel.send(frames.encode(frames.Stats({"cpu": number}, 0)))
        channel.flush()
    sent = time.thread_time()
    for link in links.by_replica.values():
        while link.stats.get("cpu") != number:
            await asyncio.sleep(0)
    links.check()
    links.check()
    return sent - start, time.thread_time() - sent
