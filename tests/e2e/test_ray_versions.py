"""What each release of Ray does in a way of its own, and would get wrong in silence."""

import contextlib
import re

import pytest

from tests.apps import batched_calls
from tests.apps.echo_pb2 import Note
from tests.apps.probe import probe
from tests.e2e import ray_versions
from tests.support.grpc_client import outcome
from tests.support.process import ROOT, eventually
from tests.support.raw import Connection

pytestmark = pytest.mark.smoke


def autoscaled(look_back, interval):
    scaling = {"max_replicas": 1, "look_back_period_s": look_back, "metrics_interval_s": interval}
    return probe(max_ongoing_requests=3, autoscaling_config=scaling)


@pytest.fixture(scope="module", autouse=True)
def _apps(deploy):
    deploy(nimble=autoscaled(1, 0.5), steady=autoscaled(600, 100), batched=batched_calls.build)


@contextlib.contextmanager
def held_requests(cluster, gateway, app, count):
    """Open requests that end together when the block does."""
    (replica,) = cluster.replicas(app)

    def open_gate(actor):
        instance = actor._replica_impl._user_callable_wrapper.user_callable
        gate = instance.gates["held"]
        gate._loop.call_soon_threadsafe(gate.set)

    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Connection(gateway.port)) for _ in range(count)]
        for client in clients:
            client.get(f"/{app}?gate=held")
        yield
        eventually(lambda: cluster.in_replica(replica, _running) == 3)
        cluster.in_replica(replica, open_gate)
        assert {client.answer().status for client in clients} == {200}


def _running(actor):
    return actor._replica_impl._user_callable_wrapper.user_callable.running


def test_the_autoscaler_counts_running_and_queued_requests_once(cluster, gateway):
    with held_requests(cluster, gateway, "nimble", 5):
        eventually(lambda: cluster.demand("nimble", "Probe") == pytest.approx(5, abs=0.1))
    eventually(lambda: cluster.demand("nimble", "Probe") == 0)


def test_a_short_burst_is_spread_over_the_autoscalers_window(cluster, gateway):
    with held_requests(cluster, gateway, "steady", 60):
        eventually(lambda: cluster.demand("steady", "Probe") > 0)
    # Until the next regular report, in 100 s, the burst must not pass for a lasting load.
    eventually(lambda: cluster.demand("steady", "Probe") < 5, 30)


def test_the_client_that_started_a_batch_loop_cancels_nobody_elses_calls(gateway, http, counts):
    first = Connection(gateway.port).get("/batched/double/1")
    eventually(lambda: counts("batched")["arrived"] == 1)
    with Connection(gateway.port).get("/batched/double/2") as second:
        eventually(lambda: counts("batched")["batches"] == 1)
        first.close()
        eventually(lambda: counts("batched")["cancelled"] == 1)
        http.get(f"{gateway.url}/batched/open")
        answer = second.answer()
    assert (answer.status, answer.body) == (200, b"4")


def test_a_replica_names_a_route_by_its_template(cluster, gateway, http):
    for url in (cluster.proxy_url, gateway.url):
        assert http.get(f"{url}/batched/route/a").json() == "/batched/route/{name}"


@pytest.mark.parametrize("method", ["ClientStream", "Bidi"])
def test_client_streams_work_or_are_refused_with_the_reason(gateway, ray_version, method):
    result = outcome(gateway.grpc, method, [Note(text="a")], [("application", "probe")])
    if ray_version >= (2, 55):
        assert result[1] == "OK"
    else:
        assert result[1:3] == ("UNIMPLEMENTED", "Client streams need Ray 2.55 or later.")


def test_the_tables_of_tests_name_only_tests_that_exist():
    for name in (*ray_versions.SMOKE, *ray_versions.NEEDS):
        file, function = re.match(r"(.+)::(\w+)", name).groups()
        assert f"def {function}(" in (ROOT / "tests/e2e" / file).read_text(), name
