"""Which bridge a gateway follows. The sockets are real; the tables and the names are made up."""

import asyncio
import contextlib
import functools
import socket
import sys
import threading
from unittest import mock

import pytest

from gateway.base.errors import UserError
from gateway.control.messages import FullTable, encode
from gateway.control.records import (
    AppRecord,
    ClusterOptions,
    DeploymentRecord,
    ReplicaRecord,
    Snapshot,
)
from gateway.supervisor import bridge_client
from gateway.supervisor.bridge_client import BridgeClient
from gateway.wire.channel import MAX_CONTROL_BLOCK
from gateway.wire.handshake import Listener, bridge_key, link_key

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")

TOKEN = "token"


class World:
    """Each bridge and replica listens on a loopback address of its own."""

    def __init__(self):
        self.names = {}
        self.dns_works = threading.Event()
        self.dns_works.set()
        self.lookups = 0
        self.followed = []
        self.cleanup = contextlib.ExitStack()
        self._channels = {}
        self._listeners = {}
        # Held, so that no other process takes the port.
        self._sock = self.cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._port = self._sock.getsockname()[1]

    def bridge(self, number, cluster, replicas=(), reachable=None, token=TOKEN):
        key = ("app", "Model")
        snapshot = Snapshot(
            ClusterOptions(cluster),
            {key: DeploymentRecord()},
            {str(n): ReplicaRecord(key, f"127.0.0.{n}", self._port, capacity=1) for n in replicas},
            {"app": AppRecord("/", "Model")},
        )
        for replica in replicas if reachable is None else reachable:
            self.replica(replica)
        table = encode(FullTable(snapshot.changes_since(), contact_age=0))
        self._listen(number, bridge_key(token), table)

    def replica(self, number):
        if number not in self._listeners:
            self._listen(number, link_key(TOKEN, str(number)), None)

    def kill(self, number):
        self._listeners.pop(number).close()
        for channel in self._channels.pop(number):
            channel.abort()

    def follow(self, *names):
        def on_changes(_):
            self.followed.append(int(client.connection.address[0].rpartition(".")[2]))

        bridges = [(name, self._port) for name in names]
        client = BridgeClient(
            bridges,
            on_changes,
            tokens=[TOKEN],
            gateway_id="id",
            require_tls=False,
            on_shares=lambda: None,
        )
        self.task = asyncio.create_task(client.run())
        self.cleanup.callback(self.task.cancel)

    async def settles_on(self, *history):
        """The client has followed these bridges in turn, and stays with the last."""
        while len(self.followed) < len(history):
            assert not self.task.done(), self.task.exception()
            await asyncio.sleep(0.01)
        lookups = self.lookups
        while self.dns_works.is_set() and self.lookups < lookups + 8:
            await asyncio.sleep(0.01)
        assert self.followed == list(history)

    def getaddrinfo(self, real, host, port, *arguments, **options):
        if host not in self.names:
            return real(host, port, *arguments, **options)
        self.lookups += 1
        self.dns_works.wait(30)
        if not self.names[host]:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [(socket.AF_INET, 0, 0, "", (f"127.0.0.{n}", port)) for n in self.names[host]]

    def _listen(self, number, key, first_message):
        def accept(channel):
            channels.append(channel)
            self.cleanup.callback(channel.abort)
            channel.start(lambda _: None, lambda: None)
            if first_message:
                channel.send(first_message)

        channels = self._channels[number] = []
        sock = socket.create_server((f"127.0.0.{number}", self._port))
        listener = Listener(sock, lambda: [key], accept, MAX_CONTROL_BLOCK, None)
        self._listeners[number] = listener
        self.cleanup.callback(listener.close)


def in_a_world(scenario):
    def test(monkeypatch):
        world = World()
        lookup = functools.partial(world.getaddrinfo, socket.getaddrinfo)
        monkeypatch.setattr(socket, "getaddrinfo", lookup)
        monkeypatch.setattr(bridge_client, "_LOOK_AROUND_SECONDS", 0.01)
        monkeypatch.setattr(bridge_client, "_RETRY_SECONDS", 0.01)
        monkeypatch.setattr(bridge_client, "_LOOKUP_SECONDS", 0.2)
        monkeypatch.setattr(bridge_client, "_PROBE_SECONDS", 0.01)
        # These bridges send no beats.
        monkeypatch.setattr(bridge_client, "_SILENCE_SECONDS", 60)

        async def main():
            with world.cleanup:
                world.cleanup.callback(world.dns_works.set)
                await asyncio.wait_for(scenario(world), 20)

        asyncio.run(main())

    return test


async def follow_two_bridges(world):
    world.names = {"head": [2], "standby": [3]}
    world.bridge(2, "old", [10])
    world.bridge(3, "old", [10])
    world.follow("head", "standby")
    await world.settles_on(2)


@in_a_world
async def test_a_standby_takes_over_and_gives_way_again(world):
    await follow_two_bridges(world)
    world.kill(2)
    await world.settles_on(2, 3)
    world.bridge(2, "old", [10])
    await world.settles_on(2, 3, 2)


@in_a_world
async def test_a_standby_does_not_give_way_to_a_bridge_that_knows_less(world):
    await follow_two_bridges(world)
    world.kill(2)
    await world.settles_on(2, 3)
    world.bridge(2, "old", [])
    await world.settles_on(2, 3)
    world.kill(2)
    await world.settles_on(2, 3)
    world.bridge(2, "old", [10])
    await world.settles_on(2, 3, 2)


@in_a_world
async def test_only_the_first_name_starts_an_upgrade(world):
    world.names = {"head": [2], "standby": [3, 4]}
    world.bridge(2, "old", [10])
    world.bridge(3, "new", [11])
    world.bridge(4, "old", [10])
    world.bridge(5, "new", [11])
    world.follow("head", "standby")
    await world.settles_on(2)
    world.kill(2)
    await world.settles_on(2, 4)
    world.names["head"] = [5]
    await world.settles_on(2, 4, 5)


@in_a_world
async def test_a_cluster_without_a_bridge_is_left_only_when_no_replica_answers(world):
    world.names = {"head": [2], "standby": [3]}
    world.bridge(2, "old", [10])
    world.bridge(3, "new", [11])
    world.follow("head", "standby")
    await world.settles_on(2)
    world.kill(2)
    await world.settles_on(2)
    world.kill(10)
    await world.settles_on(2, 3)


@in_a_world
async def test_a_new_cluster_needs_half_of_its_replicas_within_reach(world):
    world.names = {"head": [2]}
    world.bridge(2, "old", [10])
    world.bridge(3, "empty")
    world.bridge(4, "new", [11, 12, 13], reachable=[11])
    world.follow("head")
    await world.settles_on(2)
    for unfit in (3, 4):
        world.names["head"] = [unfit]
        await world.settles_on(2)
    world.replica(12)
    await world.settles_on(2, 4)


@in_a_world
async def test_failover_works_while_names_fail_to_resolve(world):
    await follow_two_bridges(world)
    world.names = {"head": [], "standby": []}
    world.kill(2)
    await world.settles_on(2, 3)


@in_a_world
async def test_failover_works_while_lookups_hang_and_they_do_not_pile_up(world):
    await follow_two_bridges(world)
    world.dns_works.clear()
    lookups = world.lookups
    world.kill(2)
    await world.settles_on(2, 3)
    world.bridge(2, "old", [10])
    await world.settles_on(2, 3, 2)
    assert world.lookups - lookups <= 2


@in_a_world
async def test_a_wrong_token_at_the_start_is_fatal(world):
    world.names = {"head": [2]}
    world.bridge(2, "old", token="another")
    world.follow("head")
    with pytest.raises(UserError, match="same GATEWAY_TOKEN"):
        await world.task


@in_a_world
async def test_a_name_that_cannot_exist_is_fatal(world):
    world.follow("head..svc")
    with pytest.raises(UserError, match="correct --bridge"):
        await world.task


@in_a_world
async def test_a_client_that_is_cancelled_as_a_dial_ends_stops(world):
    async def dial(*_, **__):
        world.task.cancel()
        raise ConnectionRefusedError

    world.names["head"] = [2]
    with mock.patch.object(bridge_client, "dial", dial):
        world.follow("head")
        await asyncio.wait([world.task])
        await asyncio.sleep(0.2)
    assert world.lookups == 1
