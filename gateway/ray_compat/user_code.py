"""The deployment's own object, and how Serve runs it."""

import inspect
from typing import Any, cast

from . import names
from .adapter import LlmServer
from .llm_kinds import speaks_rays_protocol
from .older import llm as older_llm


class WrappedUserCode:
    def __init__(self, wrapper: Any) -> None:
        self.instance = wrapper.user_callable
        self.runs_sync_in_threads: bool = wrapper._run_sync_methods_in_threadpool

    def is_multiplexed(self) -> bool:
        return any(
            _is_multiplexed(member)
            for cls in type(self.instance).__mro__
            for member in vars(cls).values()
        )

    def llm_server(self) -> LlmServer | None:
        if not speaks_rays_protocol(self.instance):
            return None
        if not older_llm.servers_can_be_called():
            return cast(LlmServer, older_llm.UncallableServer())
        names.LLM_SERVERS.require()
        # Imported late, because only such a replica has ray.serve.llm's dependencies.
        from .llm_server import RayLlmServer

        return RayLlmServer(self.instance)


def _is_multiplexed(member: Any) -> bool:
    while inspect.isfunction(member):
        if member.__code__.co_name == "_multiplex_wrapper":
            return True
        member = getattr(member, "__wrapped__", None)
    return False
