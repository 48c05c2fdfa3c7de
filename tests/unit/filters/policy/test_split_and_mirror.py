import hashlib
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.filters.mirror import MAX_COPIES
from tests.support.callers import Caller, bearer, call, key
from tests.support.process import eventually
from tests.support.watch import metric

MIB = 2**20


def test_a_split_follows_its_percentages_and_metrics_name_who_answered(door, configure):
    def counted():
        return Counter(
            {
                app: metric(door, "ray_serve_num_http_requests_total", application=app)
                for app in ("outer", "inner")
            }
        )

    configure(apps={"outer": {"split": {"outer": 75, "inner": 25}}})
    before = counted()
    with Caller(door, "http") as caller:
        answered = Counter(caller.call("outer").seen["app"] for _ in range(400))
    assert 55 < answered["inner"] < 145  # five standard deviations
    eventually(lambda: counted() - before == answered)


def test_a_session_stays_with_its_application(door, configure, protocol):
    def apps(protocol):
        sessions = ({"x-session-id": f"user-{number}"} for number in range(16))
        return [call(door, protocol, "outer", session).seen["app"] for session in sessions]

    configure(apps={"outer": {"split": {"outer": 50, "inner": 50}}})
    first = apps(protocol)
    assert set(first) == {"outer", "inner"}
    assert apps("http") == first


def test_a_request_stays_unless_its_key_may_use_the_target(door, configure, protocol, via):
    keys = [key("both"), key("one", apps=["outer"])]
    configure(keys, {"outer": {"auth": "none", "split": {"inner": 100}}}, via)
    callers = ({}, bearer("one"), bearer("both"))
    answered = [call(door, protocol, "outer", headers).seen["app"] for headers in callers]
    assert answered == ["outer", "outer", "inner"]


def test_a_missing_target_costs_nothing_and_earns_a_warning(door, configure, http):
    configure(apps={"outer": {"split": {"iner": 100}, "mirror": {"nowhere": 100}}})
    assert call(door, "http", "outer").seen["app"] == "outer"
    warning = "names iner, but the cluster has no such application; did you mean inner?"
    assert warning in http.get(f"{door.admin_url}/status").text
    eventually(lambda: warning in door.log and "names nowhere" in door.log)


@pytest.mark.parametrize("size", [10, 3 * MIB])
def test_a_mirror_gets_the_whole_request(door, configure, protocol, via, journal, size):
    configure(apps={"outer": {"mirror": {"inner": 100}}}, via=via)
    body = os.urandom(size)
    with Caller(door, protocol) as caller:
        assert caller.call("outer", journal.headers, body).seen["app"] == "outer"
        (copy,) = eventually(lambda: journal.entries("inner"))
    assert copy["sha256"] == hashlib.sha256(body).hexdigest()
    assert copy.get("path") == (None if protocol == "grpc" else "/outer/inner/page")


@pytest.mark.parametrize(("protocol", "code"), [("http", "200"), ("grpc", "OK")])
def test_metrics_count_a_copy_under_the_mirror(door, configure, protocol, code):
    def counted():
        name = f"ray_serve_num_{protocol}_requests_total"
        return metric(door, name, application="narrow", status_code=code)

    configure(apps={"outer": {"mirror": {"narrow": 100}}})
    before = counted()
    call(door, protocol, "outer")
    eventually(lambda: counted() == before + 1)


def test_a_mirror_gets_its_share(door, configure, journal):
    configure(apps={"outer": {"mirror": {"inner": 25}}})
    with Caller(door, "http") as caller:
        for _ in range(400):
            caller.call("outer", journal.headers)
    call(door, "http", "inner")  # On the same link, so behind the copies.
    assert 55 < len(journal.entries("inner")) < 145


def test_a_slow_or_failing_mirror_does_not_show(door, configure, protocol, via, journal):
    configure(apps={"outer": {"mirror": {"inner": 100}}}, via=via)
    for trouble, event in (
        (journal.holding_in("inner"), "holding"),
        ({"x-fail": "inner"}, "served"),
    ):
        with Caller(door, protocol) as caller:
            assert caller.call("outer", journal.headers | trouble).seen["app"] == "outer"
            eventually(lambda event=event: journal.entries("inner", event))
            assert caller.call("outer").seen["app"] == "outer"


def test_copies_for_a_stuck_mirror_are_bounded(door, configure, journal):
    def dropped():
        return metric(door, "gateway_mirrors_dropped_total", application="inner")

    configure(apps={"outer": {"mirror": {"inner": 100}}})
    before = dropped()
    with Caller(door, "http") as caller:
        assert caller.call("outer", journal.holding_in("inner"), bytes(48 * MIB)).status == 200
        eventually(lambda: dropped() == before + 1)
        for _ in range(MAX_COPIES + 10):
            assert caller.call("outer", journal.holding_in("inner")).status == 200
    eventually(lambda: dropped() == before + 11)
    journal.release()
    eventually(lambda: len(journal.entries("inner")) == MAX_COPIES)


def test_waiting_copies_leave_the_queues_bytes_to_clients(door, configure, journal):
    configure(apps={"outer": {"mirror": {"narrow": 100}}}, limits={"max_queued_bytes": 1000})
    call(door, "http", "outer", journal.holding_in("narrow"))
    call(door, "http", "outer", journal.headers, body=bytes(900))
    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(call, door, "http", "narrow", body=bytes(900)) for _ in range(2)]
        eventually(lambda: any(client.done() for client in clients))
        journal.release()
    assert sorted(client.result().status for client in clients) == [200, 503]


def test_the_copy_of_a_websocket_ends_with_it(door, configure, journal):
    configure(apps={"outer": {"mirror": {"narrow": 100}}})
    for headers in ({"x-close": "outer"}, {}):
        assert call(door, "websocket", "outer", headers).status == 200
        assert call(door, "http", "narrow", {"x-request-timeout-seconds": "30"}).status == 200


def test_a_guarded_mirror_needs_a_key_that_lists_it(door, configure, protocol, journal):
    keys = [key("a"), key("b", apps=["outer"])]
    configure(keys, {"outer": {"auth": "none", "mirror": {"inner": 100}}})
    with Caller(door, protocol) as stranger, Caller(door, protocol) as known:
        stranger.call("outer", journal.headers)
        call(door, protocol, "outer", journal.headers | bearer("b"))
        known.call("outer", journal.headers | bearer("a"))
        (copy,) = eventually(lambda: journal.entries("inner"))
    assert dict(copy["headers"])["x-gateway-key-name"] == "a"
    assert "sk-" not in str(copy)
