"""The services that the gateway answers itself: Serve's API, health and reflection."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Protocol

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.field_mask_pb2 import FieldMask
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from gateway.base.request import Request
from gateway.transport.downstream.grpc.call import make_request
from gateway.transport.downstream.grpc.methods import Context, Method, set_status

logger = logging.getLogger(__name__)

_HEALTH = "grpc.health.v1.Health"
_WATCH_SECONDS = 0.25
_Status = health_pb2.HealthCheckResponse


class Directory(Protocol):
    def health(self) -> tuple[bool, str]: ...

    def visible_apps(self, request: Request) -> dict[str, str]:
        """The names of the applications that this caller may use, by route."""


class BuiltinServices:
    def __init__(self, directory: Directory, methods: Iterable[str], files: Sequence[bytes]):
        self._directory = directory
        self._services = {path.rpartition("/")[0].lstrip("/") for path in methods}
        self._reflection = _make_reflection(self._services, files)

    def methods(self, with_reflection: bool) -> dict[str, Method]:
        methods = {
            "/ray.serve.RayServeAPIService/Healthz": Method(self._healthz, False),
            "/ray.serve.RayServeAPIService/ListApplications": Method(self._list_apps, False),
            f"/{_HEALTH}/Check": Method(self._check, False),
            f"/{_HEALTH}/Watch": Method(self._watch, True),
        }
        # The two versions have the same messages.
        for version in ("v1", "v1alpha") if with_reflection else ():
            path = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
            methods[path] = Method(self._reflect, True)
        return methods

    # Serve's two responses have the wire form of these well-known types, so no Ray is needed.

    async def _healthz(self, context: Context) -> bytes:
        await context.read()
        return _serialize(StringValue(value=self._report_health(context)))

    async def _list_apps(self, context: Context) -> bytes:
        await context.read()
        self._report_health(context)
        return _serialize(FieldMask(paths=self._visible_apps(context)))

    async def _check(self, context: Context) -> bytes:
        request = await anext(_requests(context, health_pb2.HealthCheckRequest), None)
        if request is None:
            return b""
        status = self._status(request.service, context)
        if status == _Status.SERVICE_UNKNOWN:
            set_status(context, grpc.StatusCode.NOT_FOUND, "There is no such service.")
        return _serialize(_Status(status=status))

    async def _watch(self, context: Context) -> None:
        request = await anext(_requests(context, health_pb2.HealthCheckRequest), None)
        if request is None:
            return
        last = None
        while True:
            if (status := self._status(request.service, context)) != last:
                last = status
                await context.write(_serialize(_Status(status=status)))
            await asyncio.sleep(_WATCH_SECONDS)

    async def _reflect(self, context: Context) -> None:
        if not self._visible_apps(context):
            message = "Reflection is for callers that may use an application."
            set_status(context, grpc.StatusCode.UNAUTHENTICATED, message)
            return
        requests = _requests(context, reflection_pb2.ServerReflectionRequest)
        async for response in self._reflection.ServerReflectionInfo(requests, context):
            await context.write(_serialize(response))

    def _status(self, service: str, context: Context) -> Any:
        if service and service not in self._services and service not in self._visible_apps(context):
            return _Status.SERVICE_UNKNOWN
        return _Status.SERVING if self._directory.health()[0] else _Status.NOT_SERVING

    def _report_health(self, context: Context) -> str:
        healthy, message = self._directory.health()
        set_status(context, grpc.StatusCode.OK if healthy else grpc.StatusCode.UNAVAILABLE, message)
        return message

    def _visible_apps(self, context: Context) -> list[str]:
        return list(self._directory.visible_apps(make_request("", context, False)).values())


def _make_reflection(services: set[str], files: Sequence[bytes]) -> Any:
    """Describes the services whose descriptors load. Calls do not depend on it."""
    # A pool of our own, so that a new cluster can bring other definitions.
    pool = descriptor_pool.DescriptorPool()
    for file in files:
        try:
            pool.AddSerializedFile(file)
        except Exception as error:
            logger.warning("gRPC reflection leaves out a file that does not load: %s", error)
    for module in (health_pb2, reflection_pb2):
        # It clashes if the cluster has its own copy, which then stands.
        with contextlib.suppress(TypeError):
            pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    listed = []
    for service in services | {_HEALTH, reflection.SERVICE_NAME}:
        try:
            listed.append(pool.FindServiceByName(service).full_name)
        except KeyError:
            logger.warning("gRPC reflection has no descriptor of %s. Its calls work.", service)
    return reflection.aio.ReflectionServicer(listed, pool)


async def _requests(context: Context, message_class: Any) -> AsyncIterator[Any]:
    while (message := await context.read()) is not grpc.aio.EOF:
        try:
            request = message_class.FromString(message)
        except DecodeError:
            set_status(context, grpc.StatusCode.INVALID_ARGUMENT, "The request does not parse.")
            return
        yield request


def _serialize(message: Any) -> bytes:
    return bytes(message.SerializeToString())
