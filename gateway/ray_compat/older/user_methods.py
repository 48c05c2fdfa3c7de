"""Runs the deployment's methods where Serve's entry point can read a body only from its proxy."""

import asyncio
import inspect
from typing import Any

from ray.serve._private.http_util import ASGIArgs
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.requests import Request
from starlette.responses import Response


def needs_the_proxy(wrapper: Any) -> bool:
    if not hasattr(wrapper, "_call_http_entrypoint"):
        return hasattr(wrapper, "_prepare_args_for_http_request")
    # The first such entry point calls this method of the proxy's `receive`. Later ones look first.
    code = inspect.unwrap(wrapper._call_http_entrypoint).__code__
    fetch = "fetch_until_disconnect"
    return fetch in code.co_names and fetch not in code.co_consts


class DirectMethods:
    def __init__(self, wrapper: Any) -> None:
        self.loop: asyncio.AbstractEventLoop = wrapper._user_code_event_loop
        self._wrapper = wrapper
        self._info = getattr(wrapper, "get_user_method_info", None) or wrapper._get_user_method_info

    def info(self, name: str) -> Any:
        return self._info(name)

    async def call(self, request: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return await self._run(self._info(request.call_method), arguments, keywords)

    async def call_http(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        method = self._info("__call__")
        if method.is_asgi_app:
            await self._run(method, (scope, receive, send), {})
            return
        answer = self._wrapper._send_user_result_over_asgi
        connection = ASGIArgs(scope, receive, send)
        arguments = (Request(scope, receive, send),) if method.takes_any_args else ()
        try:
            await answer(await self._run(method, arguments, {}), connection)
        except (BackPressureError, DeploymentUnavailableError) as error:
            await answer(Response(error.message, 503), connection)
            raise
        except Exception:
            await answer(Response("Internal Server Error", 500), connection)
            raise

    async def _run(self, method: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        # Serve would run a plain generator to its end in a thread, and return nothing.
        if not inspect.isgeneratorfunction(method.callable):
            result, _ = await self._wrapper._call_func_or_gen(
                method.callable, args=arguments, kwargs=keywords
            )
            if not (inspect.isgenerator(result) or inspect.isasyncgen(result)):
                return result
        raise TypeError(f"{method.name} returned a generator, and this call takes one result.")
