"""Plug-ins for tests. The header `x-do` tells them how to behave."""

import asyncio
import sys

from gateway.plugin import Plugin, Response


class Gate(Plugin):
    """Admits a request whose `x-pass` is the password."""

    def __init__(self, password="open"):
        self.password = password
        self.seen = 0

    async def on_request(self, request):
        await asyncio.sleep(0)
        self.seen += 1
        request.log["seen"] = self.seen
        if request.headers.get("x-pass") != self.password:
            request.counts["refused"] += 1
            return Response(403, "No pass.", headers={"x-why": "no pass"})
        facts = (request.protocol, request.method, request.path, request.app, request.caller)
        request.headers["x-facts"] = " ".join(map(str, facts))
        request.headers["x-gateway-key-name"] = "forged"
        request.state["admitted"] = "yes"
        return None

    def on_response(self, request, response):
        response.headers["x-gate"] = f"{response.status} {request.state.get('admitted', 'no')}"

    def on_end(self, request, outcome):
        request.log["ended"] = outcome


class Faulty(Plugin):
    def on_request(self, request):
        fault = request.headers.get("x-do")
        return getattr(self, fault)(request) if fault and hasattr(self, fault) else None

    def on_response(self, request, response):
        if request.headers.get("x-do") == "spoil_the_response":
            raise ZeroDivisionError
        return Response(403) if request.headers.get("x-do") == "refuse_too_late" else None

    def raises(self, request):
        raise ZeroDivisionError

    def exits(self, request):
        sys.exit(0)

    def returns_false(self, request):
        return False

    def splits_a_header(self, request):
        request.headers["x-note"] = "a\r\nx-admin: 1"

    async def raises_later(self, request):
        await asyncio.sleep(0)
        raise ZeroDivisionError

    async def exits_later(self, request):
        await asyncio.sleep(0)
        sys.exit(0)

    async def cancels_itself(self, request):
        raise asyncio.CancelledError

    async def hangs(self, request):
        await asyncio.Event().wait()

    async def admits_when_cancelled(self, request):
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return
