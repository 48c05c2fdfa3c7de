"""One replica of several fails or stops, or a request ends the only one."""

import asyncio
import contextlib
import os
import signal

import grpc
import pytest

from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.apps.probe import Probe, deployment, probe
from tests.support.grpc_client import connect
from tests.support.load import Load
from tests.support.process import eventually

BALANCERS = ["least-load", "round-robin"]


class Sickly(Probe):
    sick = ""

    async def describe(self, request):
        await self.suffer()
        return await super().describe(request)

    async def Unary(self, note, grpc_context):
        if self.sick == "sets a code":
            grpc_context.set_code(grpc.StatusCode.INTERNAL)
        await self.suffer()
        return note

    async def suffer(self):
        if self.sick == "raises":
            raise ValueError("this replica is sick")
        if self.sick == "hangs":
            await asyncio.Event().wait()


def set_sick(actor, sick):
    actor._replica_impl._user_callable_wrapper.user_callable.sick = sick


@pytest.fixture(scope="module")
def trio(cluster, deploy):
    deploy(
        trio=lambda: deployment(Sickly, num_replicas=3, health_check_timeout_s=600).bind(""),
        fatal=probe(health_check_period_s=2),
    )
    return cluster.replicas("trio")


@pytest.fixture(scope="module")
def gateways(trio, start_module_gateway):
    configs = ({"apps": {"trio": {"balance": balance}}} for balance in BALANCERS)
    return [start_module_gateway(config=config) for config in configs]


def ejected(gateway, http):
    apps = http.get(f"{gateway.admin_url}/status").json()["applications"]
    (deployment,) = next(app["deployments"] for app in apps if app["name"] == "trio")
    return {r["id"]: r["ejected"] for r in deployment["replicas"] if r["ejected"]}


def replicas_that_answer(gateway, http):
    answers = [http.get(f"{gateway.url}/trio") for _ in range(30)]
    assert {answer.status_code for answer in answers} == {200}
    return {answer.json()["replica"] for answer in answers}


def test_a_stopped_replica_leaves_the_rotation_until_it_speaks(trio, gateways, http):
    stopped, everyone = trio[0], {replica["replica_id"] for replica in trio}
    for gateway in gateways:
        eventually(lambda g=gateway: replicas_that_answer(g, http) == everyone)
    with contextlib.ExitStack() as stack:
        stack.callback(os.kill, stopped["pid"], signal.SIGCONT)
        os.kill(stopped["pid"], signal.SIGSTOP)
        for gateway in gateways:
            eventually(lambda g=gateway: ejected(g, http) == {stopped["replica_id"]: "silent"})
            assert replicas_that_answer(gateway, http) == everyone - {stopped["replica_id"]}
    for gateway in gateways:
        eventually(lambda g=gateway: replicas_that_answer(g, http) == everyone)


def test_a_failing_replica_is_ejected_and_named(cluster, trio, gateways, http):
    sick = trio[1]
    cluster.in_replica(sick, set_sick, "raises")
    for gateway in gateways:
        with Load(f"{gateway.url}/trio", clients=2):
            eventually(lambda g=gateway: ejected(g, http) == {sick["replica_id"]: "failing"})
        eventually(lambda g=gateway: sick["replica_id"] not in replicas_that_answer(g, http))
        series = 'gateway_ejections_total{application="trio",deployment="Sickly",reason="failing"}'
        assert series in http.get(f"{gateway.admin_url}/metrics").text


@pytest.mark.parametrize("sickness", ["raises", "sets a code", "hangs"])
def test_a_replica_that_fails_grpc_calls_is_ejected(cluster, trio, start_gateway, http, sickness):
    sick = trio[1]
    cluster.in_replica(sick, set_sick, sickness)
    gateway = start_gateway(config={"apps": {"trio": {"balance": "round-robin", "timeout": 0.5}}})
    with connect(gateway.grpc) as channel:

        def is_ejected():
            call = EchoStub(channel).Unary.future
            for pending in [call(Note(), metadata=[("application", "trio")]) for _ in range(12)]:
                pending.exception()
            return ejected(gateway, http) == {sick["replica_id"]: "failing"}

        eventually(is_ejected)


def test_a_clients_short_timeout_ejects_nobody(cluster, trio, start_gateway, http):
    cluster.in_replica(trio[1], set_sick, "hangs")
    gateway = start_gateway(config={"apps": {"trio": {"balance": "round-robin", "timeout": 60}}})
    hurried = {"x-request-timeout-seconds": "0.1"}
    statuses = [http.get(f"{gateway.url}/trio", headers=hurried).status_code for _ in range(90)]
    assert statuses.count(408) >= 25
    assert ejected(gateway, http) == {}


def test_a_get_that_ends_the_only_replica_does_not_end_its_successor(cluster, trio, gateway, http):
    assert http.get(f"{gateway.url}/fatal/exit?tag=poison").status_code == 500
    counts = http.get(f"{gateway.url}/fatal/counts")
    assert counts.status_code == 200
    assert "poison started" not in counts.json()
