"""The sections that describe language models."""

from typing import Any

from pydantic import field_validator, model_validator

from gateway.config.section import Section, require_unique
from gateway.config.units import Duration, Percent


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


class Llm(Section):
    # A list of models is tried in order. A map splits the requests by percentage.
    aliases: dict[str, list[str] | dict[str, Percent]] = {}
    keep_alive: Duration = 15

    @field_validator("aliases", mode="before")
    @classmethod
    def _one_model_is_a_list(cls, aliases: Any) -> Any:
        if not isinstance(aliases, dict):
            return aliases
        return {name: [to] if isinstance(to, str) else to for name, to in aliases.items()}

    @field_validator("aliases")
    @classmethod
    def _check(cls, aliases: dict[str, Any]) -> dict[str, Any]:
        for name, models in aliases.items():
            if not models:
                raise ValueError(f"{name} names no model")
            require_unique(models, "model")
            if isinstance(models, dict) and abs((total := sum(models.values())) - 100) > 0.011:
                raise ValueError(f"the shares of {name} add up to {total:g}, not 100")
            # An alias may have the name of one of its own models, to give that one a fallback.
            if nested := [
                model for model in models if model in aliases and model not in aliases[model]
            ]:
                raise ValueError(f"{name} names the alias {nested[0]}; name its models instead")
        return aliases
