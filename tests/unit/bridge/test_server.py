"""What a bridge starts, and when it gives out its first table."""

import asyncio
import socket
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from gateway.bridge import controller, server
from gateway.bridge.server import Bridge
from gateway.config.settings import ClusterSettings
from gateway.control.records import ClusterOptions
from gateway.ray_compat.driver import Node
from gateway.ray_compat.driver.descriptions import ClusterDescription, Proxies
from tests.unit.bridge.test_table import FIRST, OPTIONS

CLUSTER = ClusterDescription(OPTIONS, Proxies((), "127.0.0.1", 8000, 9000), {}, ())


@pytest.fixture
def seconds_to_settle(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(server, "time", clock)
    monkeypatch.setattr(controller, "time", clock)

    def run(description=CLUSTER, unheard=(), answers_at=lambda second: True):
        bridge = Bridge(ClusterSettings(), ["secret"], Node())
        table, watch = bridge._table, bridge._watch
        table.snapshot.options, table._published = ClusterOptions("cluster"), set(unheard)
        watch.controller, watch.view.description = object(), description
        for clock.now in range(1000):
            if answers_at(clock.now):
                watch.contact_at = clock.now
            if bridge._has_settled():
                return clock.now
        return None

    return run


def test_a_whole_table_goes_out_at_once(seconds_to_settle):
    assert seconds_to_settle() == 0


def test_a_deployment_that_is_never_announced_holds_it_up_briefly(seconds_to_settle):
    assert seconds_to_settle(unheard=[FIRST]) == 11


def test_so_do_proxies_that_the_controller_does_not_know_yet(seconds_to_settle):
    assert seconds_to_settle(CLUSTER._replace(knows_proxies=False)) == 11


def test_the_time_without_a_controller_does_not_count(seconds_to_settle):
    assert seconds_to_settle(unheard=[FIRST], answers_at=lambda second: not 0 < second <= 40) == 51


def test_the_wait_for_a_recovering_controller_has_a_bound(seconds_to_settle):
    assert seconds_to_settle(CLUSTER._replace(is_recovering=True), unheard=[FIRST]) == 121


@pytest.mark.parametrize("meter", [True, False])
def test_only_a_bridge_with_the_meter_on_samples_replicas(monkeypatch, meter):
    bridge = Bridge(ClusterSettings(meter=meter), ["secret"], Node())
    monkeypatch.setattr(server.Sampler, "run", sample := AsyncMock())
    bridge._watch.run = bridge._publish_changes = bridge._send_heartbeats = AsyncMock()
    with socket.create_server(("127.0.0.1", 0)) as sock:
        asyncio.run(asyncio.wait_for(bridge.serve(sock), 10))
    assert sample.await_count == meter
