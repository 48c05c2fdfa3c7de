"""The servers that `loadtest llm` compares. Each has the same paced engine behind it."""

import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import psutil

from loadtest.harness import usage
from tests.apps import paced, ray_llm
from tests.apps.probe import deployment
from tests.support.cluster import Cluster, free_port
from tests.support.gateways import Bridge, Gateway, status_of
from tests.support.haproxy import HaproxyMode
from tests.support.process import Process

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
TITLES = {
    "gateway": "Gateway",
    "responses": "Gateway, Responses",
    "messages": "Gateway, Messages",
    "plain": "Gateway, plain model",
    "stock": "Stock proxy and ingress",
    "direct": "Ray's direct streaming",
    "vllm-router": "vllm-router and uvicorn",
}
_QUIET = {"logging_config": {"enable_access_log": False}}
_CPUS = ["--num-cpus=32"]  # logical ones; each of Ray's servers reserves two


@dataclass(frozen=True)
class Server:
    url: str
    processes: list[psutil.Process]  # all that serve it, Ray's own among them
    api: str = CHAT
    model: str = "paced"


class Servers:
    """Starts each when it is first asked for."""

    def __init__(self, stack: ExitStack, batch_ms: float) -> None:
        self._stack = stack
        self._batch_ms = batch_ms

    def get(self, name: str) -> Server:
        starters: dict[str, Callable[[], Server]] = {
            "gateway": lambda: self._through_gateway("LLMServer:paced"),
            "responses": lambda: replace(self.get("gateway"), api=RESPONSES),
            "messages": lambda: replace(self.get("gateway"), api=MESSAGES),
            "plain": lambda: replace(self._through_gateway("Paced"), model="plain"),
            "stock": self._stock,
            "direct": self._direct_streaming,
            "vllm-router": self._vllm_router,
        }
        return starters[name]()

    @cached_property
    def _cluster(self) -> Cluster:
        cluster = self._stack.enter_context(Cluster(ray_llm.OFFLINE, arguments=_CPUS)).start_serve()
        plain = deployment(paced.Paced, max_ongoing_requests=10_000, **_QUIET)
        cluster.deploy(paced=self._builder(ingress=_QUIET), plain=plain.bind)
        return cluster

    @cached_property
    def _gateway(self) -> tuple[Gateway, Bridge]:
        bridge = self._stack.enter_context(Bridge(self._cluster))
        config = {"models": [{"id": "plain", "app": "plain", "server": "Paced"}]}
        gateway = Gateway(self._cluster.home, bridges=[bridge], config=config)
        self._stack.enter_context(gateway).wait_until_ready().wait_for_apps(["paced", "plain"])
        return gateway, bridge

    def _builder(self, ingress: object) -> Callable[[], object]:
        batch_ms, options = self._batch_ms, _QUIET

        def build() -> object:
            from ray.serve.llm import build_openai_app

            model = ray_llm.model("paced", "PacedEngine", batch_ms, deployment=options)
            if ingress is None:
                return build_openai_app({"llm_configs": [model]})
            return ray_llm.app(model, ingress=ingress)

        return build

    def _ray_processes(self, *deployments: str) -> list[psutil.Process]:
        """Without the replicas of other deployments."""
        replicas = [r for app in ("paced", "plain") for r in self._cluster.replicas(app)]
        others = {r["pid"] for r in replicas if r["deployment"] not in deployments}
        return [p for p in usage.tree(self._cluster.head.pid) if p.pid not in others]

    def _through_gateway(self, server: str) -> Server:
        gateway, bridge = self._gateway
        ray = [p for p in self._ray_processes(server) if usage.role(p) != "front"]
        return Server(gateway.url, [*ray, *usage.tree(gateway.pid), *usage.tree(bridge.pid)])

    def _stock(self) -> Server:
        processes = self._ray_processes("LLMServer:paced", "OpenAiIngress")
        return Server(f"{self._cluster.proxy_url}/paced", processes)

    def _direct_streaming(self) -> Server:
        env = HaproxyMode(self._stack).env | {"RAY_SERVE_LLM_ENABLE_DIRECT_STREAMING": "1"}
        cluster = self._stack.enter_context(
            Cluster(ray_llm.OFFLINE | env, arguments=_CPUS)
        ).start_serve()
        cluster.deploy({"paced": "/"}, paced=self._builder(ingress=None))
        return Server(cluster.proxy_url, usage.tree(cluster.head.pid))

    def _vllm_router(self) -> Server:
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))

        def start(program: str, *arguments: str) -> tuple[str, list[psutil.Process]]:
            port = free_port()
            command = [Path(sys.executable).with_name(program), *arguments]
            command += ["--host=127.0.0.1", f"--port={port}"]
            process = self._stack.enter_context(Process(command, folder / f"{program}.log"))
            url = f"http://127.0.0.1:{port}"
            process.wait_for(lambda: status_of(f"{url}/health") == 200)
            return url, usage.tree(process.pid)

        worker, engine = start(
            "uvicorn", "tests.apps.paced:app", "--no-access-log", "--lifespan=off"
        )
        url, router = start(
            "vllm-router",
            *(f"--worker-urls={worker}", "--policy=round_robin", "--log-level=error"),
            *("--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"),
        )
        return Server(url, engine + router)
