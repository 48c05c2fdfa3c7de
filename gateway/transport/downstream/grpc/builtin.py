"""The services that the gateway answers itself: Serve's API, health and reflection."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol

import grpc
from google.protobuf.field_mask_pb2 import FieldMask
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue

from gateway.base.request import Request
from gateway.transport.downstream.grpc import reflection
from gateway.transport.downstream.grpc.call import make_request
from gateway.transport.downstream.grpc.methods import set_status
from gateway.transport.downstream.grpc.open_call import OpenCall

_WATCH_SECONDS = 0.25


Serve = Callable[[OpenCall], Awaitable[bytes | None]]


class Directory(Protocol):
    def health(self) -> tuple[bool, str]: ...

    def visible_apps(self, request: Request) -> dict[str, str]:
        """The names of the applications that this caller may use, by route."""


class BuiltinServices:
    def __init__(self, directory: Directory, methods: Iterable[str], files: Sequence[bytes]):
        self._directory = directory
        self._services = {path.rpartition("/")[0].lstrip("/") for path in methods}
        self._reflection = reflection.Reflection(self._services, files)

    def methods(self, with_reflection: bool) -> dict[str, tuple[Serve, bool]]:
        """By path, each with whether the server streams."""
        methods: dict[str, tuple[Serve, bool]] = {
            "/ray.serve.RayServeAPIService/Healthz": (self._healthz, False),
            "/ray.serve.RayServeAPIService/ListApplications": (self._list_apps, False),
            f"/{reflection.HEALTH}/Check": (self._check, False),
            f"/{reflection.HEALTH}/Watch": (self._watch, True),
        }
        # The two versions have the same messages.
        for version in ("v1", "v1alpha") if with_reflection else ():
            path = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
            methods[path] = (self._reflect, True)
        return methods

    # Serve's two responses have the wire form of these well-known types, so no Ray is needed.

    async def _healthz(self, call: OpenCall) -> bytes:
        await call.read()
        return _serialize(StringValue(value=self._report_health(call)))

    async def _list_apps(self, call: OpenCall) -> bytes:
        await call.read()
        self._report_health(call)
        return _serialize(FieldMask(paths=self._visible_apps(call)))

    async def _check(self, call: OpenCall) -> bytes:
        request = await anext(_requests(call, reflection.HealthRequest), None)
        if request is None:
            return b""
        status = self._status(request.service, call)
        if status == "SERVICE_UNKNOWN":
            set_status(call.context, grpc.StatusCode.NOT_FOUND, "There is no such service.")
        return _serialize(reflection.HealthResponse(status=status))

    async def _watch(self, call: OpenCall) -> None:
        request = await anext(_requests(call, reflection.HealthRequest), None)
        if request is None:
            return
        last = None
        while True:
            if (status := self._status(request.service, call)) != last:
                last = status
                await call.write(_serialize(reflection.HealthResponse(status=status)))
            await asyncio.sleep(_WATCH_SECONDS)

    async def _reflect(self, call: OpenCall) -> None:
        if not self._visible_apps(call):
            message = "Reflection is for callers that may use an application."
            set_status(call.context, grpc.StatusCode.UNAUTHENTICATED, message)
            return
        call.may_be_quiet = True
        async for request in _requests(call, reflection.ReflectionRequest):
            await call.write(_serialize(self._reflection.answer(request)))

    def _status(self, service: str, call: OpenCall) -> str:
        if service and service not in self._services and service not in self._visible_apps(call):
            return "SERVICE_UNKNOWN"
        return "SERVING" if self._directory.health()[0] else "NOT_SERVING"

    def _report_health(self, call: OpenCall) -> str:
        healthy, message = self._directory.health()
        set_status(
            call.context, grpc.StatusCode.OK if healthy else grpc.StatusCode.UNAVAILABLE, message
        )
        return message

    def _visible_apps(self, call: OpenCall) -> list[str]:
        return list(self._directory.visible_apps(make_request("", call, False)).values())


async def _requests(call: OpenCall, message_class: Any) -> AsyncIterator[Any]:
    while (message := await call.read()) is not grpc.aio.EOF:
        try:
            request = message_class.FromString(message)
        except DecodeError:
            set_status(
                call.context, grpc.StatusCode.INVALID_ARGUMENT, "The request does not parse."
            )
            return
        yield request


def _serialize(message: Any) -> bytes:
    return bytes(message.SerializeToString())
