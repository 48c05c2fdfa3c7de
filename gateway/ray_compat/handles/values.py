"""Turns the arguments, results and errors of handle calls into bytes, and back.

A value must arrive as it does through Ray: what msgpack can pack is packed, the rest is pickled,
and arrays are read-only. Plain data and arrays of numbers, the commonest values, skip Ray's
serializer, which gives the same result at several times the cost.

Large parts stay out of the packed value, and travel beside it as attachments. Bytes are never
copied for that. An array is copied once, because its owner may change it while it is on its way.
"""

import dataclasses
import pickle
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, Final

import msgpack
import ray
from ray import _raylet, cloudpickle
from ray._private import worker
from ray.exceptions import RayError, RaySystemError, RayTaskError, TaskCancelledError
from ray.serve._private.common import RequestMetadata

# Above this, the object store is faster than a socket.
MAX_INLINE: Final = 16 * 1024 * 1024
# From this size, a part's copies cost more than the write and the read of an attachment.
MIN_ATTACHMENT: Final = 64 * 1024
# Calls that wait keep their values in memory, where the object store would spill them to disk. So
# values over `_UNCOUNTED` bytes go through Ray while this many bytes of them are held.
_MAX_HELD = 256 * 1024 * 1024
_UNCOUNTED = 1024 * 1024
# Only a list or a dictionary this short is searched for large bytes, so the search costs little.
_FEW_FIELDS = 32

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


@dataclasses.dataclass(eq=False)
class Large:
    """An encoded value whose outline has None in the place of each attachment."""

    outline: bytes
    attachments: list[bytes]

    def __len__(self) -> int:
        return len(self.outline) + sum(map(len, self.attachments))


Encoded = bytes | Large

_held: "weakref.WeakSet[Large]" = weakref.WeakSet()
_held_lock = threading.Lock()


def encode(value: Any) -> Encoded:
    """Raises `NotCarried`."""
    if isinstance(value, (bytes, str)) and len(value) > MAX_INLINE:
        raise NotCarried("large")
    if type(value) is bytes and len(value) >= MIN_ATTACHMENT:
        return Large(b"", [value])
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
    size += len(structure)
    if size < MIN_ATTACHMENT:
        return pack((is_plain, structure, parts))
    return _encode_large(is_plain, structure, parts, size)


def decode(encoded: Encoded) -> Any:
    if isinstance(encoded, Large):
        return decode_outline(encoded.outline, iter(encoded.attachments))
    return _join(*msgpack.unpackb(encoded))


def decode_outline(outline: bytes, attachments: Iterator[bytes]) -> Any:
    """Takes only the attachments that belong to this value."""
    if not outline:
        return next(attachments)
    is_plain, structure, parts = msgpack.unpackb(outline)
    structure = restore(structure, attachments)
    if is_plain:
        parts = [(dtype, shape, restore(memory, attachments)) for dtype, shape, memory in parts]
    else:
        parts = [restore(part, attachments) for part in parts]
    return _join(is_plain, structure, parts)


def detach(part: bytes | memoryview, attachments: list[bytes]) -> bytes | memoryview | None:
    """What stands for `part` in an outline."""
    if not MIN_ATTACHMENT <= len(part) <= MAX_INLINE:
        return part
    attachments.append(bytes(part))
    return None


def restore(part: bytes | None, attachments: Iterator[bytes]) -> bytes:
    return next(attachments) if part is None else part


def _encode_large(is_plain: bool, structure: bytes, parts: list[Any], size: int) -> Large:
    large = Large(b"", [])
    if size > _UNCOUNTED:
        with _held_lock:
            if size > MAX_INLINE or size + sum(map(len, _held)) > _MAX_HELD:
                raise NotCarried("large")
            _held.add(large)
    attachments = large.attachments
    rest = detach(structure, attachments)
    if is_plain:
        parts = [(dtype, shape, detach(memory, attachments)) for dtype, shape, memory in parts]
    else:
        parts = [detach(part, attachments) for part in parts]
    large.outline = pack((is_plain, rest, parts))
    return large


def _join(is_plain: bool, structure: bytes, parts: list[Any]) -> Any:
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
    # Ray cannot serialize a lone surrogate, which a message may quote from a client's JSON.
    text = "".join(traceback.format_exception(error)).encode(errors="backslashreplace").decode()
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
        if type(item) is _LargeBytes:
            arrays.append((None, None, item.data))
            return msgpack.ExtType(_PLACE, _new_packer().pack(len(arrays) - 1))
        if not _is_plain_array(item):
            raise TypeError("not plain")
        if (place := places.setdefault(id(item), len(arrays))) == len(arrays):
            arrays.append((item.dtype.str, item.shape, _memory_of(item)))
        return msgpack.ExtType(_PLACE, _new_packer().pack(place))

    if type(value) is dict and len(value) <= _FEW_FIELDS:
        value = {key: _mark_if_large(item) for key, item in value.items()}
    elif type(value) is list and len(value) <= _FEW_FIELDS:
        value = list(map(_mark_if_large, value))
    return _new_packer(default=set_aside, strict_types=True).pack(value), arrays


@dataclasses.dataclass
class _LargeBytes:
    """msgpack would copy `bytes` into the structure. This it hands over, as it does an array."""

    data: bytes


def _mark_if_large(item: Any) -> Any:
    return _LargeBytes(item) if type(item) is bytes and len(item) >= MIN_ATTACHMENT else item


def _memory_of(array: Any) -> bytes | memoryview:
    """An array that came on the link lies in bytes, which can be passed on with no copy."""
    base = array.base
    if type(base) is bytes and len(base) == array.nbytes and not array.flags.writeable:
        return base
    return pickle.PickleBuffer(array).raw()


def _join_plain(structure: bytes, arrays: list[Any]) -> Any:
    if arrays:
        arrays = [_join_array(*fields) for fields in arrays]
    return msgpack.unpackb(
        structure,
        strict_map_key=False,
        # Ray also turns an application's own `ExtType` into None.
        ext_hook=lambda code, place: arrays[msgpack.unpackb(place)] if code == _PLACE else None,
    )


def _join_array(dtype: str | None, shape: Any, memory: bytes) -> Any:
    if dtype is None:
        return memory
    import numpy  # Serve does not need it, so it may be missing.

    return numpy.ndarray(shape, dtype, memory)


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
