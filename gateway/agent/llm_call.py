"""Calls to a model server. The agent builds the whole HTTP response, and the worker relays it.

`LlmCall` serves the request. It gets the model's items from a backend, `RayModel` or `PlainModel`,
and `Events` turns them into server-sent events.
"""

import asyncio
import contextlib
import contextvars
import inspect
import json
import math
import time
from collections.abc import AsyncGenerator, Callable, Generator
from functools import partial
from typing import Any, ClassVar, NamedTuple

from anyio import to_thread
from pydantic import ValidationError

from ..ray_compat.replica.adapter import InvalidLlmRequest, LlmServer, StepTimes, UserCode
from ..wire import model_stream
from ..wire.frames import ModelDetails
from ..wire.model_stream import EventReader, data_of, has_output, token_counts
from .call import Call
from .threads import iterate_in_thread

Items = AsyncGenerator[Any, None]

_GENERATING = ("chat", "completions")
_METHODS = (*_GENERATING, "embeddings")
_EXTRA_METHODS = ("score", "rerank", "tokenize", "detokenize")
_JSON = (b"content-type", b"application/json")
_EVENT_STREAM = (b"content-type", b"text/event-stream; charset=utf-8")
# What vLLM's connectors expect of a request whose KV cache another engine will fetch.
_FOR_REMOTE_DECODE = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}
_STEP_HEADERS = {
    "prefill_started": model_stream.PREFILL_STARTED,
    "prefill_ended": model_stream.PREFILL_ENDED,
    "decode_started": model_stream.DECODE_STARTED,
}
DONE = "data: [DONE]\n\n"

# What OpenAI and vLLM send for the log probability of a token that cannot occur.
_LEAST_LOGPROB = -9999.0

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def encode(value: Any) -> str:
    """Valid JSON, which has no infinity and no NaN."""
    try:
        return _encode(value)
    except ValueError:
        return _encode(_finite(value))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    if isinstance(value, float) and not math.isfinite(value):
        return _LEAST_LOGPROB if value < 0 else None
    return value


class ModelError(Exception):
    """An answer in OpenAI's error envelope."""

    def __init__(self, status: int, message: str, kind: str = "", **fields: Any) -> None:
        super().__init__(message)
        self.status = status
        kind = kind or ("invalid_request_error" if status < 500 else "server_error")
        self.envelope = {
            "error": {"message": message, "type": kind, "param": None, "code": status, **fields}
        }

    @classmethod
    def invalid(cls, error: ValidationError) -> "ModelError":
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        message = f"Invalid request: {place}: {first['msg']}" if place else first["msg"]
        return cls(400, message, param=place or None, code="invalid_parameter")

    @classmethod
    def yielded(cls, error: Any) -> "ModelError":
        fields = dict(error) if isinstance(error, dict) else {"message": error}
        code = fields.get("code")
        if isinstance(code, int) and 400 <= code <= 599:
            status = code
        else:
            status = 400 if fields.get("type") == "invalid_request_error" else 500
        kept = {name: fields[name] for name in ("param", "code") if fields.get(name) is not None}
        return cls(status, str(fields.get("message", "")), fields.get("type") or "", **kept)


def as_answer(item: Any) -> dict[str, Any]:
    """One answer or chunk as a dict. Raises `ModelError` if it is an error."""
    answer = item.model_dump(mode="json") if hasattr(item, "model_dump") else item
    if hasattr(answer, "__fields__"):  # a model of pydantic 1, which older Rays allow
        answer = json.loads(answer.json())
    if not isinstance(answer, dict):
        raise TypeError(f"A model must yield dicts, not {type(item).__name__}.")
    if answer.get("error"):
        raise ModelError.yielded(answer["error"])
    return answer


def _may_be_invalid(text: str) -> bool:
    """Python's `json.dumps` writes these words for numbers that JSON lacks."""
    return "Infinity" in text or "NaN" in text


class Events:
    """One stream. A model's own `[DONE]` is dropped, because the call adds the only one."""

    def __init__(self, wants_usage: bool) -> None:
        self.counts: dict[str, int] = {}
        self.has_output = False
        self._wants_usage = wants_usage

    def render(self, item: Any) -> str:
        """The events to send for an item, if any. Raises `ModelError` if it is an error."""
        if not isinstance(item, str):
            chunk = as_answer(item)
            return f"data: {encode(chunk)}\n\n" if self._keep(chunk) else ""
        # Ray's engines yield finished events, and most need no parsing.
        if self.has_output and not (
            '"prompt_tokens"' in item or '"error"' in item or DONE in item or _may_be_invalid(item)
        ):
            return item
        return "".join(map(self._render_event, EventReader().feed(item.encode(), end_stream=True)))

    def _render_event(self, event: bytes) -> str:
        text, data = f"{event.decode()}\n\n", data_of(event).decode()
        if not event.startswith(b"data:"):
            if event and not event.startswith((b":", b"event:")):
                raise TypeError("A model must yield dicts, or whole server-sent events.")
            return text if event else ""
        if data == "[DONE]" or not self._keep(chunk := as_answer(json.loads(data))):
            return ""
        return f"data: {encode(chunk)}\n\n" if _may_be_invalid(data) else text

    def _keep(self, chunk: dict[str, Any]) -> bool:
        self.has_output = self.has_output or has_output(chunk)
        if not chunk.get("usage"):
            return True
        self.counts = token_counts(chunk["usage"])
        # Clients that did not ask for usage expect a choice in every chunk.
        return self._wants_usage or bool(chunk.get("choices"))


class ModelRequest(NamedTuple):
    method: str
    body: dict[str, Any]
    headers: dict[str, str]
    leg: str  # "prefill", "decode", or empty for a whole request
    steps: StepTimes  # Ray's decode server notes here when prefill and decode ran


class PlainModel:
    """Any deployment whose methods are generators that take a dict and yield dicts."""

    batch_seconds = 0.0

    def __init__(self, user_code: UserCode) -> None:
        self.has_adapters = user_code.is_multiplexed()
        self._instance = user_code.instance
        self._use_threads = user_code.runs_sync_in_threads
        # By method: whether it takes the headers, and whether it runs on a thread.
        self._forms: dict[str, tuple[bool, bool]] = {}

    def has_extra(self, method: str) -> bool:
        """Only a generator counts, because a class may have a helper named `tokenize`."""
        handler = getattr(self._instance, method, None) if method in _EXTRA_METHODS else None
        handler = handler and inspect.unwrap(handler)
        return inspect.isasyncgenfunction(handler) or inspect.isgeneratorfunction(handler)

    async def generate(self, request: ModelRequest) -> Items:
        method, body = request.method, request.body
        handler = getattr(self._instance, method, None)
        if not callable(handler):
            raise ModelError(400, f"The model {body['model']} does not support {method}.")
        if method not in self._forms:
            takes_headers = "headers" in inspect.signature(handler).parameters
            self._forms[method] = (takes_headers, self._use_threads and _is_sync(handler))
        takes_headers, in_thread = self._forms[method]
        keywords = {"headers": request.headers} if takes_headers else {}
        return await _open_stream(partial(handler, body, **keywords), in_thread)

    def explain(self, error: Exception, request_id: str) -> ModelError:
        """What the client may know about an exception."""
        if isinstance(error, ValidationError):
            return ModelError.invalid(error)
        status = getattr(error, "status_code", None)
        if isinstance(status, int) and 400 <= status <= 599 and status != 500:
            return ModelError(status, str(getattr(error, "detail", error)))
        return ModelError(500, f"Internal Server Error (Request ID: {request_id})")


class RayModel:
    """One of ray.serve.llm's servers."""

    def __init__(self, server: LlmServer) -> None:
        self.has_adapters = server.has_adapters
        self.batch_seconds = server.batch_seconds  # how long tokens may wait, to leave together
        self._server = server

    def has_extra(self, method: str) -> bool:
        """Ray's ingress serves the others. It cannot tokenize a chat, though the server can."""
        return method == "tokenize"

    async def generate(self, request: ModelRequest) -> Items:
        method, body, headers, leg, steps = request
        server = self._server
        if server.runs_prefill and not leg:
            body.pop("kv_transfer_params", None)  # The server sets these, never the client.
        try:
            parsed = server.parse(method, body)
        except InvalidLlmRequest as error:
            raise ModelError(400, f"Invalid request: {error}", code="invalid_parameter") from error
        call = partial(server.generate, method, parsed, headers, bool(leg), steps)
        return await _open_stream(call, in_thread=False)

    def explain(self, error: Exception, request_id: str) -> ModelError:
        for candidate in (error, self._server.cause_of(error)):
            if isinstance(candidate, ValidationError):
                return ModelError.invalid(candidate)
        return ModelError.yielded(self._server.explain(error, request_id))


ModelBackend = PlainModel | RayModel


def model_for(user_code: UserCode) -> ModelBackend:
    server = user_code.llm_server()
    return PlainModel(user_code) if server is None else RayModel(server)


def _is_sync(handler: Any) -> bool:
    return not any(
        inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        for function in (handler, inspect.unwrap(handler))
    )


async def _open_stream(call: Callable[[], Any], in_thread: bool) -> Items:
    """As in Serve, `call` may return a generator, async or not, or a coroutine that gives one."""
    result = await to_thread.run_sync(call) if in_thread else call()
    if inspect.isawaitable(result):
        result = await result
    if isinstance(result, AsyncGenerator):
        return result
    if not isinstance(result, Generator):
        raise TypeError(f"A model's method must be a generator, not return {type(result)}.")
    return iterate_in_thread(lambda: result) if in_thread else _on_the_loop(result)


async def _on_the_loop(items: Generator[Any, None, Any]) -> Items:
    with contextlib.closing(items):
        for item in items:
            yield item
            await asyncio.sleep(0)  # lets a cancel arrive


class LlmCall(Call):
    """One request to a model's server, or its prefill or decode leg."""

    kind = "llm"
    # Streams with output that waits for the batch timer. They share one timer, so that their
    # tokens share one write.
    _batched: ClassVar[dict["LlmCall", None]] = {}
    _batch_seconds = 0.0  # zero until the first token has left

    @property
    def details(self) -> ModelDetails:
        return ModelDetails(*self.head.details or ())

    @property
    def method_name(self) -> str:
        return self.details.method

    async def serve(self) -> None:
        model, request_id, details = self.context.model, self.head.request_id, self.details
        self._steps: StepTimes = {}
        method, leg = details.method, details.leg
        try:
            if method not in _METHODS and not model.has_extra(method):
                message = f"The model {details.model} does not support {method}."
                raise ModelError(404, message, "not_found_error")
            if self.head.model_id and not model.has_adapters:
                message = f"The model {details.model} does not exist."
                raise ModelError(404, message, "not_found_error")
            body = await self._read_request(details)
            streams = method in _GENERATING and bool(body.get("stream"))
            if asking := streams and model_stream.options_for_usage(body):
                body["stream_options"] = asking
            events = Events(wants_usage=not asking)
            headers = {n.decode("latin-1"): v.decode("latin-1") for n, v in self.head.headers}
            items = await model.generate(ModelRequest(method, body, headers, leg, self._steps))
            async with contextlib.aclosing(items):
                if streams:
                    await self._stream(items, events, model.batch_seconds)
                else:
                    await self._answer(items, leg)
        except Exception as error:
            explained = error if isinstance(error, ModelError) else model.explain(error, request_id)
            if explained.status >= 500:
                self.note_exception(error)
            await self._send_error(explained)
            if explained.status >= 500:
                raise

    async def _read_request(self, details: ModelDetails) -> dict[str, Any]:
        data = await self.read_all()
        # In the decode leg, prefill's kv_transfer_params come ahead of the client's body.
        leg, cut = details.leg, details.handoff_size
        try:
            body: dict[str, Any] = json.loads(data[cut:])
        except RecursionError:
            raise ModelError(400, "The request's body is nested too deeply.") from None
        except ValueError as error:  # The worker only skims a large body.
            raise ModelError(400, f"The request's body is not valid JSON: {error}") from None
        body["model"] = details.model
        if leg:
            body.setdefault("request_id", self.head.request_id)
        if leg == "decode":
            body["kv_transfer_params"] = json.loads(data[:cut])
        elif leg == "prefill":
            body.update(stream=False, max_tokens=1, kv_transfer_params=dict(_FOR_REMOTE_DECODE))
            if "max_completion_tokens" in body:
                body["max_completion_tokens"] = 1
            body.pop("stream_options", None)
            body.pop("min_tokens", None)
        return body

    async def _answer(self, items: Items, leg: str) -> None:
        async for item in items:
            if self.finished:
                raise TypeError("A model must yield one answer to a request that is not streamed.")
            answer = as_answer(item[0] if isinstance(item, list) else item)
            data = encode(answer.get("kv_transfer_params") if leg == "prefill" else answer).encode()
            self.log_fields = token_counts(answer.get("usage"))
            self._send_head(200, _JSON)
            await self.write(data, False)
        if not self.finished:
            raise TypeError("The model yielded nothing.")

    async def _stream(self, items: Items, events: Events, batch_seconds: float) -> None:
        try:
            async for item in items:
                for part in item if isinstance(item, list) else (item,):
                    data = events.render(part).encode()
                    if not self.status:
                        self._send_head(200, _EVENT_STREAM)
                    await self.write(data, True)
                if events.has_output:
                    self._batch_seconds = batch_seconds
        finally:
            self._batch_seconds = 0.0
            self.log_fields = events.counts
        if not self.status:
            raise TypeError("The model yielded nothing.")
        await self.write(DONE.encode(), False)

    async def _send_error(self, error: ModelError) -> None:
        if self.finished:
            return
        text = encode(error.envelope)
        if self.status:
            self.log_fields = {**(self.log_fields or {}), "stream_error": error.status}
            self.status = str(error.status)
            await self.write(f"data: {text}\n\n".encode(), False)
        else:
            self._send_head(error.status, _JSON)
            await self.write(text.encode(), False)

    def _send_head(self, status: int, content_type: tuple[bytes, bytes]) -> None:
        now = time.monotonic()
        ages = [(_STEP_HEADERS[step], b"%f" % (now - at)) for step, at in self._steps.items()]
        self.status = str(status)
        self.respond(status, [content_type, *ages])

    def _post(self) -> None:
        if not self._batch_seconds:
            super()._post()
            return
        if not self._batched:
            loop = self.context.adapter.user_loop
            loop.call_later(self._batch_seconds, self._post_batch, context=contextvars.Context())
        self._batched[self] = None

    @classmethod
    def _post_batch(cls) -> None:
        for call in cls._batched:
            Call._post(call)
        cls._batched.clear()
