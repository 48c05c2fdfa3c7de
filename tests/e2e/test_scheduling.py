"""Who gets a replica's slot, and when."""

import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.apps.probe import probe
from tests.support.process import eventually
from tests.support.raw import Connection
from tests.support.watch import application, metric

pytestmark = pytest.mark.usefixtures("api")


@pytest.fixture(scope="module")
def four(deploy, gateway, http):
    """Four replicas of one slot."""
    deploy(four=probe(num_replicas=4, max_ongoing_requests=1))
    seen = set()
    eventually(
        lambda: seen.add(http.get(f"{gateway.url}/four").json()["replica"]) or len(seen) == 4
    )


@contextlib.contextmanager
def looping_clients(ports, target):
    """One client for each port. Yields their counts of answers so far."""
    answers, stop = [0] * len(ports), threading.Event()

    def loop(number):
        with Connection(ports[number]) as client:
            while not stop.is_set():
                assert client.get(target).answer().status == 200
                answers[number] += 1

    with ThreadPoolExecutor(len(ports)) as pool:
        clients = [pool.submit(loop, number) for number in range(len(ports))]
        try:
            yield answers
        finally:
            stop.set()
        for client in clients:
            client.result()


def send_in_turn(gateway, app, client, query):
    """Returns once the gateway has the request, so that the next one cannot overtake it."""

    def arrived():
        now = application(gateway, app)
        (ingress,) = now["deployments"]
        return now["requests"] + ingress["queued"] + sum(r["ongoing"] for r in ingress["replicas"])

    before = arrived()
    client.get(f"/{app}?{query}")
    eventually(lambda: arrived() > before, interval=0.002)


@pytest.mark.parametrize("workers", [1, 4])
def test_five_clients_share_one_slot_evenly(start_gateway, counts, workers):
    gateway = start_gateway("--workers", workers)
    eventually(lambda: "Try" in gateway.log)
    with looping_clients([gateway.port] * 5, "/single?sleep=0.02") as answers:
        eventually(lambda: sum(answers) >= 100)
    # Workers take turns, so a client that shares its worker with three others gets an eighth.
    assert min(answers) >= (18 if workers == 1 else 9)
    assert counts("single")["most at once"] == 1


def test_no_kind_of_caller_is_starved_of_the_only_slot(cluster, gateway, uvloop_gateway, counts):
    def call_by_handle():
        from ray import serve

        handle = serve.get_app_handle("single")
        return [handle.identity.remote().result(timeout_s=30)["app"] for _ in range(5)]

    ports = [gateway.port] * 3 + [uvloop_gateway.port]
    with looping_clients(ports, "/single?sleep=0.02") as answers:
        eventually(lambda: min(answers) >= 5)
        assert cluster.call(call_by_handle) == ["single"] * 5
        with looping_clients([cluster.proxy_port], "/single?sleep=0.02") as through_proxy:
            before = list(answers)
            eventually(lambda: through_proxy[0] >= 5)
            eventually(
                lambda: all(now >= then + 5 for now, then in zip(answers, before, strict=True))
            )
    assert counts("single")["most at once"] == 1


def test_waiting_requests_run_in_order_of_arrival(gateway, counts, tag):
    with contextlib.ExitStack() as stack:
        holder, *clients = (stack.enter_context(Connection(gateway.port)) for _ in range(13))
        send_in_turn(gateway, "single", holder, "sleep=600")
        for number, client in enumerate(clients):
            send_in_turn(gateway, "single", client, f"tag={tag}-{number}")
        holder.close()
        assert [client.answer().status for client in clients] == [200] * 12
    assert counts("single")["order"][-12:] == [f"{tag}-{number}" for number in range(12)]


@pytest.mark.usefixtures("four")
@pytest.mark.parametrize("requests", [4, 12])
def test_a_burst_uses_every_free_slot(gateway, requests):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Connection(gateway.port)) for _ in range(requests)]
        for client in clients:
            send_in_turn(gateway, "four", client, "sleep=0.5")
        replicas = [client.answer().json()["replica"] for client in clients]
    rounds = [set(replicas[start : start + 4]) for start in range(0, requests, 4)]
    assert [len(used) for used in rounds] == [4] * (requests // 4)


@pytest.mark.usefixtures("four")
def test_round_robin(start_gateway, http):
    gateway = start_gateway(config={"apps": {"four": {"balance": "round-robin"}}})
    replicas = [http.get(f"{gateway.url}/four").json()["replica"] for _ in range(12)]
    assert len(set(replicas)) == 4
    assert replicas == replicas[:4] * 3


@pytest.mark.usefixtures("four")
def test_separate_gateways_agree_on_a_sessions_replica(cluster, start_gateway, http):
    gateways = [start_gateway(config={"apps": {"four": {"balance": "session"}}}) for _ in range(2)]

    actors = {each["replica_id"]: each for each in cluster.replicas("four")}

    def is_free(gateway, replica_id):
        (ingress,) = application(gateway, "four")["deployments"]
        assert [r["ongoing"] for r in ingress["replicas"] if r["id"] == replica_id] == [0]
        return cluster.in_replica(
            actors[replica_id], lambda actor: not actor._replica_impl._semaphore.locked()
        )

    def replica(gateway, session):
        answer = http.get(f"{gateway.url}/four", headers={"x-session-id": session}).json()
        # A full replica is passed over, and its slot is freed after the answer.
        eventually(lambda: is_free(gateway, answer["replica"]), interval=0.002)
        return answer["replica"]

    homes = {f"s{n}": replica(gateways[0], f"s{n}") for n in range(30)}
    assert {session: replica(gateways[1], session) for session in homes} == homes
    assert max(Counter(homes.values()).values()) < 20
    with Connection(gateways[0].port).get("/four?sleep=600", "x-session-id: s0"):
        eventually(lambda: metric(gateways[0], "ray_serve_num_ongoing_http_requests"))
        assert replica(gateways[0], "s0") != homes["s0"]


def test_applications_come_and_go_under_an_open_connection(cluster, gateway):
    with Connection(gateway.port) as client:
        assert client.get("/probe/late").answer().json()["app"] == "probe"
        cluster.deploy(late=probe(), routes={"late": "/probe/late"})
        try:
            eventually(lambda: client.get("/probe/late").answer().json()["app"] == "late")
        finally:
            cluster.delete("late")
        eventually(lambda: client.get("/probe/late").answer().body.startswith(b'{"app":"probe"'))
