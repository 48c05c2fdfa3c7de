"""Calls to a model server. The worker gets the finished HTTP response, and only relays it."""

import asyncio
import contextlib
import contextvars
import json
import time
from collections.abc import AsyncGenerator
from functools import cache
from typing import TYPE_CHECKING, Any

from .call import Call
from .host import Host
from .llm_events import DONE, Events, ModelError, as_answer, encode, token_counts
from .llm_plain import Body, PlainServer

if TYPE_CHECKING:
    from .llm_ray import RayServer

_METHODS = ("chat", "completions", "embeddings")
_JSON = (b"content-type", b"application/json")
_EVENT_STREAM = (b"content-type", b"text/event-stream; charset=utf-8")
# What vLLM's connectors expect of a request whose KV cache another engine will fetch.
_FOR_REMOTE_DECODE = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}


@cache
def server_in(host: Host) -> "PlainServer | RayServer":
    """Raises if this is one of Ray's servers, and the names that the agent needs have moved."""
    for cls in type(host.wrapper.user_callable).__mro__:
        if cls.__name__ == "LLMServer" and cls.__module__.startswith("ray."):
            from .llm_ray import RayServer

            return RayServer(host)
    return PlainServer(host)


class LlmCall(Call):
    """`extra` has the `method` and the `model`; for a leg, also `leg` and decode's `handoff`."""

    # All of a replica's streams share one timer, so that their tokens share one write.
    _held: "dict[LlmCall, None]" = {}  # noqa: RUF012
    _hold_seconds = 0.0

    def prepare(self) -> None:
        self.metadata.call_method = self.extra["method"]

    async def serve(self) -> None:
        server = server_in(self.services.host)
        self._steps: dict[bytes, float] = {}
        method, leg = self.extra["method"], self.extra.get("leg", "")
        try:
            if method not in _METHODS:
                raise ModelError(404, f"The gateway's agent does not know the method {method}.")
            if self.metadata.multiplexed_model_id and not server.has_adapters:
                message = f"The model {self.extra['model']} does not exist."
                raise ModelError(404, message, "not_found_error")
            body = await self._read_request(leg)
            streams = method != "embeddings" and bool(body.get("stream"))
            options = body.get("stream_options")
            events = Events(isinstance(options, dict) and bool(options.get("include_usage")))
            headers = {n.decode("latin-1"): v.decode("latin-1") for n, v in self.headers}
            items = await server.generate(method, body, headers, leg, self._steps)
            async with contextlib.aclosing(items):
                if streams:
                    await self._stream(items, events, server.batch_seconds)
                else:
                    await self._answer(items, leg)
        except ModelError as error:
            await self._refuse(error)
            if error.status >= 500:
                raise
        except Exception as error:
            explained = server.explain(error, self.metadata.request_id)
            await self._refuse(explained)
            if explained.status >= 500:
                raise

    async def _read_request(self, leg: str) -> Body:
        pieces = []
        while piece := await self.read():
            pieces.append(piece)
        if piece is None:
            raise asyncio.CancelledError
        data = b"".join(pieces)
        # On the decode leg, prefill's kv_transfer_params come ahead of the client's body.
        cut = self.extra.get("handoff", 0)
        try:
            body: Body = json.loads(data[cut:])
        except RecursionError:
            raise ModelError(400, "The request's body is nested too deeply.") from None
        body["model"] = self.extra["model"]
        if leg:
            body.setdefault("request_id", self.metadata.request_id)
        if leg == "decode":
            body["kv_transfer_params"] = json.loads(data[:cut])
        elif leg == "prefill":
            body.update(stream=False, max_tokens=1, kv_transfer_params=dict(_FOR_REMOTE_DECODE))
            if "max_completion_tokens" in body:
                body["max_completion_tokens"] = 1
            body.pop("stream_options", None)
            body.pop("min_tokens", None)
        return body

    async def _answer(self, items: AsyncGenerator[Any, None], leg: str) -> None:
        async for item in items:
            if self.finished:
                raise TypeError("A model must yield one answer to a request that is not streamed.")
            answer = as_answer(item[0] if isinstance(item, list) else item)
            data = encode(answer.get("kv_transfer_params") if leg == "prefill" else answer).encode()
            self.facts = token_counts(answer)
            self._begin(200, _JSON)
            await self.write(data, False)
        if not self.finished:
            raise TypeError("The model yielded nothing.")

    async def _stream(
        self, items: AsyncGenerator[Any, None], events: Events, batch_seconds: float
    ) -> None:
        try:
            async for item in items:
                for part in item if isinstance(item, list) else (item,):
                    data = events.render(part).encode()
                    if not self.status:
                        self._begin(200, _EVENT_STREAM)
                    await self.write(data, True)
                if events.has_output:
                    self._hold_seconds = batch_seconds
        finally:
            self._hold_seconds = 0.0
            self.facts = events.counts
        if not self.status:
            raise TypeError("The model yielded nothing.")
        await self.write(DONE.encode(), False)

    async def _refuse(self, error: ModelError) -> None:
        if self.finished:
            return
        text = encode(error.envelope)
        if self.status:
            self.facts = {**(self.facts or {}), "stream_error": error.status}
            self.status = str(error.status)
            await self.write(f"data: {text}\n\n".encode(), False)
        else:
            self._begin(error.status, _JSON)
            await self.write(text.encode(), False)

    def _begin(self, status: int, content_type: tuple[bytes, bytes]) -> None:
        now = time.monotonic()
        ages = [(step, b"%f" % (now - at)) for step, at in self._steps.items()]
        self.status = str(status)
        self.respond(status, [content_type, *ages])

    def _post(self) -> None:
        if not self._hold_seconds:
            super()._post()
            return
        if not self._held:
            loop = self.services.host.user_loop
            loop.call_later(self._hold_seconds, self._post_held, context=contextvars.Context())
        self._held[self] = None

    @classmethod
    def _post_held(cls) -> None:
        for call in cls._held:
            Call._post(call)
        cls._held.clear()
