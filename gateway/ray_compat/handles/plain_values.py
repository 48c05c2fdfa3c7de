"""The commonest values of handle calls, which need no pickle: plain data and arrays of numbers.

They arrive exactly as they do through Ray's serializer, at a fraction of its cost.
"""

import pickle
import sys
from functools import partial
from typing import Any

import msgpack
from ray import cloudpickle

# msgpack's extension code for an array's place in the list. Ray has it for its pickled objects.
_PLACE = 101

# Each value needs a packer of its own, since none is thread-safe. From 1.1, msgpack can be told not
# to allocate a large buffer for it.
new_packer = partial(msgpack.Packer, buf_size=1024) if msgpack.version >= (1, 1) else msgpack.Packer


def split(value: Any) -> tuple[bytes, list[Any]]:
    """The structure, and each array's dtype, shape and memory. Raises if it is not plain."""
    arrays: list[Any] = []
    places: dict[int, int] = {}  # by id, so that an array that appears twice stays one object

    def set_aside(item: Any) -> msgpack.ExtType:
        if not _is_plain_array(item):
            raise TypeError("not plain")
        if (place := places.setdefault(id(item), len(arrays))) == len(arrays):
            arrays.append((item.dtype.str, item.shape, pickle.PickleBuffer(item).raw()))
        return msgpack.ExtType(_PLACE, new_packer().pack(place))

    return new_packer(default=set_aside, strict_types=True).pack(value), arrays


def join(structure: bytes, arrays: list[Any]) -> Any:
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
        # or the application has its own serializer for arrays
        and numpy.ndarray not in cloudpickle.CloudPickler.dispatch
    )
