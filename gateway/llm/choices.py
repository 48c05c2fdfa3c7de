"""Which models may answer a request, and in which order: aliases, and the caller's rights."""

import itertools
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gateway.base.caller import Caller
from gateway.base.errors import Failure, Reason
from gateway.base.request import Request
from gateway.llm.catalog import Catalog, ServedModel, unknown_model
from gateway.llm.errors import printable
from gateway.routing.balancers.ring import stable_hash

Aliases = Mapping[str, list[str] | dict[str, float]]


class Choice(NamedTuple):
    name: str  # with any adapter
    model: ServedModel


def forbidden_model(caller: Caller, name: str) -> Failure:
    message = f"{caller.title} may not use the model {printable(name[:1024])}."
    return Failure(Reason.FORBIDDEN, message, param="model")


class Chooser:
    """A catalog as one request sees it."""

    def __init__(
        self,
        catalog: Catalog,
        aliases: Aliases,
        request: Request,
        is_open: Callable[[ServedModel], bool] = lambda _: True,
    ) -> None:
        """`is_open` says whether the request may enter a model's application."""
        self._catalog = catalog
        self._aliases = aliases
        self._request = request
        self._is_open = is_open

    def choose(self, name: Any) -> list[Choice] | Failure:
        """The models to try, in order, for a request's `model` field."""
        choices = self.candidates(name)
        if isinstance(choices, Failure) or len(choices) == 1:
            return choices
        shares = self._aliases[name]
        return [self._draw(name, shares, choices)] if isinstance(shares, dict) else choices

    def candidates(self, name: Any) -> list[Choice] | Failure:
        """Every model that could answer. The list is never empty."""
        if name is None:
            ids = [id for id in self._catalog.models if self._choice(id)]
            if len(ids) != 1:
                # Only the listing knows which names this caller may see.
                message = "The request must name a model. GET /v1/models lists them."
                return Failure(Reason.BAD_REQUEST, message, param="model")
            choices = [Choice(ids[0], self._catalog.models[ids[0]])]
        elif not isinstance(name, str):
            message = "The request's model must be a string."
            return Failure(Reason.BAD_REQUEST, message, param="model")
        elif not (choices := self._named(name)):
            return self._refusal(name)
        duplicates = self._catalog.duplicates
        if clear := [choice for choice in choices if choice.model.id not in duplicates]:
            return clear
        return Failure(Reason.HANDLER_FAILED, "Two models have the id that this request needs.")

    def usable_aliases(self) -> list[str]:
        return [alias for alias in self._aliases if self._members(alias)]

    def may_use(self, name: str) -> bool:
        """The right to a model covers its adapters."""
        caller = self._request.caller
        if caller is None or caller.may_use_model(name):
            return True
        model = self._catalog.find(name)
        return model is not None and caller.may_use_model(model.id)

    def _named(self, name: str) -> list[Choice]:
        if name in self._aliases and any(map(self._catalog.find, self._aliases[name])):
            return self._members(name)
        choice = self._choice(name)
        return [choice] if choice else []

    def _members(self, alias: str) -> list[Choice]:
        names = self._aliases[alias] if self.may_use(alias) else []
        if isinstance(names, dict):
            names = sorted(name for name, share in names.items() if share)
        return list(filter(None, map(self._choice, names)))

    def _choice(self, name: str) -> Choice | None:
        model = self._catalog.find(name)
        return (
            Choice(name, model) if model and self.may_use(name) and self._is_open(model) else None
        )

    def _refusal(self, name: str) -> Failure:
        """Says nothing about whether a model that is closed to the caller exists."""
        caller = self._request.caller
        if caller is None or (self.may_use(name) and any(map(self.may_use, self._behind(name)))):
            return unknown_model(name)
        return forbidden_model(caller, name)

    def _behind(self, name: str) -> list[str]:
        return list(self._aliases.get(name, [name]))

    def _draw(self, alias: str, shares: Mapping[str, float], choices: list[Choice]) -> Choice:
        """A session always draws the same model, in every gateway."""
        session = self._request.session_id
        key = f"alias {alias} {session}".encode(errors="replace")
        point = stable_hash(key) / 2**32 if session else random.random()
        ends = list(itertools.accumulate(shares[choice.name] for choice in choices))
        return choices[sum(point * ends[-1] >= end for end in ends[:-1])]
