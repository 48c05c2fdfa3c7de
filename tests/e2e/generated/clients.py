"""Plays a case's client against one port, and returns the answer and the side effects."""

import asyncio
import contextlib
import json
import secrets
import socket
import struct
from urllib.parse import urlencode

import h11
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidMessage, InvalidStatus

from tests.apps.interpreter import digest, payload

PATIENCE = 15
_FRAMING = {"date", "server", "content-length", "transfer-encoding", "connection"}
_HANDSHAKE = {"sec-websocket-accept", "upgrade"}


class TooSlow(Exception):
    """The timeout came before the handler had reached its pause."""


def _headers(pairs):
    named = ((name.lower(), value) for name, value in pairs)
    return sorted([name, value] for name, value in named if name not in _FRAMING | _HANDSHAKE)


def _reset(transport):
    with contextlib.suppress(OSError):
        linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    transport.abort()


class Client:
    """`slack` multiplies the waits that no event can end, for a busy machine."""

    def __init__(self, case, port, control_port, slack):
        self.case, self.port, self.act = case, port, case["act"]
        self.answer = {}
        self._control_port, self._slack = control_port, slack
        self._run = secrets.token_hex(8)
        query = urlencode({"run": self._run, "script": json.dumps(case["script"])})
        self.target = f"{case['path']}?{query}"
        self.headers = {"x-request-id": "same", "serve_multiplexed_model_id": ""}
        if self.act == "times out":
            self.headers["x-request-timeout-seconds"] = str(2 * slack)
        elif self.act == "outlived":
            self.headers["x-request-disconnect-disabled"] = "?1"

    async def play(self):
        loop = asyncio.get_running_loop()
        deadline = loop.time() + 2 * self._slack
        talking = asyncio.create_task(self.talk())
        try:
            patience = 2 * self._slack if self.act == "times out" else PATIENCE
            state = await self._control(until="paused", patience=patience)
            if state["paused"]:
                await self._until(lambda: talking.done() or self.has_read(state["sent"]))
            if self.act == "times out" and loop.time() > deadline - 0.1:
                await self._control(until="ended", notice=0, patience=1)
                raise TooSlow
            notice = await self._do_act(talking, deadline) if state["paused"] else 0
            effects = await self._control(until="ended", notice=notice, patience=PATIENCE)
            await asyncio.wait([talking], timeout=PATIENCE)
            if not talking.done():
                self.answer["end"] = "hangs"
            elif not talking.cancelled():
                talking.result()
            if self.act == "times out" and "body" in self.answer:
                self.answer["body"] = self.answer["body"].replace(b"%.1f" % (2 * self._slack), b"")
            return {"answer": self.summary(), **effects}
        finally:
            talking.cancel()
            self.drop()

    async def _do_act(self, talking, deadline):
        """Returns how long the handler may take to notice."""
        if self.act in ("waits", "stalls"):
            self.go_on()
            return 0
        if self.act == "times out":
            await asyncio.sleep(deadline - asyncio.get_running_loop().time())
            await asyncio.wait([talking], timeout=PATIENCE)
        else:
            await self.leave()
            talking.cancel()
            # How much more it had read by then is chance.
            self.answer = {"end": "left"}
        return self._slack / 2

    async def _until(self, condition):
        for _ in range(PATIENCE * 50):
            if condition():
                return
            await asyncio.sleep(0.02)
        self.answer["held back"] = True

    async def _control(self, **query):
        path = "/plain" if self.case["path"] == "/plain" else "/interpreter/async"
        reader, writer = await asyncio.open_connection("127.0.0.1", self._control_port)
        with contextlib.closing(writer):
            target = f"{path}?{urlencode({'run': self._run, **query})}"
            writer.write(f"GET {target} HTTP/1.0\r\n\r\n".encode())
            return json.loads((await reader.read()).partition(b"\r\n\r\n")[2])

    async def stall(self):
        await asyncio.sleep(0.3 if self.act == "stalls" else 0)

    def go_on(self):
        pass


class HttpClient(Client):
    _writer = None

    async def talk(self):
        case, self._http = self.case, h11.Connection(h11.CLIENT)
        reader, self._writer = await asyncio.open_connection("127.0.0.1", self.port)
        framing = (
            ("transfer-encoding", "chunked")
            if case["chunked"]
            else ("content-length", str(case["body"]))
        )
        headers = [("host", "example.test"), framing, *self.headers.items()]
        self._send(h11.Request(method=case["method"], target=self.target, headers=headers))
        self._send(h11.Data(data=payload(case["body"])))
        if case["pause"][1] != "upload":
            self._send(h11.EndOfMessage())
        await self.stall()
        answer = self.answer
        try:
            await self._read(reader, answer)
            answer["end"] = "complete"
        except (h11.RemoteProtocolError, ConnectionError):
            answer["end"] = "broken"

    async def _read(self, reader, answer):
        while type(event := self._http.next_event()) is not h11.EndOfMessage:
            if event is h11.NEED_DATA:
                self._http.receive_data(await reader.read(1 << 20))
            elif type(event) is h11.Response:
                headers = _headers((name.decode(), value.decode()) for name, value in event.headers)
                answer.update(status=event.status_code, headers=headers, body=b"", chunks=[])
            else:
                answer["body"] += event.data
                if event.chunk_end:
                    answer["chunks"].append(len(answer["body"]))

    def _send(self, event):
        self._writer.write(self._http.send(event))

    def has_read(self, size):
        if self.case["pause"][0] == "before":
            return self._writer is not None
        is_whole = self.case["method"] == "HEAD" or len(self.answer.get("body", b"")) >= size
        # Once the handler is past its response, all of that is due.
        return "status" in self.answer and is_whole and self.case["pause"][0] != "after"

    def go_on(self):
        if self.case["pause"][1] == "upload":
            self._send(h11.EndOfMessage())

    async def leave(self):
        if self.act == "resets":
            _reset(self._writer.transport)
        self._writer.close()

    def drop(self):
        if self._writer is not None:
            self._writer.transport.abort()

    def summary(self):
        body = self.answer.get("body", b"")
        return self.answer | {"body": body.decode() if len(body) < 100 else digest(body)}


class SocketClient(Client):
    _socket = _raw = None

    async def talk(self):
        answer = self.answer
        self._raw = socket.create_connection(("127.0.0.1", self.port))
        options = {"max_size": None, "compression": None, "open_timeout": None, "proxy": None}
        try:
            self._socket = await connect(
                f"ws://example.test{self.target}",
                sock=self._raw,
                subprotocols=["one", "two"],
                additional_headers=self.headers,
                ping_interval=None,
                **options,
            )
        except InvalidStatus as refused:
            response = refused.response
            headers = _headers(response.headers.raw_items())
            answer.update(status=response.status_code, headers=headers, body=bytes(response.body))
            return
        except (InvalidMessage, ConnectionError):
            answer["end"] = "broken"
            return
        headers = _headers(self._socket.response.headers.raw_items())
        answer.update(status=101, headers=headers, messages=[])
        sending = asyncio.create_task(self._send_all())
        try:
            await self.stall()
            while True:
                answer["messages"].append(digest(await self._socket.recv()))
        except ConnectionClosed as closed:
            answer["end"] = [closed.rcvd.code, closed.rcvd.reason] if closed.rcvd else "broken"
        finally:
            sending.cancel()

    async def _send_all(self):
        with contextlib.suppress(ConnectionClosed):
            for number, (size, as_text) in enumerate(self.case["messages"]):
                await self._socket.send(payload(size, number), text=as_text)

    def has_read(self, count):
        if self.case["pause"][0] == "handshake":
            return True
        return "messages" in self.answer and len(self.answer["messages"]) >= count

    async def leave(self):
        if self._socket is None:
            self._raw.shutdown(socket.SHUT_RDWR)
        elif self.act == "resets":
            _reset(self._socket.transport)
        else:
            await self._socket.close(*self.case["close"])

    def drop(self):
        if self._socket is not None:
            self._socket.transport.abort()

    def summary(self):
        return self.answer | {"body": self.answer.get("body", b"").decode()}


async def play(case, port, control_port, slack=1):
    client = SocketClient if "messages" in case else HttpClient
    while True:
        try:
            return await client(case, port, control_port, slack).play()
        except TooSlow:
            assert slack < 32, f"the handler never reached its pause: {json.dumps(case)}"
            slack *= 2
