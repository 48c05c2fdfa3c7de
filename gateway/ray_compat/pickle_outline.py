"""Reads a pickle's structure without importing or running anything that it names.

Loading a model server's arguments for real would import vLLM and torch, and run users' code.
"""

import io
import pickle
from collections.abc import Iterator
from typing import Any, ClassVar


class Inert:
    """Stands in for any object. A subclass stands in for one class or function, named `origin`."""

    origin: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_keywords: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __call__(self, *arguments: Any) -> "Inert":
        return type(self)(*self.arguments, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def append(self, item: Any) -> None: ...

    def field(self, name: str) -> Any:
        """An attribute of a plain object or a pydantic model; None if it has none."""
        state = self.state if isinstance(self.state, dict) else {}
        return state.get("__dict__", state).get(name)


class Outline(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._created: list[Inert] = []
        self.root: Any = self.load()

    def find_class(self, module: str, name: str) -> Any:
        def create(cls: type[Inert], *arguments: Any, **_keywords: Any) -> Inert:
            self._created.append(Inert.__new__(cls, *arguments))
            return self._created[-1]

        return type(name, (Inert,), {"origin": f"{module}.{name}", "__new__": create})

    def created_by(self, ending: str) -> Iterator[Inert]:
        """Each object created by a class or function whose full name ends like this."""
        return (inert for inert in self._created if inert.origin.endswith(ending))
