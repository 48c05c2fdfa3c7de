"""Real .proto layouts, gRPC's interop cases and `grpc_context`, beside Serve's proxy."""

import gzip
import json
import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.wrappers_pb2 import Int32Value, StringValue
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from tests.apps.layouts.app import build
from tests.apps.layouts.interop_pb2_grpc import InteropStub
from tests.apps.layouts.messages_pb2 import Answer, Ask
from tests.support.cluster import Cluster
from tests.support.gateways import Gateway
from tests.support.grpc_client import connect
from tests.support.process import ROOT

pytestmark = pytest.mark.slow

SERVICERS = [
    "tests.apps.layouts.interop_pb2_grpc.add_InteropServicer_to_server",
    "tests.apps.layouts.bare_pb2_grpc.add_FirstServicer_to_server",
    "tests.apps.layouts.bare_pb2_grpc.add_SecondServicer_to_server",
    "tests.apps.layouts.own_health_pb2_grpc.add_HealthServicer_to_server",
    "tests.apps.layouts.by_hand.add_without_protobuf",
    "moved.movable_pb2_grpc.add_MovableServicer_to_server",
]
REQUESTS, RESPONSES = [27182, 8, 1828, 45904], [31415, 9, 2653, 58979]
SPECIAL = "\t\nwhite space\r\n, 100%, \u263a and \U0001f608\t\n"
ECHOED = [("x-echo", "text"), ("x-echo-bin", b"\xab\xab\xab")]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """Channels to the gateway and to Serve's proxy."""
    folder = tmp_path_factory.mktemp("site")
    (moved := folder / "moved").mkdir()
    for path in (ROOT / "tests/apps/layouts").glob("movable_pb2*.py"):
        # As if protoc had run in the file's own folder, and only the import had been edited.
        text = path.read_text().replace("'tests.apps.layouts.movable_pb2'", "'movable_pb2'")
        (moved / path.name).write_text(text.replace("from tests.apps.layouts ", "from moved "))
    with Cluster(env={"PYTHONPATH": f"{folder}:{ROOT}"}) as cluster:
        cluster.start_serve(servicers=SERVICERS).deploy(layouts=build)
        with Gateway(cluster.home, cluster=cluster) as gateway:
            gateway.wait_until_ready()
            with connect(gateway.grpc) as ours, connect(cluster.proxy_grpc) as theirs:
                yield ours, theirs
            assert "Traceback" not in gateway.log


def outcome(channel, method, requests, metadata=(), **options):
    """The responses, code, details and trailers. On the wire every call is a pair of streams."""
    path = method if method.startswith("/") else f"/layouts.Interop/{method}"
    messages = [r if isinstance(r, bytes) else r.SerializeToString() for r in requests]
    metadata = [("request_id", "same"), *metadata]
    call = channel.stream_stream(path)(iter(messages), metadata=metadata, timeout=60, **options)
    responses = []
    try:
        responses.extend(call)
    except grpc.RpcError as error:
        call = error
        # Serve's proxy sends an empty message before a unary call's error. No unary client sees it.
        if method in ("Single", "Missing"):
            responses = [response for response in responses if response]
    trailers = [tuple(pair) for pair in call.trailing_metadata() if pair[0] != "request_id"]
    return responses, call.code().name, call.details() or "", trailers


def answers(*sizes):
    return [Answer(payload=bytes(size)).SerializeToString() for size in sizes]


def text(value):
    return StringValue(value=value).SerializeToString()


UPLOAD = [Ask(payload=bytes(size)) for size in REQUESTS]
LARGE = Ask(payload=bytes(271828), response_sizes=[314159])
SAME = {
    "empty_unary": ("Nothing", [Empty()], [b""], "OK", ""),
    "large_unary": ("Single", [LARGE], answers(314159), "OK", ""),
    "client_streaming": ("Upload", UPLOAD, [Answer(received=74922).SerializeToString()], "OK", ""),
    "server_streaming": (
        "Download",
        [Ask(response_sizes=RESPONSES)],
        answers(*RESPONSES),
        "OK",
        "",
    ),
    "empty_stream": ("Duplex", [], [], "OK", ""),
    "status_code_and_message": ("Single", [Ask(code=2, details="why")], [], "UNKNOWN", "why"),
    "special_status_message": ("Single", [Ask(code=2, details=SPECIAL)], [], "UNKNOWN", SPECIAL),
    "unimplemented_service": ("/layouts.No/Such", [b""], [], "UNIMPLEMENTED", "Method not found!"),
    "long details": ("Single", [Ask(code=5, details="a" * 6000)], [], "NOT_FOUND", "a" * 6000),
    "details with OK": ("Single", [Ask(details="fine")], [b""], "OK", None),
    "a code by number": ("Single", [Ask(code=5, behaviour="number")], [], "NOT_FOUND", ""),
    "deflate": (
        "Single",
        [Ask(behaviour="deflate", response_sizes=[9999])],
        answers(9999),
        "OK",
        "",
    ),
    "a code, then messages": (
        "Download",
        [Ask(code=9, response_sizes=[1])],
        answers(1),
        "FAILED_PRECONDITION",
        "",
    ),
    "details, then an error": (
        "Single",
        [Ask(code=3, details="why", behaviour="raise")],
        [],
        "INVALID_ARGUMENT",
        "why",
    ),
    "nested request": ("/First/Nested", [text("a")], [text("a")], "OK", ""),
    "second service": ("/Second/AlsoNested", [text("a")], [text("a")], "OK", ""),
    "own health": (
        "/grpc.health.v1.Health/Check",
        [b""],
        [Int32Value(value=2).SerializeToString()],
        "OK",
        "",
    ),
    "JSON": ("/layouts.ByHand/Json", [b"[1]"], [Answer(text="[1]").SerializeToString()], "OK", ""),
}


@pytest.mark.parametrize("case", SAME)
def test_calls_end_as_through_serves_proxy(both, case):
    method, requests, responses, code, details = SAME[case]
    ours, theirs = (outcome(channel, method, requests) for channel in both)
    assert ours == theirs
    assert ours[:2] == (responses, code)
    assert details in (None, ours[2])


@pytest.mark.parametrize(
    ("method", "request_", "code"),
    [
        pytest.param("Missing", Empty(), "INTERNAL", id="unimplemented_method"),
        ("Single", Ask(behaviour="none"), "INTERNAL"),
        ("Single", Ask(behaviour="generator"), "INTERNAL"),
        ("Single", Ask(behaviour="timeout"), "DEADLINE_EXCEEDED"),
        ("Single", Ask(behaviour="cancel"), "INTERNAL"),
        ("Download", Ask(behaviour="list"), "INTERNAL"),
        ("Download", Ask(behaviour="none", response_sizes=[1]), "INTERNAL"),
    ],
)
def test_errors_have_serves_codes(both, method, request_, code):
    ours, theirs = (outcome(channel, method, [request_])[:2] for channel in both)
    assert ours == theirs
    assert ours[1] == code


@pytest.mark.parametrize("algorithm", grpc.Compression)
@pytest.mark.parametrize("method", ["Single", "Duplex"])
def test_custom_metadata_comes_back_in_trailers(both, method, algorithm):
    """Serve has no way to set the initial metadata that the interop case also asks for."""
    for channel in both:
        found = outcome(channel, method, [LARGE], ECHOED, compression=algorithm)
        assert found == (answers(314159), "OK", "", ECHOED)


def test_a_status_with_no_message_after_it_arrives(both):
    """The second half of status_code_and_message. Serve's proxy loses the status."""
    ours, theirs = (outcome(channel, "Duplex", [Ask(code=2, details="why")]) for channel in both)
    assert ours[:3] == ([], "UNKNOWN", "why")
    assert theirs[1] == "OK"


@pytest.mark.parametrize("side", [0, 1], ids=["gateway", "proxy"])
def test_ping_pong_and_cancels_and_a_deadline(both, side):
    stub = InteropStub(both[side])

    def start(method, timeout=60):
        asks = queue.Queue()
        call = method(iter(asks.get, None), timeout=timeout)
        call.add_done_callback(lambda _: asks.put(None))
        return asks.put, call

    send, ping_pong = start(stub.Duplex)
    for request, response in zip(REQUESTS, RESPONSES, strict=True):
        send(Ask(payload=bytes(request), response_sizes=[response]))
        assert len(next(ping_pong).payload) == response
    send(None)
    assert list(ping_pong) == []

    # More than the replica has slots, so each must give its slot back.
    for _ in range(12):
        _, cancel_after_begin = start(stub.Upload.future)
        assert cancel_after_begin.cancel()
        send, cancel_after_first_response = start(stub.Duplex)
        send(Ask(response_sizes=[1]))
        assert next(cancel_after_first_response).payload == b"\0"
        assert cancel_after_first_response.cancel()

    send, timeout_on_sleeping_server = start(stub.Duplex, timeout=0.001)
    send(UPLOAD[0])
    assert timeout_on_sleeping_server.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert stub.Nothing(Empty(), timeout=60) == Empty()


def test_the_context_tells_a_handler_the_same(both):
    metadata = [*ECHOED, ("x-echo", "again"), ("application", "layouts"), ("tracestate", "a=b")]
    ours, theirs = (
        json.loads(Answer.FromString(responses[0]).text)
        for responses, *_ in (
            outcome(c, "Single", [Ask(behaviour="getters")], metadata) for c in both
        )
    )
    assert ours == theirs
    assert ours["shared"]


def test_trailers_of_any_type_cannot_lose_the_response(both):
    assert outcome(both[0], "Single", [Ask(behaviour="odd trailers")]) == (
        [b""],
        "OK",
        "",
        [("fine", "c")],
    )


def test_generated_files_that_were_moved_into_a_package(both):
    assert outcome(both[0], "/layouts.movable.Movable/Deliver", [text("a")])[:2] == (
        [text("a")],
        "OK",
    )


def test_raw_bytes_arrive_as_they_were_sent(both):
    file = gzip.compress(b"a")
    for channel in both:
        (response,), *_ = outcome(channel, "/layouts.ByHand/Raw", [file])
        assert Answer.FromString(response).text == repr(file)


def test_a_synchronous_generator_keeps_its_thread_and_context(both):
    def rows(channel, name):
        call = InteropStub(channel).Rows(Ask(details=name, response_sizes=range(20)), timeout=60)
        return [(answer.text, answer.received) for answer in call]

    with ThreadPoolExecutor(4) as pool:
        for channel in both:
            found = list(pool.map(rows, [channel] * 4, "abcd"))
            assert found == [[(name, number) for number in range(20)] for name in "abcd"]


def test_reflection_describes_each_service_that_it_lists(both):
    def ask(**request):
        stub = ServerReflectionStub(both[0])
        return next(stub.ServerReflectionInfo(iter([ServerReflectionRequest(**request)])))

    listed = {service.name for service in ask(list_services="").list_services_response.service}
    assert listed >= {
        "layouts.Interop",
        "First",
        "layouts.movable.Movable",
        "grpc.health.v1.Health",
    }
    for name in listed:
        assert ask(file_containing_symbol=name).file_descriptor_response.file_descriptor_proto
