import contextlib
import time

import pytest

from tests.e2e.policy.keys import bearer, key
from tests.support.callers import Caller, call
from tests.support.gateways import Bridge, Gateway
from tests.support.load import Load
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


RATE = 40


def admitted(loads, start, seconds):
    """Per second, once that time has passed."""
    time.sleep(max(0, start + seconds - time.monotonic()))
    times = [success.at for load in loads for success in list(load.successes)]
    return sum(start <= at < start + seconds for at in times) / seconds


def test_gateways_share_a_limit_and_keep_their_shares_without_the_bridge(cluster):
    config = {"keys": [key("fleet", requests_per_second=RATE, burst=10)]}
    with contextlib.ExitStack() as stack:
        bridge = stack.enter_context(Bridge(cluster))
        gateways = [
            stack.enter_context(Gateway(cluster.home, bridges=[bridge], config=config))
            for _ in range(2)
        ]
        first, second = (f"{gateway.wait_until_ready().url}/probe" for gateway in gateways)
        # Equal shares would admit at most 25 a second of this, and no sharing 45.
        heavy = stack.enter_context(Load(first, clients=4, pause=0.02, headers=bearer("fleet")))
        light = stack.enter_context(Load(second, clients=1, pause=0.2, headers=bearer("fleet")))
        loads = (heavy, light)
        heavy.wait_for_more(2 * RATE)

        start = time.monotonic()
        steady = admitted(loads, start, 5)
        heavy.urls, light.urls = [second], [first]
        across_the_swap = admitted(loads, start, 10)

        bridge.stop()
        start = time.monotonic()
        alone = admitted(loads, start, 3)
        # Without their shares, two busy gateways would now admit twice the limit.
        heavy.urls = [first, second]
        both_busy = admitted(loads, start + 3, 4)

    rates = {"steady": steady, "swap": across_the_swap, "alone": alone, "both busy": both_busy}
    print(f"Admitted a second, of {RATE}: {rates}")
    assert rates == dict.fromkeys(rates, pytest.approx(RATE, rel=0.15))
    assert {failure.status for load in loads for failure in load.failures} == {429}
