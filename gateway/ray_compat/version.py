"""Which releases of Ray this package knows. It loads on any release."""

import functools
from pathlib import Path

import ray
from google.protobuf.descriptor import FieldDescriptor

OLDEST = (2, 44)
NEWEST = (2, 61)
OLDEST_FOR_HANDLES = (2, 55)
LLM_TOO_OLD = "this Ray's ray.serve.llm is too old for the gateway to call its servers"


def installed() -> str:
    return str(ray.__version__)


def release_of(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def protobuf_is_too_new() -> bool:
    """Older releases of Serve read a field that protobuf 7 removed, and do not declare that."""
    config = Path(ray.__file__).parent / "serve/_private/config.py"
    if hasattr(FieldDescriptor, "label") or not config.exists():
        return False
    source = config.read_bytes()
    return b"field.label" in source and b"is_repeated" not in source


@functools.cache
def llm_servers_can_be_called() -> bool:
    """Whether the servers of ray.serve.llm take a request's headers, as they do from Ray 2.53.

    The file is read and not imported, because a bridge has none of ray.serve.llm's dependencies.
    """
    protocol = Path(ray.__file__).parent / "llm/_internal/serve/core/protocol.py"
    return protocol.exists() and b"RawRequestInfo" in protocol.read_bytes()
