"""What handle calls on the link need of the replica that makes them."""

import asyncio
from typing import Any

import ray

from .offers import Offers
from .parents import Parents
from .result import Caller


def parts_of(actor: Any) -> tuple[str, asyncio.AbstractEventLoop, Parents, Caller]:
    """The replica's id, the user's loop, and more. It hooks into the replica, so call it once."""
    replica = actor._replica_impl
    user_loop = replica._user_callable_wrapper.event_loop
    own_handle = ray.get_runtime_context().current_actor
    caller = Caller(Offers(replica), own_handle, user_loop is replica._event_loop)
    return replica._replica_id.unique_id, user_loop, Parents(replica), caller
