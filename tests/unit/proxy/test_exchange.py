"""The exchange and its filter chain, between a client and an upstream that the test plays."""

import hashlib
import random
from functools import partial

import pytest

from gateway.base.errors import REPLICA_LOST, ErrorFormat
from gateway.base.request import GRPC, HTTP, WEBSOCKET
from gateway.base.stream import BadResponse
from gateway.control.messages import ConfigUpdate
from gateway.proxy.filter import HOLD, Filter
from tests.unit.agent.replica import on_a_loop
from tests.unit.rig import Client, Plane

PHASES = ["request_head", "request_body", "dispatch", "response_head", "response_body", "end"]


class Replica:
    """An `Upstream` that notes its calls."""

    def __init__(self):
        self.calls, self.body = [], b""

    def on_request_body(self, data, end_stream):
        self.body += data + b"$" * end_stream

    def __getattr__(self, name):
        return lambda: self.calls.append(name)


class Spy(Filter):
    def __init__(self, name, journal, exchange, holds=False, raises_in=None):
        super().__init__(exchange)
        self.name, self.journal, self.holds, self.raises_in = name, journal, holds, raises_in

    def note(self, phase, result=None):
        self.journal.append(f"{self.name} {phase}")
        if phase == self.raises_in:
            raise ZeroDivisionError
        return result

    def on_request_head(self):
        return self.note("request_head", HOLD if self.holds else None)

    def on_request_body(self, data, end_stream):
        return self.note("request_body", data + self.name.encode())

    def on_dispatch(self):
        self.note("dispatch")

    def on_response_head(self, status, headers):
        return self.note("response_head", headers)

    def on_response_body(self, data, end_stream):
        return self.note("response_body", data + self.name.encode())

    def on_end(self):
        self.note("end")


def start(*filters, config=None, **options):
    """Opens a request whose upstream is a `Replica`."""
    plane, replica = Plane(config), Replica()
    plane.router.route("app").filters = [lambda e: setattr(e, "upstream", replica), *filters]
    client = plane.open(**options)
    return plane, client, client.stream, replica


def recorded(plane):
    """The outcome of each request that has ended."""
    counts = plane.recorder.take_report().counts
    ended = [(labels[-1], n) for name, labels, n in counts if name.endswith("_requests")]
    return [outcome for outcome, n in ended for _ in range(int(n))]


@on_a_loop
async def test_a_route_without_a_policy_has_no_filter():
    assert Plane().router.route("app").filters == ()
    plane = Plane({"apps": {"other": {"cors": {"origins": ["*"]}}}}, apps=["app", "other"])
    assert [len(plane.router.route(name).filters) for name in ("app", "other")] == [0, 1]


@on_a_loop
async def test_a_new_configuration_rebuilds_the_chain():
    plane = Plane()
    assert plane.open().status is None
    key = {"name": "a", "sha256": hashlib.sha256(b"secret").hexdigest()}
    plane.tell(ConfigUpdate({"keys": [key]}, {"a": 0}))
    assert plane.open().status == 401
    assert plane.open(headers=[(b"x-api-key", b"secret")]).status is None


@on_a_loop
async def test_the_request_passes_filters_in_order_and_the_response_in_reverse():
    journal = []
    plane, client, exchange, replica = start(*(partial(Spy, name, journal) for name in "ab"))
    exchange.on_request_body(b"in ", True)
    exchange.start()
    exchange.on_response_head(200, (), b"out ", True)
    assert journal == [f"{n} {p}" for p in PHASES[:3] for n in "ab"] + [
        f"{n} {p}" for p in PHASES[3:] for n in "ba"
    ]
    assert (replica.body, client.body, recorded(plane)) == (b"in ab$", b"out ba", ["200"])


@on_a_loop
async def test_a_local_reply_reaches_no_later_filter():
    class Teapot(Filter):
        def on_request_head(self):
            self.exchange.respond(418, (), b"tea")

    journal = []
    _, client, exchange, replica = start(partial(Spy, "a", journal), Teapot, partial(Spy, "b", []))
    exchange.start()
    assert (client.status, client.body) == (418, b"teaa")
    assert "start" not in replica.calls
    assert journal[-1] == "a end"


@on_a_loop
async def test_a_held_request_waits_with_a_bounded_body_and_loses_none_of_it():
    journal = []
    filters = partial(Spy, "a", journal, holds=True), partial(Spy, "b", journal)
    _, client, exchange, replica = start(*filters)
    exchange.on_request_body(b"1", False)
    exchange.start()
    assert not client.paused
    exchange.on_request_body(bytes(100_000), False)
    assert client.paused and not replica.calls and not replica.body
    assert not any(entry.startswith("b") for entry in journal)

    exchange.resume()
    exchange.on_request_body(b"2", True)
    assert not client.paused and replica.calls == ["start"]
    assert replica.body == b"1a" + bytes(100_000) + b"ab2ab$"
    with pytest.raises(RuntimeError, match="DISPATCHED"):
        exchange.resume()


@on_a_loop
async def test_a_held_request_times_out():
    hold = partial(Spy, "a", [], holds=True)
    plane, client, exchange, replica = start(hold, config={"apps": {"app": {"timeout": 0.01}}})
    exchange.start()
    await client.ended.wait()
    exchange.resume()
    assert (client.status, recorded(plane)) == (408, ["408"])
    assert "start" not in replica.calls


@on_a_loop
async def test_the_head_waits_while_a_filter_keeps_the_body_back():
    class Gather(Filter):
        body = b""

        def on_response_body(self, data, end_stream):
            self.body += data
            return self.body if end_stream else None

    _, client, exchange, _ = start(Gather)
    exchange.start()
    exchange.on_response_head(201, (), b"a", False)
    assert client.status is None
    exchange.on_response_body(b"b", True)
    assert (client.status, client.body) == (201, b"ab")


@pytest.mark.parametrize("phase", PHASES)
@on_a_loop
async def test_a_filter_that_raises_fails_its_own_request(phase, caplog):
    journal = []
    filters = partial(Spy, "a", journal), partial(Spy, "b", journal, raises_in=phase)
    plane, client, exchange, _ = start(*filters)
    exchange.on_request_body(b"", True)
    exchange.start()
    exchange.on_response_head(200, (), b"", True)
    status = 200 if phase == "end" else 500
    assert (client.status, recorded(plane)) == (status, [str(status)])
    assert journal[-2:] == ["b end", "a end"]
    assert "ZeroDivisionError" in caplog.text


@on_a_loop
async def test_a_failure_ends_a_response_that_has_no_room_for_the_error_event():
    class Strict(Client):
        def on_response_body(self, data, end_stream):
            if data == b"event":
                raise BadResponse("the body does not match its Content-Length")

    plane, client, exchange, _ = start(client=Strict())
    client.request.error_format = ErrorFormat(b"", bytes, event=lambda _: b"event")
    exchange.start()
    exchange.on_response_head(200, (), b"", False)
    exchange.on_failure(REPLICA_LOST)
    assert (client.failure, recorded(plane)) == (REPLICA_LOST, ["500"])


@on_a_loop
async def test_a_request_that_outlives_its_client_is_recorded_when_its_handler_ends():
    plane, _, exchange, replica = start(headers=[(b"x-request-disconnect-disabled", b"?1")])
    exchange.on_request_body(b"", True)
    exchange.start()
    exchange.on_client_gone()
    assert "hang_up" in replica.calls and "cancel" not in replica.calls
    assert recorded(plane) == []
    exchange.on_response_head(200, (), b"", True)
    assert recorded(plane) == ["499"]


@pytest.mark.parametrize("protocol", [HTTP, WEBSOCKET, GRPC])
@on_a_loop
async def test_every_order_of_events_ends_a_request_once(protocol):
    for seed in range(300):
        dice, journal = random.Random(seed), []
        holds = dice.random() < 0.5
        spy = partial(Spy, "a", journal, holds=holds, raises_in=dice.choice(PHASES + [None] * 12))
        plane, client, exchange, replica = start(spy, protocol=protocol)
        events = ["body", "start", "reply", "reply", "lose", "leave", "refuse"] + ["resume"] * holds
        dice.shuffle(events)
        replies = 0
        for event in [*events, "lose"]:
            is_running = "start" in replica.calls and "cancel" not in replica.calls
            if event == "body":
                exchange.on_request_body(b"x", True)
            elif event in ("start", "resume"):
                getattr(exchange, event)()
            elif event == "leave":
                exchange.on_client_gone()
            elif event != "reply":
                exchange.fail(REPLICA_LOST)
            elif is_running and (replies := replies + 1) == 1:
                exchange.on_response_head(101 if protocol == WEBSOCKET else 200, (), b"", False)
            elif is_running:
                exchange.on_response_body(b"", True)
        assert len(recorded(plane)) == journal.count("a end") == 1, seed
        assert plane.recorder.open_requests() == 0
        assert replies == 2 or "cancel" in replica.calls, seed
        assert client.request.info.outcome or protocol == GRPC, seed
