import json
import os
import queue
import subprocess
import uuid

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from ray.serve.generated import serve_pb2, serve_pb2_grpc

from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.support.grpc_client import connect, outcome
from tests.support.process import ROOT, eventually, settled
from tests.support.watch import status

pytestmark = pytest.mark.usefixtures("api")

PROBE = [("application", "probe")]
MIB = 2**20


@pytest.fixture(scope="module")
def changed_grpcio(tmp_path_factory):
    """Variables under which grpcio's core lacks a name that the gateway uses."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(
        "from grpc._cython import cygrpc\ndel cygrpc.CompletionQueue\n"
    )
    return {"PYTHONPATH": f"{folder}:{ROOT}"}


@pytest.fixture(scope="module", params=["core", "aio"])
def env(request, changed_grpcio):
    return changed_grpcio if request.param == "aio" else {}


@pytest.fixture(scope="module")
def each_listener(start_module_gateway, api, env):
    """On each listener in turn."""
    gateway = start_module_gateway(env=env)
    yield gateway
    assert "Traceback" not in gateway.log


@pytest.fixture
def channel(each_listener):
    with connect(each_listener.grpc) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return EchoStub(channel)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("method", "request_", "code"),
    [
        ("Unary", Note(text="hello", data=b"\x00"), "OK"),
        ("Unary", Note(), "OK"),
        ("Unary", Note(text="compress", data=bytes(10_000)), "OK"),
        ("Unary", Note(text="status NOT_FOUND"), "NOT_FOUND"),
        ("ServerStream", Note(count=100), "OK"),
        ("ClientStream", [Note(text="a"), Note(), Note(text="b")], "OK"),
        ("ClientStream", [], "OK"),
        ("Bidi", [Note(text="a"), Note(text="b")], "OK"),
    ],
)
def test_calls_end_as_through_serves_proxy(cluster, each_listener, method, request_, code):
    ours = outcome(each_listener.grpc, method, request_, PROBE)
    assert ours == outcome(cluster.proxy_grpc, method, request_, PROBE)
    assert ours[1] == code


@pytest.mark.parametrize(
    ("method", "request_", "metadata", "code", "details"),
    [
        ("Unary", Note(text="fail"), PROBE, "INTERNAL", "asked to fail"),
        ("Unary", Note(text="abort ABORTED"), PROBE, "ABORTED", "asked to fail"),
        ("ServerStream", Note(text="fail", count=2), PROBE, "INTERNAL", "asked to fail"),
        ("Unary", Note(), [("application", "x")], "NOT_FOUND", "Application 'x' not found. Ping"),
        ("Unary", Note(), [], "NOT_FOUND", "Application metadata not set. Ping"),
        ("Unary", Note(), [("application", "api")], "INTERNAL", "Unary"),
    ],
)
def test_errors_end_as_through_serves_proxy(
    cluster, each_listener, method, request_, metadata, code, details
):
    ours, theirs = (
        outcome(address, method, request_, metadata)
        for address in (each_listener.grpc, cluster.proxy_grpc)
    )
    assert ours[:2] == theirs[:2]
    assert ours[1] == code
    assert details in ours[2]
    assert details in theirs[2]


@pytest.mark.smoke
def test_grpc_aio_is_used_only_when_grpcios_core_has_changed(each_listener, env):
    assert ("gRPC runs on the slower grpc.aio" in each_listener.log) == bool(env)
    warnings = [text for text in status(each_listener)["warnings"] if "grpc.aio" in text]
    assert ["CompletionQueue" in text for text in warnings] == ([True] if env else [])


def test_compression_chosen_in_mid_stream_harms_no_call(stub, tag):
    beside = stub.Unary.future(Note(text=f"sleep {tag}", count=600_000), metadata=PROBE)
    notes = queue.Queue()
    replies = stub.Bidi(iter(notes.get, None), metadata=PROBE, timeout=60)
    for text in ("a", "compress", "b"):
        notes.put(Note(text=text))
        assert next(replies).text == text.upper()
    notes.put(None)
    assert list(replies) == []
    assert beside.cancel()


def test_forbidden_trailers_are_left_out(each_listener):
    note = Note(text="trailers")
    trailers = {"request_id": "same", "fine": "a", "fine-bin": b"\xff"}
    assert outcome(each_listener.grpc, "Unary", note, PROBE) == ([note], "OK", "", trailers)
    eventually(
        lambda: "['Upper Case', 'accent', 'text-bin', 'number'] of probe" in each_listener.log
    )


def test_more_calls_at_once_than_the_listener_offers_to_take(stub):
    notes = [Note(text=str(number)) for number in range(500)]
    calls = [stub.Unary.future(note, metadata=PROBE, timeout=120) for note in notes]
    assert [call.result() for call in calls] == notes


def test_metadata_reaches_the_handler_and_an_id_comes_back(stub):
    sent = {"application": "probe", "multiplexed_model_id": "m", "session_id": "s", "own": "1"}
    note, call = stub.Unary.with_call(Note(text="describe"), metadata=list(sent.items()))
    seen = json.loads(note.data)
    assert seen["model"] == "m"
    assert sent.items() <= seen["metadata"].items()
    assert uuid.UUID(dict(call.trailing_metadata())["request_id"])


def test_a_long_error_keeps_its_code_and_is_cut_short(stub):
    with pytest.raises(grpc.RpcError) as raised:
        stub.Unary(Note(text="abort INVALID_ARGUMENT", count=100_000), metadata=PROBE)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert 1000 < len(raised.value.details()) <= 4096


@pytest.mark.parametrize("size", [5_000_000, 50_000_000])
def test_large_messages_come_back_whole(stub, size):
    data = os.urandom(size)
    assert hash(stub.Unary(Note(data=data), metadata=PROBE).data) == hash(data)


def test_a_message_over_the_limit_is_refused(start_gateway, env, counts, tag):
    gateway = start_gateway(config={"limits": {"max_grpc_message": "1MiB"}}, env=env)
    large = Note(data=bytes(2 * MIB))
    assert outcome(gateway.grpc, "Unary", large, PROBE)[1] == "RESOURCE_EXHAUSTED"
    stream = [Note(text=tag), large]
    assert outcome(gateway.grpc, "ClientStream", stream, PROBE)[1] == "RESOURCE_EXHAUSTED"
    assert outcome(gateway.grpc, "Unary", Note(), PROBE)[1] == "OK"
    assert not counts()[f"{[tag]} complete"]


def test_a_deadline_reaches_the_handler(stub, counts, tag):
    with pytest.raises(grpc.RpcError) as raised:
        stub.Unary(Note(text=f"sleep {tag}", count=600_000), metadata=PROBE, timeout=2)
    assert raised.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    eventually(lambda: counts()[f"{tag} cancelled"])


def test_a_cancelled_upload_never_looks_complete(stub, counts, tag):
    notes = queue.Queue()
    notes.put(Note(text=tag))
    call = stub.ClientStream.future(iter(notes.get, None), metadata=PROBE)
    eventually(lambda: counts()[f"{tag} received"])
    call.cancel()
    notes.put(None)
    assert not settled(counts)[f"{[tag]} complete"]


def test_both_directions_flow_at_once(stub):
    notes = queue.Queue()
    replies = stub.Bidi(iter(notes.get, None), metadata=PROBE, timeout=60)
    for text in "abc":
        notes.put(Note(text=text))
        assert next(replies).text == text.upper()
    notes.put(None)
    assert list(replies) == []


def test_a_stalled_reader_stops_the_generator_and_a_cancel_reaches_it(each_listener, counts, tag):
    with connect(each_listener.grpc, ("grpc.http2.bdp_probe", 0)) as channel:
        note = Note(text=tag, count=200, data=bytes(MIB))
        call = EchoStub(channel).ServerStream(note, metadata=PROBE)
        assert settled(lambda: counts()[f"{tag} sent"]) < 30
        call.cancel()
    eventually(lambda: counts()[f"{tag} cancelled"])


def test_a_slow_handler_stops_the_upload(stub):
    sent = []

    def notes():
        yield Note(count=600_000)
        for _ in range(400):
            sent.append(1)
            yield Note(data=bytes(MIB))

    call = stub.ClientStream.future(notes(), metadata=PROBE)
    held = settled(lambda: len(sent))
    call.cancel()
    assert held < 100


def test_only_registered_methods_can_be_called(channel):
    with pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary("/gatewaytest.Echo/identity")(b"", metadata=PROBE)
    assert raised.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_a_message_that_does_not_parse_fails_alone(channel, stub):
    with pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary("/gatewaytest.Echo/Unary")(b"\xff\xff", metadata=PROBE)
    assert raised.value.code() == grpc.StatusCode.INTERNAL
    assert stub.Unary(Note(text="a"), metadata=PROBE).text == "a"


def test_serves_own_service_matches(cluster, channel):
    with connect(cluster.proxy_grpc) as theirs:
        answers = [
            (
                stub.Healthz(serve_pb2.HealthzRequest()).message,
                set(stub.ListApplications(serve_pb2.ListApplicationsRequest()).application_names),
            )
            for stub in map(serve_pb2_grpc.RayServeAPIServiceStub, (channel, theirs))
        ]
    assert answers[0] == answers[1]
    assert "probe" in answers[0][1]


def test_standard_health_checks(channel):
    health, ask = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest
    serving = health_pb2.HealthCheckResponse.SERVING
    for service in ("", "probe", "gatewaytest.Echo"):
        assert health.Check(ask(service=service)).status == serving
    assert next(health.Watch(ask())).status == serving
    with pytest.raises(grpc.RpcError) as raised:
        health.Check(ask(service="nothing"))
    assert raised.value.code() == grpc.StatusCode.NOT_FOUND
    with pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary("/grpc.health.v1.Health/Check")(b"\xff\xff")
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.needs("grpcurl")
def test_grpcurl_needs_no_proto_file(each_listener):
    def grpcurl(*flags, last):
        command = ["grpcurl", "-plaintext", *flags, each_listener.grpc, last]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout

    assert "gatewaytest.Echo" in grpcurl(last="list").split()
    flags = ("-H", "application: probe", "-d", '{"text": "hi"}')
    assert json.loads(grpcurl(*flags, last="gatewaytest.Echo/Unary")) == {"text": "hi"}


def test_a_worker_loads_neither_ray_nor_the_users_generated_code(start_gateway, tmp_path):
    for package in ("ray", "tests"):
        (tmp_path / f"{package}.py").write_text("raise SystemExit('imported')")
    gateway = start_gateway(env={"PYTHONPATH": f"{tmp_path}:{ROOT}", "PYTHONSAFEPATH": "1"})
    assert outcome(gateway.grpc, "Unary", Note(text="a"), PROBE)[0] == [Note(text="a")]


@pytest.mark.smoke
def test_a_call_that_names_no_application_finds_the_one_with_its_method(start_gateway):
    """`api` lacks the method. `single` has it too, but as a canary it does not count."""
    gateway = start_gateway(config={"apps": {"probe": {"split": {"probe": 100, "single": 0}}}})
    unnamed = outcome(gateway.grpc, "ServerStream", Note(count=3), [])
    assert unnamed[1] == "OK"
    assert unnamed[0] == outcome(gateway.grpc, "ServerStream", Note(count=3), PROBE)[0]
