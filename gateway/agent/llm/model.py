"""A deployment as a model, whether it is one of Ray's servers or a plain one."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

from ...ray_compat.adapter import StepTimes, UserCode
from .events import ModelError
from .plain_model import PlainModel
from .ray_model import RayModel


class Model(Protocol):
    has_adapters: bool
    batch_seconds: float  # how long tokens after the first may wait, to leave together

    async def generate(
        self,
        method: str,
        body: dict[str, Any],
        headers: dict[str, str],
        phase: str,
        steps: StepTimes,
    ) -> AsyncGenerator[Any, None]:
        """`phase` is "prefill", "decode", or empty for a whole request."""

    def explain(self, error: Exception, request_id: str) -> ModelError:
        """What the client may know about an exception."""


def model_for(user_code: UserCode) -> Model:
    server = user_code.llm_server()
    return PlainModel(user_code) if server is None else RayModel(server)
