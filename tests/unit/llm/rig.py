"""Models behind a real listener, data plane, link and agent, all in one loop."""

import contextlib
import hashlib
import json
from collections import Counter

import httpx
import msgspec

from gateway.control.records import AppRecord, DeploymentRecord, Snapshot
from tests.apps import scripted
from tests.unit.agent.replica import read_body, replica_of, until
from tests.unit.rig import Plane, add_replica, listening

CHAT, RESPONSES, MESSAGES = APIS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
HELLO = [{"role": "user", "content": "Hello"}]
MODELS = {"one": ["small", "tiny"], "two": ["large"]}


def key(name, **fields):
    """Its secret is its name."""
    return {"name": name, "sha256": hashlib.sha256(name.encode()).hexdigest(), **fields}


def request_for(api, model, **fields):
    return {"model": model, "input" if api == RESPONSES else "messages": HELLO, **fields}


class Server:
    """One application's deployment, which is both a model and an ingress."""

    def __init__(self, rig, app):
        self._rig, self._app = rig, app

    def chat(self, body):
        self._rig.calls.append((self._app, body["model"]))
        self._rig.bodies.append(body)
        script = self._rig.scripts.get(body["model"])
        if callable(script):
            return script(body)
        return scripted.generate("chat", {"script": script, **body})

    def embeddings(self, body):
        return scripted.generate("embeddings", body)

    async def ingress(self, scope, receive, send):
        data, path = await read_body(receive), scope["path"].removeprefix(f"/{self._app}")
        self._rig.ingress_paths.append(scope["path"])
        status, kind = 200, b"application/json"
        if path.strip() != CHAT:
            status, text = (200, '"mine"') if path in self._rig.own_routes else (404, "Not Found")
        elif (body := json.loads(data)).get("stream"):
            events = [f"data: {json.dumps(item)}\n\n" async for item in self.chat(body)]
            kind, text = b"text/event-stream", "".join(events) + "data: [DONE]\n\n"
        else:
            (answer,) = [item async for item in self.chat(body)]
            status, text = answer.get("error", {}).get("code", 200), json.dumps(answer)
        head = {"status": status, "headers": [(b"content-type", kind)]}
        await send({"type": "http.response.start", **head})
        await send({"type": "http.response.body", "body": text.encode()})


class Rig:
    def __init__(self, plane):
        self.plane = plane
        self.scripts = {}  # by model, a script for tests.apps.scripted, or a `chat` method
        self.calls, self.bodies, self.ingress_paths = [], [], []
        self.own_routes = set()  # of every ingress, beside chat completions
        self.replicas = {}
        self.url = self.http = None

    def ask(self, model, api=CHAT, prefix="", key=None, headers=None, **fields):
        headers = {**(headers or {}), **({"x-api-key": key} if key else {})}
        return self.http.post(prefix + api, json=request_for(api, model, **fields), headers=headers)

    def stream(self, model, api=CHAT):
        return self.http.stream("POST", api, json=request_for(api, model, stream=True))

    async def listed(self, prefix="", key=None):
        response = await self.http.get(f"{prefix}/v1/models", headers={"x-api-key": key or "none"})
        return sorted(card["id"] for card in response.raise_for_status().json()["data"])

    def set_app(self, app, **fields):
        record = msgspec.structs.replace(AppRecord(f"/{app}", "Model"), **fields)
        self.plane.change(Snapshot(None, apps={app: record}).changes_since())

    def set_deployment(self, app, **fields):
        records = {(app, "Model"): DeploymentRecord(**fields)}
        self.plane.change(Snapshot(None, deployments=records).changes_since())

    def counted(self, metric):
        """By labels."""
        self.plane._report()
        totals = Counter()
        for report in self.plane.reports:
            for name, labels, amount in report.measured.counts:
                if name == metric.name:
                    totals[labels] += amount
        return totals


@contextlib.asynccontextmanager
async def serving(
    models=MODELS, absent=(), capacity=200, engine="uvloop", extra_models=(), **config
):
    """`absent` applications have no replica. At the end, nothing may be left held."""
    configured = [
        {"id": id, "app": app, "server": "Model"} for app, ids in models.items() for id in ids
    ]
    plane = Plane({"models": [*configured, *extra_models], **config}, apps=tuple(models))
    rig = Rig(plane)
    async with contextlib.AsyncExitStack() as stack:
        for app in models:
            server = Server(rig, app)
            replica = replica_of(server.ingress, capacity, instance=server, name=app)
            rig.replicas[app] = await stack.enter_async_context(replica)
            if app not in absent:
                add_replica(plane, rig.replicas[app], app)
        stack.push_async_callback(plane.close)
        target, _ = await stack.enter_async_context(listening(plane, engine))
        rig.url = f"http://127.0.0.1:{target.port}"
        async with httpx.AsyncClient(
            base_url=rig.url, trust_env=False, timeout=50, verify=False
        ) as rig.http:
            yield rig
        await until(lambda: not plane.recorder.open_requests())
        await until(lambda: not any(replica.slots.load for replica in rig.replicas.values()))
        assert (plane.buffers.request_bytes, plane.buffers.response_bytes) == (0, 0)
