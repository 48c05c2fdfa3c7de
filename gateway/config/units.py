"""Sizes and durations as people write them."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema

KIB, MIB, GIB = 2**10, 2**20, 2**30

_QUANTITY = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*([a-zA-Z%]*)\s*")
_SECONDS = {
    unit: size
    for size, units in (
        (0.001, ["ms"]),
        (1, ["", "s", "sec", "secs", "second", "seconds"]),
        (60, ["m", "min", "mins", "minute", "minutes"]),
        (3600, ["h", "hour", "hours"]),
    )
    for unit in units
}
_BYTES = {"": 1, "b": 1, "bytes": 1} | {
    unit: base**power
    for power, letter in enumerate("kmgt", start=1)
    for unit, base in ((f"{letter}b", 1000), (f"{letter}ib", 1024), (f"{letter}i", 1024))
}


def _quantity(value: Any, units: dict[str, Any], expected: str) -> Any:
    if not isinstance(value, str):
        return value
    match = _QUANTITY.fullmatch(value)
    if match is None or match[2].lower() not in units:
        raise ValueError(f"{value!r} is not {expected}")
    return float(match[1]) * units[match[2].lower()]


def seconds(value: Any) -> Any:
    return _quantity(value, _SECONDS, "a duration, such as 30, 30s, 500ms or 2m")


def _bytes(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[0-9]+\.[0-9]{3}", value):
        raise ValueError(f"{value!r} is ambiguous; leave out the point, or add a unit")
    size = _quantity(value, _BYTES, "a size, such as 65536, 10MB or 10MiB")
    return round(size) if isinstance(size, float) else size


def _percent(value: Any) -> Any:
    return _quantity(value, {"": 1, "%": 1}, "a percentage, such as 5 or 2.5")


_NUMBER_OR_TEXT = WithJsonSchema(
    {"type": ["number", "string"], "minimum": 0, "pattern": f"^{_QUANTITY.pattern}$"}
)

Duration = Annotated[float, Field(gt=0), BeforeValidator(seconds), _NUMBER_OR_TEXT]
Size = Annotated[int, Field(gt=0, le=2**60), BeforeValidator(_bytes), _NUMBER_OR_TEXT]
Percent = Annotated[float, Field(ge=0, le=100), BeforeValidator(_percent), _NUMBER_OR_TEXT]
