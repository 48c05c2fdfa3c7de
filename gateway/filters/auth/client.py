"""The HTTP client of forward authentication. Import this only when a route has that."""

import logging
import time
from typing import NamedTuple

import aiohttp

from gateway.base.request import Header
from gateway.base.stream import Headers

logger = logging.getLogger(__name__)

MAX_BODY = 256 * 1024
_CONNECTIONS = 128  # to one service
_QUIET_SECONDS = 10.0


class Verdict(NamedTuple):
    status: int
    headers: list[Header]
    body: bytes

    @property
    def admits(self) -> bool:
        return 200 <= self.status <= 299


class AuthClient:
    def __init__(self) -> None:
        self._quiet_until = 0.0
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, limit_per_host=_CONNECTIONS),
            # One user's cookies must never go out with another's request.
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(total=None),
            skip_auto_headers=("accept", "accept-encoding", "user-agent"),
            max_line_size=2**16,
            max_field_size=2**16,
        )

    async def ask(self, url: str, headers: Headers, app: str) -> Verdict | None:
        """None if the service gives no usable answer."""
        texts = [(name.decode(), value.decode(errors="replace")) for name, value in headers]
        try:
            async with self._session.get(url, headers=texts, allow_redirects=False) as response:
                body = b""
                async for piece in response.content.iter_any():
                    body += piece
                    if len(body) > MAX_BODY:
                        return self._no_answer(app, f"its body is over {MAX_BODY} bytes")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # Only the kind: the text may quote headers, and so credentials.
            return self._no_answer(app, type(error).__name__)
        if not 200 <= response.status <= 599:
            return self._no_answer(app, f"its status is {response.status}")
        answered = [(bytes(name).lower(), bytes(value)) for name, value in response.raw_headers]
        return Verdict(response.status, answered, body)

    async def close(self) -> None:
        await self._session.close()

    def _no_answer(self, app: str, cause: str) -> Verdict | None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
            logger.warning("The authentication service of %s gives no answer: %s.", app, cause)
        return None
