"""The agent's keys, lease and reports."""

import subprocess
import sys

import pytest

from gateway.agent import agent
from gateway.agent.agent import Bootstrap
from gateway.agent.call import MethodShape
from gateway.wire.frames import Stats
from gateway.wire.handshake import HandshakeError
from tests.unit.agent.replica import SECRET, echo, on_a_loop, replica_of, until


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(agent, "_TICK", 0.005)


@on_a_loop
async def test_a_key_lasts_until_a_renewal_finds_its_lease_over():
    async with replica_of(echo) as replica:
        replica.renew("new", lease=600)
        await replica.connect(SECRET)
        replica.renew("new", lease=0)
        replica.renew("new", lease=600)
        await replica.connect("new")
        with pytest.raises(HandshakeError):
            await replica.connect(SECRET)


@on_a_loop
async def test_an_unused_agent_removes_itself():
    async with replica_of(echo, lease=0.01) as replica:
        await until(lambda: replica.agent.removed)
        assert replica.slots.watcher is None


@on_a_loop
async def test_running_calls_are_reported_to_the_autoscaler_and_to_workers():
    async with replica_of(echo, 5) as replica:
        worker = await replica.connect()
        worker.open(1, more=True)
        worker.open(2, more=True)
        await until(lambda: pytest.approx(2) in replica.load_samples)
        await until(lambda: any(stats.load == 2 for stats in worker.received(Stats)))


def test_a_bootstrap_is_decoded_from_plain_mappings():
    shape = {"request_class": ("m", "C"), "server_streams": True, "client_streams": False}
    fields = {"host": "h", "ports": (1, 2), "keys": [b"k"], "identity": None, "lease": 5.0}
    decoded = Bootstrap.decode(fields | {"grpc_methods": {"/S/M": shape}})
    assert decoded == Bootstrap(
        **fields, grpc_methods={"/S/M": MethodShape(False, True, ("m", "C"))}
    )


def test_the_agent_loads_without_ray():
    code = "import sys, gateway.agent.agent; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
