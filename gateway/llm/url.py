"""Models at a URL: OpenAI-compatible servers outside the cluster.

Each of a model's URLs is a replica in a pool, so balancing, priorities and turns work as they do
for a deployment. This loads aiohttp, so import it only when the configuration has such a model.
"""

import asyncio
import logging
import math
import os
import ssl
from time import monotonic
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from gateway.base.addresses import is_loopback
from gateway.base.errors import HANDLER_FAILED, Failure, Reason
from gateway.base.request import Request
from gateway.base.stream import Downstream
from gateway.config.schema import Config, Model
from gateway.proxy.clusters import configure_pool
from gateway.routing.pool import Pool, RejectReason
from gateway.routing.replica import Endpoint, Replica, RoutingContext
from gateway.transport.link_request import rejection
from gateway.transport.memory import BufferAccount

logger = logging.getLogger(__name__)

_MAX_OPEN = 1024  # requests of one worker to one URL
_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=5, sock_read=600)
# Below the 5 s of uvicorn and llama.cpp, so that a server never closes a connection as we reuse it.
_IDLE_SECONDS = 4.0
_QUIET_SECONDS = 10.0  # between one model's warnings
# The others describe the gateway's own account with the provider, or set its cookies.
_RETURNED = (b"content-type", b"retry-after")
_NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


class _Response(aiohttp.ClientResponse):
    """Gives up the connection of a 500, which uvicorn is about to close without saying so."""

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        protocol = connection.protocol
        await super().start(connection)
        if self.status == 500 and protocol is not None:
            # A response that came whole has already put its connection back in the pool.
            (protocol.close if self.closed else protocol.force_close)()
        return self


class UrlServers:
    """A worker's connections to all models at URLs."""

    def __init__(self, context: RoutingContext) -> None:
        self.by_model: dict[tuple[str, str], UrlServer] = {}  # by application and id
        self._context = context
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=ssl.create_default_context()
            ),
            # What a server sets in one caller's answer must not go out with another's request.
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=_TIMEOUT,
            response_class=_Response,
        )

    def configure(self, config: Config) -> None:
        """An unchanged model keeps its pool, which counts the requests that are open."""
        earlier, self.by_model = self.by_model, {}
        for model in (model for model in config.models if model.url):
            server = earlier.get((model.app, model.id))
            if server is None or server.model != model:
                server = UrlServer(model, self._session, self._context)
            self.by_model[model.app, model.id] = server
            configure_pool(server.pool, config)

    async def close(self) -> None:
        await self._session.close()


class UrlServer:
    """One model, at one or more URLs."""

    def __init__(
        self, model: Model, session: aiohttp.ClientSession, context: RoutingContext
    ) -> None:
        self.model, self.session = model, session
        self.name = model.model or model.id  # as its server knows it
        self.pool = Pool(model.app, model.id, context, set())
        self.bases: dict[str, URL] = {}  # by replica id
        self.proxies: dict[str, str | None] = {}
        self.headers = {"accept-encoding": "identity", "user-agent": "serve-gateway"}
        self._context = context
        self._quiet_until = 0.0
        if secret := os.environ.get(model.secret_env or "", "").strip():
            self.headers["authorization"] = f"Bearer {secret}"
        for number, base in enumerate(map(URL, model.url or ())):
            # The id is logged, so it has no path or query, which may hold a secret.
            id, host = f"{base.host}:{base.port}#{number}", base.host or ""
            is_direct = is_loopback(host) or proxy_bypass(host)
            self.bases[id] = base
            self.proxies[id] = None if is_direct else getproxies().get(base.scheme)
            self.pool.put_replica(id, Endpoint(host, base.port or 0, _MAX_OPEN))

    def connect(
        self,
        request: Request,
        downstream: Downstream,
        buffers: BufferAccount,
        path: str,
        content_type: bytes,
    ) -> "UrlRequest | Failure":
        if self.model.secret_env and "authorization" not in self.headers:
            self.warn(f"has no key, because {self.model.secret_env} is not set")
            return Failure(Reason.UNAVAILABLE, "The gateway has no key for the model's server.")
        return UrlRequest(self, request, downstream, buffers, path, content_type)

    def url_of(self, replica: Replica, path: str) -> URL:
        """A base such as /openai/v1 stands for /v1. Other routes lie beside its /v1."""
        base = self.bases[replica.id]
        start = base.raw_path.rstrip("/")
        path = start + path[3:] if path.startswith("/v1/") else start.removesuffix("/v1") + path
        return base.with_path(path, encoded=True).with_query(base.query)

    def watch_queue(self) -> asyncio.TimerHandle | None:
        """Applies `queue_timeout` to a request that has just begun to wait."""
        if math.isinf(seconds := self._context.queue_timeout):
            return None
        return asyncio.get_running_loop().call_later(seconds + 0.01, self.pool.expire)

    def take_out(self, replica: Replica) -> None:
        """Leave a URL that cannot be reached alone for a while."""
        if not replica.unreachable:
            pause = self.pool.unreachable(replica)
            asyncio.get_running_loop().call_later(pause, self.pool.reachable, replica)

    def warn(self, problem: str) -> None:
        if monotonic() > self._quiet_until:
            self._quiet_until = monotonic() + _QUIET_SECONDS
            logger.warning("The model %s %s.", self.model.id, problem)


class UrlRequest:
    """An `Upstream` to its model call, and a `Waiter` to its pool.

    Only the body goes out. None of the client's headers do, so neither can its credential.
    """

    def __init__(
        self,
        server: UrlServer,
        request: Request,
        downstream: Downstream,
        buffers: BufferAccount,
        path: str,
        content_type: bytes,
    ) -> None:
        self.request, self.priority = request, request.priority
        self.caller_name = request.caller.unique_name if request.caller else ""
        self.arrival, self.submitted_at = 0, 0.0
        self._server, self._buffers, self._path = server, buffers, path
        self._downstream = downstream
        self._headers = server.headers | {"content-type": content_type.decode()}
        self._body = b""
        self._tries_left = len(server.bases)
        self._has_ended = False
        self._task: asyncio.Task[None] | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._has_room = asyncio.Event()

    # From the downstream

    def on_request_body(self, data: bytes, end_stream: bool) -> None:
        self._body = data

    def start(self) -> None:
        self._server.pool.submit(self)
        if not self._has_ended:
            self._expiry = None if self._task else self._server.watch_queue()
            self._buffers.hold_request(self, len(self._body), self._task is None)

    def resume_writing(self) -> None:
        self._has_room.set()

    def hang_up(self) -> None:
        """The request just runs on."""

    def cancel(self) -> None:
        """Closes the connection, which is what makes a server stop generating."""
        self._end()
        self._server.pool.withdraw(self)
        if self._task is not None and self._task is not asyncio.current_task():
            self._task.cancel()

    def shed(self, failure: Failure) -> None:
        if not self._has_ended:
            self.cancel()
            self._downstream.on_failure(failure)

    # From the pool

    def on_assigned(self, replica: Replica, granted: bool) -> None:
        self.request.info.queue_seconds = monotonic() - self.submitted_at
        self._task = asyncio.create_task(self._run(replica))
        # A callback and not `finally`, because a task that is cancelled early never starts.
        self._task.add_done_callback(lambda _: self._server.pool.release(replica))

    def on_rejected(self, why: RejectReason) -> None:
        self.shed(rejection(self._server.pool, why))

    # The call

    async def _run(self, replica: Replica) -> None:
        server, info = self._server, self.request.info
        info.replica_id = replica.id
        try:
            await self._relay(replica)
        except _NOT_SENT as error:
            info.replica_id, self._tries_left = "", self._tries_left - 1
            server.warn(f"cannot be reached at {replica.id}: {_cause(error)}")
            server.take_out(replica)
            if self._tries_left and server.pool.has_usable_replica():
                server.pool.resubmit(self)
            else:
                self.shed(Failure(Reason.UNAVAILABLE, "The model's server cannot be reached.", 1))
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
            server.warn(f"broke off an answer at {replica.id}: {_cause(error)}")
            self.shed(_bad_gateway("broke off its answer"))
        except Exception:
            logger.exception("Could not relay an answer of the model %s.", server.model.id)
            self.shed(HANDLER_FAILED)

    async def _relay(self, replica: Replica) -> None:
        server, downstream, started_at = self._server, self._downstream, monotonic()
        async with server.session.post(
            server.url_of(replica, self._path),
            data=aiohttp.BytesPayload(memoryview(self._body)),
            headers=self._headers,
            proxy=server.proxies[replica.id],
            allow_redirects=False,
        ) as response:
            replica.dial_failures, status, content = 0, response.status, response.content
            self._drop_body()
            if problem := _problem_of(status):
                self.request.info.replica_id = ""  # No model has worked on it.
                server.warn(f"has a server at {replica.id} that {problem}, with {status}")
                self.shed(_bad_gateway(problem))
                return
            named = ((name.lower(), value) for name, value in response.raw_headers)
            downstream.on_response_head(status, [h for h in named if h[0] in _RETURNED], b"", False)
            while not self._has_ended:
                data = await content.readany()
                if is_last := content.at_eof():
                    self.request.info.replica_seconds = monotonic() - started_at
                    self._end()
                downstream.on_response_body(data, is_last)
                if not self._has_ended and not downstream.is_writable():
                    self._has_room.clear()
                    await self._has_room.wait()

    def _drop_body(self) -> None:
        self._body = b""
        self._buffers.hold_request(self, 0)

    def _end(self) -> None:
        self._has_ended = True
        self._drop_body()
        if self._expiry is not None:
            self._expiry.cancel()


def _problem_of(status: int) -> str | None:
    """Answers that a client must not see. A refusal is not of its key, and may quote ours."""
    if status in (401, 403, 407):
        return "refused the gateway's key"
    if not 200 <= status <= 599:
        return "is not an HTTP server"
    return "sent a redirect, which is never followed" if 300 <= status < 400 else None


def _bad_gateway(problem: str) -> Failure:
    return Failure(Reason.HANDLER_FAILED, f"The model's server {problem}.", status=502)


def _cause(error: Exception) -> str:
    """Most of aiohttp's messages quote the URL, whose query may hold a secret."""
    return str(error) if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
