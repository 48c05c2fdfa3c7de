"""What `loadtest compare` measures, and the targets."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from loadtest.harness.clients import CatBoost, Grpc, Http, Http2, Load
from loadtest.harness.contenders import LABELS
from loadtest.harness.handlers import EVENTS, TOKENS
from loadtest.harness.ratios import Metric, Target

ENGINES = ("gateway", "uvloop")
SERVE = (*ENGINES, "stock", "haproxy")
_ALL = (*SERVE, "uvicorn")
# The HTTP engine has no part in a gRPC call.
_GRPC = ("gateway", "stock", "haproxy")


@dataclass(frozen=True)
class Row:
    title: str
    load: Load
    contenders: tuple[str, ...]
    metric: Metric = "rate"


def _noop(connections: int) -> Http:
    return Http("plain", "/noop", connections, b"ok")


def _invoice(app: str, connections: int) -> Http:
    order, answer = b'{"item":"tea","count":3,"price":2.5}', b'{"item":"tea","total":7.5}'
    return Http(app, "/invoice", connections, answer, order, ("content-type: application/json",))


_EVENTS = Http("plain", "/events", 16, "".join(EVENTS).encode())
_TOKENS = Http("plain", "/tokens", 64, "".join(TOKENS).encode())
_UPLOAD = Http("plain", "/upload", 8, b"1000000", bytes(1_000_000))

ROWS = {
    "fastapi-defaults": Row("FastAPI JSON, 32 connections", _invoice("defaults", 32), _ALL),
    "fastapi-http2": Row(
        "FastAPI JSON over HTTP/2, 32 connections", Http2(_invoice("defaults", 32)), ENGINES
    ),
    "fastapi-latency": Row("FastAPI JSON, 1 connection", _invoice("defaults", 1), _ALL, "p50_ms"),
    "catboost": Row("CatBoost, 1 client", CatBoost(), _GRPC, "p50_ms"),
    "catboost-streams": Row("CatBoost beside 64 token streams", CatBoost(_TOKENS), _GRPC, "p99_ms"),
    "noop": Row("No-op HTTP, 64 connections", _noop(64), ("keys", *_ALL)),
    "noop-256": Row("No-op HTTP, 256 connections", _noop(256), ENGINES),
    "noop-1024": Row("No-op HTTP, 1,024 connections", _noop(1024), ENGINES),
    "latency": Row("No-op HTTP, 1 connection", _noop(1), _ALL, "p50_ms"),
    "sse": Row("SSE, 200 events, 16 connections", _EVENTS, _ALL),
    "upload": Row("1 MB POST, 8 connections", _UPLOAD, _ALL),
    "grpc": Row("Unary gRPC, 64 calls at once", Grpc(8, 8), _GRPC),
    "grpc-latency": Row("Unary gRPC, 1 client", Grpc(1, 1), _GRPC, "p50_ms"),
    "fastapi": Row("FastAPI JSON, 1,000 slots, 64 connections", _invoice("fastapi", 64), _ALL),
}

# How many times better than each peer the gateway must be.
_FLOORS: dict[str, dict[str, float]] = {
    "fastapi-defaults": {"stock": 30, "haproxy": 1.6},
    "fastapi-latency": {"stock": 16, "haproxy": 1.1},
    "noop": {"stock": 40, "haproxy": 4},
    "latency": {"stock": 20, "haproxy": 1.4},
    "sse": {"stock": 10, "haproxy": 3},
    "upload": {"stock": 9, "haproxy": 1.3},
    "grpc": {"stock": 22, "haproxy": 3.5},
    "grpc-latency": {"stock": 8, "haproxy": 1.3},
    "fastapi": {"uvicorn": 0.6},
    "catboost": {"stock": 2.5},
}


def targets(rows: Mapping[str, Row]) -> Iterator[Target]:
    for name, row in rows.items():
        ours = (name, "gateway")
        for peer in ("stock", "haproxy", "uvicorn"):
            floor = _FLOORS.get(name, {}).get(peer)
            yield Target(LABELS[peer], row.metric, ours, (name, peer), floor)
        if row.metric != "p99_ms":
            yield Target(LABELS["haproxy"], "p99_ms", ours, (name, "haproxy"), 1)
        yield Target(LABELS["uvloop"], row.metric, ours, (name, "uvloop"), 0.85, 1 / 0.85)
        yield Target("Keys and limits against none", "rate", (name, "keys"), ours, 0.9)
        if name == "fastapi-http2":
            yield Target("HTTP/1.1", "rate", ours, ("fastapi-defaults", "gateway"), 0.7)
        if name.startswith("noop-"):
            yield Target("64 connections", "rate", ours, ("noop", "gateway"), 0.85)
