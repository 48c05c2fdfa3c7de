"""Arguments, results and errors of handle calls as bytes, so that they arrive as they do by Ray.

Like Ray, this packs what it can with msgpack, pickles the rest, and leaves arrays read-only.
"""

import pickle
import traceback
from typing import Any, Final

import msgpack
import ray
from ray import _raylet, cloudpickle
from ray._private import worker
from ray.exceptions import RayError, RaySystemError, RayTaskError, TaskCancelledError

from . import plain_values

# Above this, the object store is faster than a socket.
MAX_INLINE: Final = 1024 * 1024

_MSGPACK: Any = _raylet.MessagePackSerializer  # type: ignore[attr-defined]


class NotCarried(Exception):
    """The link cannot carry this with its meaning intact."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def encode(value: Any) -> bytes:
    """Raises `NotCarried`."""
    if isinstance(value, (bytes, str)) and len(value) > MAX_INLINE:
        raise NotCarried("large")
    if isinstance(value, RayError):  # Ray raises such a value where it arrives.
        raise NotCarried("unpicklable")
    try:
        structure, arrays = plain_values.split(value)
    except Exception:
        is_plain, (structure, parts) = False, _split_objects(value)
        size = sum(map(len, parts))
    else:
        is_plain, parts = True, arrays
        size = sum(len(memory) for _, _, memory in arrays) if arrays else 0
    if len(structure) + size > MAX_INLINE:
        raise NotCarried("large")
    return pack((is_plain, structure, parts))


def decode(data: bytes) -> Any:
    is_plain, structure, parts = msgpack.unpackb(data)
    try:
        if is_plain:
            return plain_values.join(structure, parts)
        objects = pickle.loads(parts[0], buffers=parts[1:]) if parts else []
        return _MSGPACK.loads(structure, objects.__getitem__)
    except Exception as error:
        raise RaySystemError(error, traceback.format_exc()) from None


def pack(plain: Any) -> bytes:
    """Raises `NotCarried`, as for a keyword that is not valid Unicode."""
    try:
        return plain_values.new_packer().pack(plain)  # type: ignore[no-any-return]
    except Exception:
        raise NotCarried("unpicklable") from None


def encode_error(error: BaseException, actor: Any) -> bytes:
    """What Ray makes of an exception that leaves one of the actor's methods."""
    if isinstance(error, TaskCancelledError):
        return b""
    if isinstance(error, StopAsyncIteration):
        # Serve runs each call inside an async generator, which Python does not let this leave.
        stop, error = error, RuntimeError("async generator raised StopAsyncIteration")
        error.__cause__ = stop
    name = f"{type(actor).__name__}.handle_request"
    text = "".join(traceback.format_exception(error))
    cause = error.cause if isinstance(error, RayTaskError) else error
    origin = {
        "proctitle": f"ray::{name}",
        "actor_repr": repr(actor),
        "actor_id": worker.global_worker.actor_id.hex(),
    }
    try:
        return bytes(RayTaskError(name, text, cause, **origin).to_bytes())
    except Exception as problem:
        cause = RayError(f"{type(cause).__name__} cannot be pickled: {problem!r}")
        return bytes(RayTaskError(name, text, cause, **origin).to_bytes())


def decode_error(data: bytes) -> Any:
    if not data:
        return TaskCancelledError()
    error: BaseException = RayError.from_bytes(data)
    return error.as_instanceof_cause() if isinstance(error, RayTaskError) else error


def _split_objects(value: Any) -> tuple[bytes, list[Any]]:
    objects: list[Any] = []

    def set_aside(item: Any) -> int:
        objects.append(item)
        return len(objects) - 1

    try:
        structure = _MSGPACK.dumps(value, set_aside)
        return structure, _pickle(objects) if objects else []
    except NotCarried:
        raise
    except Exception:
        raise NotCarried("unpicklable") from None  # Ray will raise the error itself.


def _pickle(objects: list[Any]) -> list[Any]:
    """Ray counts who holds each reference, so a value with one inside must travel through Ray."""
    if any(isinstance(item, ray.ObjectRef) for item in objects):
        raise NotCarried("object_ref")
    context = worker.global_worker.get_serialization_context()
    buffers: list[pickle.PickleBuffer] = []
    context.set_in_band_serialization()
    try:
        pickled = cloudpickle.dumps(objects, protocol=5, buffer_callback=buffers.append)
    finally:
        context.set_out_of_band_serialization()
        references = context.get_and_clear_contained_object_refs()
    if references:
        raise NotCarried("object_ref")
    return [pickled, *(buffer.raw() for buffer in buffers)]
