"""Reads the cluster's gRPC servicers inside the controller. The rules of `in_actors` apply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def load_servicers(_controller: Any, servicer_functions: Sequence[str]) -> dict[str, Any]:
    """Each gRPC method's shape and request class, and the descriptors for reflection."""
    import importlib
    from unittest.mock import Mock

    from google.protobuf import descriptor_pool

    server = Mock()
    for path in servicer_functions:
        module, _, name = path.replace(":", ".").rpartition(".")
        getattr(importlib.import_module(module), name)(Mock(), server)

    methods: dict[str, Any] = {}
    for call in server.add_generic_rpc_handlers.call_args_list:
        for generic in call.args[0]:
            for path, handler in generic._method_handlers.items():
                request_class = handler.request_deserializer.__self__
                # A nested message's class knows its place only through its descriptor.
                descriptor = request_class.DESCRIPTOR
                name = descriptor.full_name.removeprefix(descriptor.file.package + ".")
                methods[path] = {
                    "client_streams": handler.request_streaming,
                    "server_streams": handler.response_streaming,
                    "request_class": (request_class.__module__, name),
                }

    files: dict[str, bytes] = {}

    def add_after_its_imports(file: Any) -> None:
        if file.name not in files:
            for dependency in file.dependencies:
                add_after_its_imports(dependency)
            files[file.name] = file.serialized_pb

    for service in sorted({path.split("/")[1] for path in methods}):
        add_after_its_imports(descriptor_pool.Default().FindServiceByName(service).file)
    return {"methods": methods, "files": tuple(files.values())}
