"""The sections that describe language models."""

from pydantic import (
    model_validator,
)

from gateway.config.section import Section


class Model(Section):
    id: str
    app: str
    server: str | None = None
    prefill: str | None = None
    decode: str | None = None

    @model_validator(mode="after")
    def _check(self) -> "Model":
        given = (bool(self.server), bool(self.prefill), bool(self.decode))
        if given not in ((True, False, False), (False, True, True)):
            raise ValueError("give either server, or both prefill and decode")
        return self
