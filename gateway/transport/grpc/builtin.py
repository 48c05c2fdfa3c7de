"""The services that the gateway answers itself: Serve's API, health and reflection."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Protocol

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.field_mask_pb2 import FieldMask
from google.protobuf.wrappers_pb2 import StringValue
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from gateway.request import Request
from gateway.transport.grpc.call import make_request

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
        self._services = sorted({path.split("/")[1] for path in methods})
        # A pool of our own, so that a new cluster can bring other definitions.
        pool = descriptor_pool.DescriptorPool()
        for file in (*files, health_pb2.DESCRIPTOR.serialized_pb):
            pool.AddSerializedFile(file)
        pool.AddSerializedFile(reflection_pb2.DESCRIPTOR.serialized_pb)
        listed = [*self._services, _HEALTH, reflection.SERVICE_NAME]
        self._reflection = reflection.aio.ReflectionServicer(listed, pool)

    def handlers(self, with_reflection: bool) -> dict[str, Any]:
        unary, parse_check = (
            grpc.unary_unary_rpc_method_handler,
            health_pb2.HealthCheckRequest.FromString,
        )
        handlers = {
            "/ray.serve.RayServeAPIService/Healthz": unary(self._healthz),
            "/ray.serve.RayServeAPIService/ListApplications": unary(self._list_applications),
            f"/{_HEALTH}/Check": unary(self._check, parse_check, _serialize),
            f"/{_HEALTH}/Watch": grpc.unary_stream_rpc_method_handler(
                self._watch, parse_check, _serialize
            ),
        }
        # The two versions have the same messages.
        for version in ("v1", "v1alpha") if with_reflection else ():
            handlers[f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"] = (
                grpc.stream_stream_rpc_method_handler(
                    self._reflect, reflection_pb2.ServerReflectionRequest.FromString, _serialize
                )
            )
        return handlers

    # Serve's two responses have the wire form of these well-known types, so no Ray is needed.

    async def _healthz(self, _request: bytes, context: Any) -> bytes:
        return _serialize(StringValue(value=self._report_health(context)))

    async def _list_applications(self, _request: bytes, context: Any) -> bytes:
        self._report_health(context)
        return _serialize(FieldMask(paths=self._visible_apps(context)))

    async def _check(self, request: Any, context: Any) -> Any:
        status = self._status(request.service, context)
        if status == _Status.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "There is no such service.")
        return _Status(status=status)

    async def _watch(self, request: Any, context: Any) -> AsyncIterator[Any]:
        last = None
        while True:
            if (status := self._status(request.service, context)) != last:
                last = status
                yield _Status(status=status)
            await asyncio.sleep(_WATCH_SECONDS)

    async def _reflect(self, requests: Any, context: Any) -> AsyncIterator[Any]:
        if not self._visible_apps(context):
            message = "Reflection is for callers that may use an application."
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)
        async for response in self._reflection.ServerReflectionInfo(requests, context):
            yield response

    def _status(self, service: str, context: Any) -> Any:
        if service and service not in self._services and service not in self._visible_apps(context):
            return _Status.SERVICE_UNKNOWN
        return _Status.SERVING if self._directory.health()[0] else _Status.NOT_SERVING

    def _report_health(self, context: Any) -> str:
        healthy, message = self._directory.health()
        context.set_code(grpc.StatusCode.OK if healthy else grpc.StatusCode.UNAVAILABLE)
        context.set_details(message)
        return message

    def _visible_apps(self, context: Any) -> list[str]:
        return list(self._directory.visible_apps(make_request("", context, False)).values())


def _serialize(message: Any) -> bytes:
    return bytes(message.SerializeToString())
