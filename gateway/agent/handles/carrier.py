"""Decides for each `.remote()` whether the link takes it. Runs on the thread that calls."""

import asyncio
from functools import partial
from typing import Any

from ...ray_compat.handles.entry import HandleEntry
from ...ray_compat.handles.hook import callee_of, cancellers
from ...ray_compat.handles.replica import parts_of
from ...ray_compat.handles.result import StreamResult, UnaryResult
from ...ray_compat.handles.router import Request, log_fault, router_of
from ...ray_compat.handles.values import NotCarried
from ..stats import count_not_carried
from .arguments import Arguments
from .client import Client
from .incoming import HandlePeer
from .outgoing import OutgoingCall


class Carrier:
    """One for each process. Making it raises if this Ray lacks something that it needs."""

    def __init__(self, actor: Any) -> None:
        entry = HandleEntry(actor)
        self.replica_id, self._user_loop, self._parents, self._caller = parts_of(actor)
        cancellers(actor).append(self._parents.cancel_children)
        self.accept = partial(HandlePeer, entry, self._caller.offers)
        self.encrypted = False
        self._clients: dict[asyncio.AbstractEventLoop, Client] = {}

    def carry(
        self, handle: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Any, Any] | None:
        try:
            router = router_of(handle, self._user_loop)
            client = self._clients.get(router.loop) or self._clients.setdefault(
                router.loop, Client(router.loop, self._parents, self.encrypted)
            )
            request = Request(handle, arguments, keywords)
            call = OutgoingCall(client, router, request, Arguments(arguments, keywords))
            cls = StreamResult if request.is_streaming else UnaryResult
            result = cls(call.inbox, call, self._caller, call.request_id)
            self._parents.adopt(request.parent, call)
        except NotCarried as error:
            count_not_carried(callee_of(handle), error.reason)
            return None
        except Exception:
            log_fault()
            count_not_carried(callee_of(handle), "unsupported")
            return None
        client.post(call.start)
        return result, request.metadata

    def retire_clients(self) -> None:
        clients, self._clients = self._clients, {}
        for client in clients.values():
            client.retired = True
