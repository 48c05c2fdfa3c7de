import contextlib
import time

from tests.support.callers import Caller, bearer, call, key
from tests.support.process import eventually

# Too slow to refill during a test.
TRICKLE = 0.001


def test_a_burst_and_then_429_with_retry_after(door, configure, protocol, via):
    name = f"{protocol}-{via}"
    configure([key(name, requests_per_second=TRICKLE, burst=3), key("other")], via=via)
    answers = [call(door, protocol, "outer", bearer(name)) for _ in range(5)]
    assert [answer.status for answer in answers] == [200, 200, 200, 429, 429]
    assert 900 < int(answers[-1].headers["retry-after"]) <= 1000
    assert call(door, protocol, "outer", bearer("other")).status == 200


def test_waiting_for_retry_after_is_enough(door, configure):
    configure([key("patient", requests_per_second=1)])

    def refusal():
        return call(door, "http", "outer", bearer("patient")).headers.get("retry-after")

    time.sleep(int(eventually(refusal)))
    assert refusal() is None


def test_a_reload_refills_only_a_limit_that_changed(door, configure):
    def statuses():
        return [call(door, "http", "outer", bearer(name)).status for name in ("same", "raised")]

    same = key("same", requests_per_second=TRICKLE)
    configure([same, key("raised", requests_per_second=TRICKLE)])
    assert (statuses(), statuses()) == ([200, 200], [429, 429])
    configure([key("raised", requests_per_second=2 * TRICKLE), same])
    assert statuses() == [429, 200]


@contextlib.contextmanager
def paused(process):
    process.suspend()
    try:
        eventually(lambda: process.status() == "stopped")
        yield
    finally:
        process.resume()


def test_a_limit_holds_across_workers(start_gateway):
    limit = {"requests_per_second": TRICKLE, "burst": 5}
    by_address = {"auth": "none", "per_address": limit}
    keys = [key("shared", **limit), key("narrow", max_concurrent=1)]
    config = {"keys": keys, "apps": {"outer": by_address}}
    gateway = start_gateway("--workers", 2, config=config)
    first, second = gateway.wait_for(lambda: len(gateway.workers()) == 2 and gateway.workers())

    def statuses(count):
        of_key = [call(gateway, "http", "probe", bearer("shared")).status for _ in range(count)]
        assert [call(gateway, "http", "outer").status for _ in range(count)] == of_key
        return of_key

    with Caller(gateway, "websocket") as socket:
        with paused(first):
            assert statuses(3) == [200, 200, 200]
            assert socket.call("inner", bearer("narrow")).status == 200
        with paused(second):
            assert statuses(3) == [200, 200, 429]
            assert call(gateway, "http", "inner", bearer("narrow")).status == 429
    eventually(lambda: call(gateway, "http", "inner", bearer("narrow")).status == 200)
