"""One deployment for all the services of this package."""

import asyncio
import contextvars
import json
import sqlite3
import time

import grpc
from ray import serve

from tests.apps.layouts.messages_pb2 import Answer

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_OWNER = contextvars.ContextVar("owner")
_GETTERS = "code details auth_context peer_identities peer_identity_key trailing_metadata"
_GETTERS += " request_id application multiplexed_model_id traceparent tracestate"


def _echo(ask, context):
    echoed = [pair for pair in context.invocation_metadata() if pair[0].startswith("x-echo")]
    context.set_trailing_metadata(echoed)
    if ask.code:
        context.set_code(_CODES[ask.code])
    if ask.details:
        context.set_details(ask.details)


def _answers(ask):
    return [Answer(payload=bytes(size)) for size in ask.response_sizes]


class Layouts:
    def Nothing(self, request):
        return request

    Nested = AlsoNested = Deliver = Nothing

    def Check(self, request):
        from tests.apps.layouts.own_health_pb2 import HealthCheckResponse

        return HealthCheckResponse(status="NOT_SERVING")

    def Raw(self, request):
        return Answer(text=repr(request))

    Json = Raw

    async def Single(self, ask, grpc_context):
        if ask.behaviour == "getters":
            seen = {n: getattr(grpc_context, n, lambda: None)() for n in _GETTERS.split()}
            seen["metadata"] = sorted(grpc_context.invocation_metadata())
            seen["peer"] = grpc_context.peer().rpartition(":")[0]
            seen["shared"] = serve.context._get_serve_request_context().grpc_context is grpc_context
            return Answer(text=json.dumps(seen, default=repr, sort_keys=True))
        _echo(ask, grpc_context)
        match ask.behaviour:
            case "number":
                grpc_context.set_code(ask.code)
            case "deflate":
                grpc_context.set_compression(grpc.Compression.Deflate)
            case "odd trailers":
                grpc_context.set_trailing_metadata([("a", object()), ("b",), ("fine", "c")])
            case "none":
                return None
            case "generator":
                return (answer for answer in _answers(ask))
            case "raise":
                raise ValueError("asked to fail")
            case "timeout":
                raise TimeoutError("asked to fail")
            case "cancel":
                raise asyncio.CancelledError
        return (_answers(ask) or [Answer()])[0]

    async def Download(self, ask, grpc_context):
        _echo(ask, grpc_context)
        answers = _answers(ask)
        if ask.behaviour == "none":
            answers.append(None)
        return answers if ask.behaviour == "list" else (answer for answer in answers)

    async def Upload(self, asks):
        return Answer(received=sum([len(ask.payload) async for ask in asks]))

    async def Duplex(self, asks, grpc_context):
        async for ask in asks:
            _echo(ask, grpc_context)
            for answer in _answers(ask):
                yield answer

    def Rows(self, ask):
        """A plain function that returns a generator. Both use what belongs to one thread."""
        database = sqlite3.connect(":memory:")
        _OWNER.set(ask.details)

        def rows():
            for size in ask.response_sizes:
                time.sleep(0.01)
                (received,) = database.execute("select ?", (size,)).fetchone()
                yield Answer(received=received, text=_OWNER.get())
            database.close()

        return rows()


def build():
    threads = {"runtime_env": {"env_vars": {"RAY_SERVE_RUN_SYNC_IN_THREADPOOL": "1"}}}
    options = {"max_ongoing_requests": 10, "ray_actor_options": {"num_cpus": 0, **threads}}
    return serve.deployment(**options)(Layouts).bind()
