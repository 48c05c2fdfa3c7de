"""Turns the arguments, results and errors of handle calls into bytes, and back.

A value must arrive as it does through Ray: what msgpack can pack is packed, the rest is pickled,
and arrays are read-only. Plain data and arrays of numbers, the commonest values, skip Ray's
serializer, which gives the same result at several times the cost.
"""

import dataclasses
import pickle
import sys
import traceback
from functools import partial
from typing import Any, Final

import msgpack
import ray
from ray import _raylet, cloudpickle
from ray._private import worker
from ray.exceptions import RayError, RaySystemError, RayTaskError, TaskCancelledError
from ray.serve._private.common import RequestMetadata

# Above this, the object store is faster than a socket.
MAX_INLINE: Final = 1024 * 1024

_MSGPACK: Any = _raylet.MessagePackSerializer  # type: ignore[attr-defined]
_DEFAULTS = {field.name: field.default for field in dataclasses.fields(RequestMetadata)}

# The msgpack extension type that stands for an array. Ray uses the same for pickled objects.
_PLACE = 101

# Each value needs a packer of its own, since none is thread-safe. From 1.1, msgpack can be told not
# to allocate a large buffer for it.
_new_packer = partial(msgpack.Packer, **({"buf_size": 1024} if msgpack.version >= (1, 1) else {}))


class NotCarried(Exception):
    """The link cannot carry this call or value as Ray would, so it must go through Ray."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def encode(value: Any) -> bytes:
    """Raises `NotCarried`."""
    if isinstance(value, (bytes, str)) and len(value) > MAX_INLINE:
        raise NotCarried("large")
    if isinstance(value, RayError):  # Ray raises such a value where it arrives.
        raise NotCarried("unpicklable")
    try:
        structure, arrays = _split_plain(value)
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
            return _join_plain(structure, parts)
        objects = pickle.loads(parts[0], buffers=parts[1:]) if parts else []
        return _MSGPACK.loads(structure, objects.__getitem__)
    except Exception as error:
        raise RaySystemError(error, traceback.format_exc()) from None


def pack(plain: Any) -> bytes:
    """Raises `NotCarried`, as for a keyword that is not valid Unicode."""
    try:
        return _new_packer().pack(plain)  # type: ignore[no-any-return]
    except Exception:
        raise NotCarried("unpicklable") from None


def encode_error(error: BaseException, actor: Any) -> bytes:
    """What Ray makes of an exception that leaves one of the actor's methods."""
    if isinstance(error, TaskCancelledError):
        return b""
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


def _split_plain(value: Any) -> tuple[bytes, list[Any]]:
    """The structure, and each array's dtype, shape and memory. Raises if it is not plain."""
    arrays: list[Any] = []
    places: dict[int, int] = {}  # by id, so that an array that appears twice stays one object

    def set_aside(item: Any) -> msgpack.ExtType:
        if not _is_plain_array(item):
            raise TypeError("not plain")
        if (place := places.setdefault(id(item), len(arrays))) == len(arrays):
            arrays.append((item.dtype.str, item.shape, pickle.PickleBuffer(item).raw()))
        return msgpack.ExtType(_PLACE, _new_packer().pack(place))

    return _new_packer(default=set_aside, strict_types=True).pack(value), arrays


def _join_plain(structure: bytes, arrays: list[Any]) -> Any:
    if arrays:
        import numpy  # Serve does not need it, so it may be missing.

        arrays = [numpy.ndarray(shape, dtype, memory) for dtype, shape, memory in arrays]
    return msgpack.unpackb(
        structure,
        strict_map_key=False,
        # Ray also turns an application's own `ExtType` into None.
        ext_hook=lambda code, place: arrays[msgpack.unpackb(place)] if code == _PLACE else None,
    )


def _is_plain_array(item: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return (
        numpy is not None
        and type(item) is numpy.ndarray
        and item.dtype.kind in "biufc"
        and item.dtype.type.__module__ == "numpy"
        and item.dtype.isnative
        and item.dtype.metadata is None
        and item.flags.c_contiguous
        and item.size > 0
        # An application may have registered its own serializer for arrays.
        and numpy.ndarray not in cloudpickle.CloudPickler.dispatch
    )


def encode_metadata(metadata: Any) -> bytes:
    """Only the fields that differ from their defaults, which pickle faster than the object."""
    fields = vars(metadata).items()
    return pickle.dumps({name: v for name, v in fields if v is not _DEFAULTS.get(name, ...)})


def decode_metadata(data: bytes) -> Any:
    metadata = object.__new__(RequestMetadata)
    metadata.__dict__ = _DEFAULTS | pickle.loads(data)
    return metadata
