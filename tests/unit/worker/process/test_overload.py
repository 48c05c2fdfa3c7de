"""Queues are bounded in count, bytes and time, and what is abandoned never runs."""

import contextlib
from collections import Counter

from tests.support.process import eventually
from tests.support.raw import Connection
from tests.support.watch import metric


@contextlib.contextmanager
def holding_the_slot(gateway):
    with Connection(gateway.port).get("/single/stream?pause=600") as holder:
        holder.begin()
        yield holder


def queued(gateway):
    return metric(gateway, "ray_serve_deployment_queued_queries")


def test_the_excess_is_refused_at_once_and_health_checks_still_answer(start_gateway, http):
    gateway = start_gateway(config={"limits": {"max_queued": 10}})
    with holding_the_slot(gateway) as holder, contextlib.ExitStack() as stack:
        waiting = [stack.enter_context(Connection(gateway.port)).get("/single") for _ in range(10)]
        eventually(lambda: queued(gateway) == 10)
        excess = [http.get(f"{gateway.url}/single") for _ in range(100)]
        assert {(a.status_code, a.headers["retry-after"]) for a in excess} == {(503, "1")}
        for path in ("/-/healthz", "/probe"):
            assert http.get(gateway.url + path).status_code == 200
        holder.close()
        assert [client.answer().status for client in waiting] == [200] * 10


def test_waiting_is_bounded_in_time_and_in_bytes(start_gateway, http):
    gateway = start_gateway(config={"limits": {"queue_timeout": "2s", "max_queued_bytes": "1MB"}})
    with holding_the_slot(gateway), contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Connection(gateway.port)) for _ in range(3)]
        for client in clients:
            client.post("/single", bytes(400_000))
        answers = [client.answer() for client in clients]
    assert {(answer.status, answer.header("retry-after")) for answer in answers} == {(503, "1")}
    assert Counter(b"bodies fill" in answer.body for answer in answers) == {True: 1, False: 2}


def test_abandoned_uploads_never_run(gateway, counts, tag):
    body = bytes(5_000_000)
    with holding_the_slot(gateway):
        for _ in range(10):
            with contextlib.ExitStack() as stack:
                for _ in range(20):
                    stack.enter_context(Connection(gateway.port)).post(f"/single?tag={tag}", body)
        eventually(lambda: queued(gateway) == 0)
    assert not counts("single")[f"{tag} started"]
