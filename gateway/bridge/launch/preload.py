"""Each worker of the local cluster imports this first, which keeps its replica on loopback.

Serve opens a gRPC port for handle calls on every interface, and has no setting for that. Before
Ray 2.58 the port asks for no token, and it unpickles what it gets.
"""

import sys
from collections.abc import Callable
from typing import Any

import grpc.aio


def _on_loopback(add_port: Callable[..., int]) -> Callable[..., int]:
    def add(server: Any, address: str, *arguments: Any, **keywords: Any) -> int:
        # A server of the application's own listens where the application says.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("ray."):
            address = address.replace("[::]:", "127.0.0.1:")
        return add_port(server, address, *arguments, **keywords)

    return add


for _server in grpc.aio.Server.__subclasses__():
    _server.add_insecure_port = _on_loopback(_server.add_insecure_port)
    _server.add_secure_port = _on_loopback(_server.add_secure_port)

# The application may have a module of this name, which ours must not hide.
del sys.modules["gateway"]
