"""Cancels the carried calls of a request that is cancelled."""

import threading
from typing import Any, Protocol

from ray.serve import context as serve_context


class Child(Protocol):
    def cancel(self) -> None: ...


class Parents:
    """A parent is a request's context. Safe on any thread."""

    def __init__(self, replica: Any) -> None:
        self._lock = threading.Lock()
        self._children: dict[str, dict[Child, Any]] = {}  # with their parents, by its internal id
        on_cancelled = replica._on_request_cancelled

        def on_request_cancelled(metadata: Any, *arguments: Any, **keywords: Any) -> Any:
            # Serve gives one id to all of a request's calls, so their siblings may share it.
            cancelled = serve_context._serve_request_context.get()
            for child, parent in self._family(metadata.internal_request_id):
                if parent is cancelled or getattr(metadata, "is_direct_ingress", False):
                    child.cancel()
            return on_cancelled(metadata, *arguments, **keywords)

        replica._on_request_cancelled = on_request_cancelled

    def cancel_children(self, internal_id: str) -> None:
        """For a request that an agent runs, which has an id of its own."""
        for child, _ in self._family(internal_id):
            child.cancel()

    def adopt(self, parent: Any, child: Child) -> None:
        with self._lock:
            self._children.setdefault(parent._internal_request_id, {})[child] = parent

    def release(self, parent: Any, child: Child) -> None:
        with self._lock:
            children = self._children[parent._internal_request_id]
            del children[child]
            if not children:
                del self._children[parent._internal_request_id]

    def _family(self, internal_id: str) -> list[tuple[Child, Any]]:
        with self._lock:
            return list(self._children.get(internal_id, {}).items())
