"""The services that the gateway answers itself: Serve's API, health and reflection.

The messages of the last two are declared here. grpcio's packages for them require the newest
protobuf, which breaks an older Serve. Descriptors that are built at run time suit any release.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol

import grpc
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.field_mask_pb2 import FieldMask
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue

from gateway.base.request import Request
from gateway.control.records import GrpcServices
from gateway.transport.grpc.call import make_request
from gateway.transport.grpc.clients import Clients
from gateway.transport.grpc.connection import OpenCall
from gateway.transport.grpc.methods import Context, Method, set_status

logger = logging.getLogger(__name__)

HEALTH = "grpc.health.v1.Health"
_REFLECTION = "grpc.reflection.v1alpha.ServerReflection"
_STATUSES = ("UNKNOWN", "SERVING", "NOT_SERVING", "SERVICE_UNKNOWN")
_WATCH_SECONDS = 0.25


def _file(name: str, service: str, **messages: Sequence[str]) -> Any:
    """A field is `[repeated] TYPE NAME NUMBER`, or starts with the name of its oneof."""
    package, _, service_name = service.rpartition(".")
    file = FileDescriptorProto(name=name, package=package, syntax="proto3")
    file.service.add(name=service_name)
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for *prefix, kind, field_name, number in map(str.split, fields):
            field = message.field.add(name=field_name, number=int(number), label="LABEL_OPTIONAL")
            if kind.islower():
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{package}.{kind}"
            if prefix == ["repeated"]:
                field.label = field.LABEL_REPEATED
            elif prefix:
                field.oneof_index = 0
                if not message.oneof_decl:
                    message.oneof_decl.add(name=prefix[0])
    return file


def _add_method(file: Any, name: str, messages: str, **streaming: bool) -> None:
    stem = f".{file.package}.{messages}"
    file.service[0].method.add(
        name=name, input_type=f"{stem}Request", output_type=f"{stem}Response", **streaming
    )


def _health_file() -> Any:
    file = _file(
        "grpc_health/v1/health.proto",
        HEALTH,
        HealthCheckRequest=["string service 1"],
        HealthCheckResponse=["HealthCheckResponse.ServingStatus status 1"],
    )
    response = file.message_type[1]
    response.field[0].type = FieldDescriptorProto.TYPE_ENUM
    values = [{"name": name, "number": number} for number, name in enumerate(_STATUSES)]
    response.enum_type.add(name="ServingStatus", value=values)
    _add_method(file, "Check", "HealthCheck")
    _add_method(file, "Watch", "HealthCheck", server_streaming=True)
    return file


def _reflection_file() -> Any:
    file = _file(
        "grpc_reflection/v1alpha/reflection.proto",
        _REFLECTION,
        ServerReflectionRequest=[
            "string host 1",
            "message_request string file_by_filename 3",
            "message_request string file_containing_symbol 4",
            "message_request ExtensionRequest file_containing_extension 5",
            "message_request string all_extension_numbers_of_type 6",
            "message_request string list_services 7",
        ],
        ExtensionRequest=["string containing_type 1", "int32 extension_number 2"],
        ServerReflectionResponse=[
            "string valid_host 1",
            "ServerReflectionRequest original_request 2",
            "message_response FileDescriptorResponse file_descriptor_response 4",
            "message_response ExtensionNumberResponse all_extension_numbers_response 5",
            "message_response ListServiceResponse list_services_response 6",
            "message_response ErrorResponse error_response 7",
        ],
        FileDescriptorResponse=["repeated bytes file_descriptor_proto 1"],
        ExtensionNumberResponse=["string base_type_name 1", "repeated int32 extension_number 2"],
        ListServiceResponse=["repeated ServiceResponse service 1"],
        ServiceResponse=["string name 1"],
        ErrorResponse=["int32 error_code 1", "string error_message 2"],
    )
    streaming = {"client_streaming": True, "server_streaming": True}
    _add_method(file, "ServerReflectionInfo", "ServerReflection", **streaming)
    return file


_FILES = (_health_file(), _reflection_file())
_CLASSES = message_factory.GetMessages(_FILES)
HealthRequest, HealthResponse = (_CLASSES[f"{HEALTH}Check{n}"] for n in ("Request", "Response"))
ReflectionRequest, _Response = (_CLASSES[f"{_REFLECTION}{n}"] for n in ("Request", "Response"))


class Reflection:
    """Describes the services whose descriptors load. Calls do not depend on it."""

    def __init__(self, services: Iterable[str], files: Sequence[bytes]) -> None:
        # A pool of our own, so that a new cluster can bring other definitions.
        self._pool = descriptor_pool.DescriptorPool()
        for file in files:
            try:
                self._pool.AddSerializedFile(file)
            except Exception as error:
                logger.warning("gRPC reflection leaves out a file that does not load: %s", error)
        for own in _FILES:
            # It clashes if the cluster has its own copy, which then stands.
            with contextlib.suppress(TypeError):
                self._pool.AddSerializedFile(own.SerializeToString())
        self._services = []
        for service in sorted({*services, HEALTH, _REFLECTION}):
            try:
                self._services.append({"name": self._pool.FindServiceByName(service).full_name})
            except KeyError:
                logger.warning("gRPC reflection has no descriptor of %s. Its calls work.", service)

    def answer(self, request: Any) -> Any:
        try:
            fields = self._look_up(request)
        except KeyError:
            fields = _error(grpc.StatusCode.NOT_FOUND)
        return _Response(original_request=request, **fields)

    def _look_up(self, request: Any) -> dict[str, Any]:
        pool = self._pool
        match request.WhichOneof("message_request"):
            case "list_services":
                return {"list_services_response": {"service": self._services}}
            case "file_by_filename":
                return _with_imports(pool.FindFileByName(request.file_by_filename))
            case "file_containing_symbol":
                return _with_imports(pool.FindFileContainingSymbol(request.file_containing_symbol))
            case "file_containing_extension":
                wanted = request.file_containing_extension
                message = pool.FindMessageTypeByName(wanted.containing_type)
                extension = pool.FindExtensionByNumber(message, wanted.extension_number)
                return _with_imports(pool.FindFileContainingSymbol(extension.full_name))
            case "all_extension_numbers_of_type":
                message = pool.FindMessageTypeByName(request.all_extension_numbers_of_type)
                numbers = sorted(field.number for field in pool.FindAllExtensions(message))
                found = {"base_type_name": message.full_name, "extension_number": numbers}
                return {"all_extension_numbers_response": found}
        return _error(grpc.StatusCode.INVALID_ARGUMENT)


def _with_imports(file: Any) -> dict[str, Any]:
    found, pending = {}, [file]
    while pending:
        if (file := pending.pop()).name not in found:
            found[file.name] = file.serialized_pb
            pending += file.dependencies
    return {"file_descriptor_response": {"file_descriptor_proto": list(found.values())}}


def _error(status: grpc.StatusCode) -> dict[str, Any]:
    code, text = status.value
    return {"error_response": {"error_code": code, "error_message": text}}


class AppDirectory(Protocol):
    def health(self) -> tuple[bool, str]: ...

    def visible_apps(self, request: Request) -> dict[str, str]:
        """The names of the applications that this caller may use, by route."""


class BuiltinServices:
    def __init__(self, directory: AppDirectory, clients: Clients, services: GrpcServices) -> None:
        self._directory = directory
        self._clients = clients
        self._services = {path.rpartition("/")[0].lstrip("/") for path in services.methods}
        self._reflection = Reflection(self._services, services.files)

    def methods(self, with_reflection: bool) -> dict[str, Method]:
        """By path."""
        methods = {
            "/ray.serve.RayServeAPIService/Healthz": self._method(self._healthz),
            "/ray.serve.RayServeAPIService/ListApplications": self._method(self._list_apps),
            f"/{HEALTH}/Check": self._method(self._check),
            f"/{HEALTH}/Watch": self._method(self._watch, server_streams=True),
        }
        # The two versions have the same messages.
        for version in ("v1", "v1alpha") if with_reflection else ():
            path = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
            methods[path] = self._method(self._reflect, server_streams=True)
        return methods

    def _method(
        self, serve: Callable[[OpenCall], Awaitable[bytes | None]], server_streams: bool = False
    ) -> Method:
        async def run(context: Context) -> bytes | None:
            call = self._clients.open_builtin(context)
            return call.finish(await serve(call))

        return Method(run, server_streams)

    # Serve's two responses have the wire form of these well-known types, so no Ray is needed.

    async def _healthz(self, call: OpenCall) -> bytes:
        await call.read()
        return _serialize(StringValue(value=self._report_health(call)))

    async def _list_apps(self, call: OpenCall) -> bytes:
        await call.read()
        self._report_health(call)
        return _serialize(FieldMask(paths=self._visible_apps(call)))

    async def _check(self, call: OpenCall) -> bytes:
        request = await anext(_requests(call, HealthRequest), None)
        if request is None:
            return b""
        status = self._status(request.service, call)
        if status == "SERVICE_UNKNOWN":
            set_status(call.context, grpc.StatusCode.NOT_FOUND, "There is no such service.")
        return _serialize(HealthResponse(status=status))

    async def _watch(self, call: OpenCall) -> None:
        request = await anext(_requests(call, HealthRequest), None)
        if request is None:
            return
        last = None
        while True:
            if (status := self._status(request.service, call)) != last:
                last = status
                await call.write(_serialize(HealthResponse(status=status)))
            await asyncio.sleep(_WATCH_SECONDS)

    async def _reflect(self, call: OpenCall) -> None:
        if not self._visible_apps(call):
            message = "Reflection is for callers that may use an application."
            set_status(call.context, grpc.StatusCode.UNAUTHENTICATED, message)
            return
        call.may_be_quiet = True
        async for request in _requests(call, ReflectionRequest):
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
