"""Reads the cluster's gRPC servicers inside the controller. The rules of `in_actors` apply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def load_servicers(_controller: Any, servicer_functions: Sequence[str]) -> dict[str, Any]:
    """Each gRPC method's shape and request class, and the descriptors for reflection.

    What cannot be read is left out, and named in `problems`.
    """
    import logging

    methods: dict[str, Any] = {}
    files: dict[str, bytes] = {}
    problems = []
    for function_path in servicer_functions:
        try:
            module, handlers = _register(function_path)
        except (Exception, SystemExit) as error:
            problems.append(f"{function_path}: {type(error).__name__}: {error}")
            continue
        for path, handler in handlers.items():
            try:
                methods[path] = {
                    "client_streams": bool(handler.request_streaming),
                    "server_streams": bool(handler.response_streaming),
                    "request_class": _parser_name(handler.request_deserializer),
                }
            except Exception as error:
                problems.append(f"{path}: {type(error).__name__}: {error}")
        for service in {path.rpartition("/")[0].lstrip("/") for path in handlers}:
            try:
                _add_after_its_imports(_service_file(service, module), files)
            except Exception as error:
                logging.getLogger("ray.serve").warning(
                    "The gateway's gRPC reflection leaves out %s: %r", service, error
                )
    return {"methods": methods, "files": tuple(files.values()), "problems": tuple(problems)}


def _register(function_path: str) -> tuple[str, dict[str, Any]]:
    """The module that defines a servicer function, and the handlers that it adds, by path."""
    import importlib
    from unittest.mock import Mock

    module, _, name = function_path.replace(":", ".").rpartition(".")
    function = getattr(importlib.import_module(module), name)
    handlers: dict[str, Any] = {}

    def add_generic(generic_rpc_handlers: Any) -> None:
        for generic in generic_rpc_handlers:
            handlers.update(generic._method_handlers)

    def add_registered(service_name: str, method_handlers: Any) -> None:
        handlers.update({f"/{service_name}/{name}": h for name, h in method_handlers.items()})

    server = Mock(
        add_generic_rpc_handlers=add_generic, add_registered_method_handlers=add_registered
    )
    function(Mock(), server)
    return getattr(function, "__module__", module), handlers


def _parser_name(deserializer: Any) -> tuple[str, str]:
    """Where a replica finds the request's class, or else the function that parses it."""
    import sys

    if deserializer is None:
        return "builtins", "bytes"
    if deserializer.__name__ != "FromString":
        owner = getattr(deserializer, "__self__", None)
        if isinstance(owner, type):
            return owner.__module__, f"{owner.__qualname__}.{deserializer.__name__}"
        if "<" in deserializer.__qualname__:
            raise TypeError("a replica cannot import a deserializer that is local or a lambda")
        return deserializer.__module__, deserializer.__qualname__

    request_class = type(deserializer(b""))
    descriptor = getattr(request_class, "DESCRIPTOR", None)
    if descriptor is None:
        return request_class.__module__, request_class.__qualname__
    # A nested message's class knows its place only through its descriptor.
    name = descriptor.full_name.removeprefix(descriptor.file.package + ".")
    # A class names the module that protoc meant, even if the file was moved afterwards.
    for module in (request_class.__module__, *sys.modules):
        names = getattr(sys.modules.get(module), "__dict__", {})
        if names.get("DESCRIPTOR") is descriptor.file and name.partition(".")[0] in names:
            return module, name
    raise LookupError(f"no loaded module defines {descriptor.full_name}")


def _service_file(service: str, servicer_module: str) -> Any:
    import importlib

    from google.protobuf import descriptor_pool

    pool = descriptor_pool.Default()
    try:
        return pool.FindServiceByName(service).file
    except KeyError:
        # `x_pb2_grpc` imports `x_pb2` only if one of the service's messages is defined there.
        importlib.import_module(servicer_module.removesuffix("_grpc"))
        return pool.FindServiceByName(service).file


def _add_after_its_imports(file: Any, files: dict[str, bytes]) -> None:
    if file.name not in files:
        for dependency in file.dependencies:
            _add_after_its_imports(dependency, files)
        files[file.name] = file.serialized_pb
