"""Calls to a model server. The worker gets the finished HTTP response, and only relays it."""

import asyncio
import contextlib
import contextvars
import json
import time
from typing import Any, ClassVar

from ...ray_compat.adapter import StepTimes
from ...wire import model_stream
from ...wire.frames import ModelDetails
from ..call import Call
from .events import DONE, Events, ModelError, as_answer, encode
from .model import Items, ModelRequest

_METHODS = ("chat", "completions", "embeddings")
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
        model, request_id = self.context.model, self.head.request_id
        self._steps: StepTimes = {}
        method, leg = self.method_name, self.details.leg
        try:
            if method not in _METHODS:
                raise ModelError(404, f"The gateway's agent does not know the method {method}.")
            if self.head.model_id and not model.has_adapters:
                message = f"The model {self.details.model} does not exist."
                raise ModelError(404, message, "not_found_error")
            body = await self._read_request(leg)
            streams = method != "embeddings" and bool(body.get("stream"))
            options = body.get("stream_options")
            events = Events(isinstance(options, dict) and bool(options.get("include_usage")))
            headers = {n.decode("latin-1"): v.decode("latin-1") for n, v in self.head.headers}
            items = await model.generate(ModelRequest(method, body, headers, leg, self._steps))
            async with contextlib.aclosing(items):
                if streams:
                    await self._stream(items, events, model.batch_seconds)
                else:
                    await self._answer(items, leg)
        except Exception as error:
            explained = error if isinstance(error, ModelError) else model.explain(error, request_id)
            await self._send_error(explained)
            if explained.status >= 500:
                raise

    async def _read_request(self, leg: str) -> dict[str, Any]:
        pieces = []
        while piece := await self.read():
            pieces.append(piece)
        if piece is None:
            raise asyncio.CancelledError
        data = b"".join(pieces)
        # In the decode leg, prefill's kv_transfer_params come ahead of the client's body.
        cut = self.details.handoff_size
        try:
            body: dict[str, Any] = json.loads(data[cut:])
        except RecursionError:
            raise ModelError(400, "The request's body is nested too deeply.") from None
        except ValueError as error:  # The worker only skims a large body.
            raise ModelError(400, f"The request's body is not valid JSON: {error}") from None
        body["model"] = self.details.model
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
            self.log_fields = model_stream.token_counts(answer.get("usage"))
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
