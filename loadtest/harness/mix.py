"""Clients of every protocol at once, some well-behaved and some not."""

import json
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import HTTPConnection, HTTPException
from typing import Any

import grpc
from ray import serve
from starlette.applications import Starlette
from starlette.routing import Mount
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from tests.apps import target
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.apps.probe import deployment, probe
from tests.support import grpc_misbehaviour, misbehaviour
from tests.support.gateways import Gateway
from tests.support.load import Failure
from tests.support.misbehaviour import Http, Model, Target, WebSocket

MODELS = [{"id": "m", "app": "llm", "server": "Model"}]
PROBE = [("application", "probe")]
CONFIG = {
    "models": MODELS,
    "apps": {"target": {"max_body": "32MiB"}, "proxied": {"via": "proxy"}},
    # Short, so that stalled clients are ended by the gateway, and often.
    "limits": {
        "stall_timeout": 3,
        "header_timeout": 10,
        "keep_alive": 30,
        "max_grpc_message": "6MiB",
    },
}
_BROKEN = (OSError, HTTPException, WebSocketException, grpc.RpcError)
_KEPT_SECONDS = 8


class Echo:
    def say(self, text: str) -> str:
        return text


class Composed:
    def __init__(self, child: Any) -> None:
        self._child = child

    async def __call__(self, request: Any) -> Any:
        return await self._child.say.remote((await request.body()).decode())


def _target() -> Any:
    @serve.ingress(Starlette(routes=[Mount("", target.app)]))
    class Asgi:
        pass

    return deployment(Asgi, max_ongoing_requests=2000).bind()


BUILDERS: dict[str, Callable[[], Any]] = {
    "target": _target,
    "proxied": _target,
    "probe": probe(),
    "llm": lambda: deployment(target.Model).bind(),
    "composed": lambda: deployment(Composed).bind(deployment(Echo).bind()),
}


class Mix:
    """Runs until it is closed, or for `limit` seconds."""

    def __init__(self, gateway: Gateway, seed: int, limit: float) -> None:
        self.answers, self.misdeeds = Counter[str](), Counter[str]()
        self.failures: list[Failure] = []
        self._gateway, self._deadline = gateway, time.monotonic() + limit
        self._stop = threading.Event()
        self.clients: dict[str, Callable[[str], object]] = {
            "WebSocket": partial(self._websocket, "target"),
            "gRPC": self._grpc,
            "model": self._model,
            "composed": partial(self._post, "/composed"),
            "fallback": partial(self._post, "/proxied/echo"),
            "fallback WebSocket": partial(self._websocket, "proxied"),
        }
        jobs = [partial(self._behave, name) for name in self.clients]
        jobs += [partial(self._misbehave, random.Random(seed + number)) for number in range(2)]
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]

    def __enter__(self) -> "Mix":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _goes_on(self, pause: float) -> bool:
        return not self._stop.wait(pause) and time.monotonic() < self._deadline

    def _behave(self, name: str) -> None:
        while self._goes_on(0.1):
            text, started, status = f"{name} {time.time()}", time.monotonic(), None
            try:
                if (answer := self.clients[name](text)) == text:
                    self.answers[name] += 1
                    continue
                status, detail = 200, f"the wrong answer {answer!r:.200}"
            except _BROKEN as error:
                detail = repr(error)
            now = time.monotonic()
            self.failures.append(Failure(now, now - started, name, status, detail))

    def _post(self, path: str, body: str) -> str:
        with closing(HTTPConnection(self._gateway.host, self._gateway.port, timeout=60)) as client:
            client.request("POST", path, body)
            return client.getresponse().read().decode()

    def _model(self, text: str) -> object:
        answer = self._post("/llm/v1/completions", json.dumps({"prompt": text}))
        return text if json.dumps(text) in answer else answer

    def _websocket(self, app: str, text: str) -> object:
        with connect(f"ws://127.0.0.1:{self._gateway.port}/{app}/echo", proxy=None) as socket:
            socket.send(text)
            return socket.recv(60)

    def _grpc(self, text: str) -> object:
        with grpc.insecure_channel(self._gateway.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
            return EchoStub(channel).Unary(Note(text=text), metadata=PROBE, timeout=60).text

    def _misbehave(self, dice: random.Random) -> None:
        acts, deck = self._acts(), list[str]()
        kept: list[tuple[float, Any]] = []
        while self._goes_on(0.2):
            deck = deck or dice.sample(sorted(acts), len(acts))
            name = deck.pop()
            try:
                # Some abort while the gateway still waits, and the others are ended by it.
                kept.append((time.monotonic() + dice.uniform(0, _KEPT_SECONDS), acts[name]()))
                self.misdeeds[name] += 1
            except OSError:
                self.misdeeds["cut short"] += 1
            for entry in [entry for entry in kept if entry[0] < time.monotonic()]:
                kept.remove(entry)
                entry[1].close()
        for _, client in kept:
            client.close()

    def _acts(self) -> dict[str, Callable[[], Any]]:
        port = self._gateway.port
        acts: dict[str, Callable[[], Any]] = {}
        for protocol, prefix in ((Http, "/target"), (WebSocket, "/target"), (Model, "/llm")):
            for name, act in misbehaviour.of(protocol).items():
                acts[f"{protocol.__name__} {name}"] = partial(act, Target(port, prefix))
        # Serve's proxy buffers without bound, so it gets no floods.
        for name, act in (("reset", Http.reset), ("half_sent", Http.half_sent)):
            acts[f"fallback {name}"] = partial(act, Target(port, "/proxied"))
        for name in ("stop_reading", "stop_sending", "reset", "oversize", "flood"):
            act = getattr(grpc_misbehaviour, name)
            acts[f"gRPC {name}"] = partial(act, self._gateway.grpc_port, PROBE)
        half_send = partial(grpc_misbehaviour.half_send, size=2 * 2**20)
        return acts | {"gRPC half_send": partial(half_send, self._gateway.grpc_port, PROBE)}
