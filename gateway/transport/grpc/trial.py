"""Tries out every private name of grpcio that `core` uses, before a client depends on it.

Two real calls pass through a listener on a loopback port. That finds a changed signature or
meaning, which a list of names would not.
"""

import asyncio
import os
import traceback
from typing import Any

import grpc

from gateway.transport.grpc.methods import Context, Method

_SECONDS = 20
_PAUSE_SECONDS = 0.001
_REFUSAL = grpc.StatusCode.ABORTED


def find_problem() -> str | None:
    """What fails, with the line of ours that it fails in. Blocks, on an event loop of its own."""
    errors: list[BaseException] = []
    try:
        asyncio.run(_try_out(errors))
    except Exception as error:
        errors.append(error)
    if not errors:
        return None
    frames = traceback.extract_tb(errors[0].__traceback__)
    ours = [frame for frame in frames if frame.filename.startswith(os.path.dirname(__file__))]
    return f"{errors[0]!r} in `{ours[-1].line}`" if ours else repr(errors[0])


async def _try_out(errors: list[BaseException]) -> None:
    # Imported here, because the import itself may be what fails.
    from gateway.transport.grpc.core import CoreListener

    def note(_loop: object, fault: dict[str, Any]) -> None:
        errors.append(fault.get("exception") or RuntimeError(fault["message"]))

    async def deliver_until_done(future: Any) -> None:
        while not future.done():
            await asyncio.sleep(_PAUSE_SECONDS)
            listener.completions.deliver_ready()
            if errors:
                raise errors[0]

    asyncio.get_running_loop().set_exception_handler(note)
    methods = {"/trial/echo": Method(_echo, True), "/trial/refuse": Method(_refuse, True)}
    listener = CoreListener(methods.get, {"grpc.so_reuseport": 0})
    port = listener.bind("127.0.0.1:0", grpc.insecure_server_credentials())
    try:
        listener.open()
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            echo, refused = (channel.unary_unary(path).future(b"a", _SECONDS) for path in methods)
            await deliver_until_done(echo)
            await deliver_until_done(refused)
            if echo.result() != b"a" or refused.code() != _REFUSAL:
                raise RuntimeError("a trial call got the wrong answer")
    except Exception as error:
        errors.append(error)
    stopping = asyncio.create_task(listener.stop(0))
    await deliver_until_done(stopping)
    await stopping


async def _echo(context: Context) -> None:
    context.peer()
    context.peer_identities()
    context.peer_identity_key()
    context.auth_context()
    await context.write(await context.read())


async def _refuse(context: Context) -> None:
    context.cancel(_REFUSAL, "")
    await asyncio.sleep(_SECONDS)
