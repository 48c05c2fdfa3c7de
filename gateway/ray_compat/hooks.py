"""Wraps methods of Serve's objects where Serve has no event, and unwraps them again."""

from typing import Any


class Hooks:
    def __init__(self) -> None:
        self._hooks: list[tuple[Any, str, Any, Any]] = []

    def add(self, owner: Any, name: str, hook: Any) -> None:
        self._hooks.append((owner, name, getattr(owner, name), hook))
        setattr(owner, name, hook)

    def remove_all(self) -> None:
        for owner, name, original, hook in self._hooks:
            # If another agent has wrapped ours since, ours stays and only passes calls on.
            if getattr(owner, name) is hook:
                setattr(owner, name, original)
