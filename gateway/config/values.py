"""What the schema's sections share: their base class, and values such as sizes and durations."""

import ipaddress
import re
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    IPvAnyNetwork,
    WithJsonSchema,
)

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


def matching(pattern: str, expected: str) -> Any:
    def check(value: Any) -> Any:
        # The value is not repeated: it may be a secret in the wrong place.
        if isinstance(value, str) and not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError(f"must be {expected}")
        return value

    return BeforeValidator(check)


def _network(value: Any) -> Any:
    try:
        interface = ipaddress.ip_interface(str(value))
    except ValueError:
        raise ValueError("must be an address or a network, such as 10.0.0.0/16") from None
    if interface.ip != interface.network.network_address:
        raise ValueError(f"is ambiguous; write {interface.ip} or {interface.network}")
    return interface.network


def require_unique(names: Iterable[str], what: str) -> None:
    for name, count in Counter(list(names)).items():
        if count > 1:
            raise ValueError(f"{count} entries have the {what} {name!r}")


def checked_url(text: str) -> str:
    try:
        url = urlsplit(text)
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[!-~]+", text):
        raise ValueError("must be a URL that starts with https:// or http://")
    if url.username is not None:
        raise ValueError("must not hold a user name or a password")
    return text


def _not_vanishing(rate: float) -> float:
    # Waits and shares are divided by the rate, and must stay finite.
    if rate < 1e-12:
        raise ValueError("is too close to 0")
    return rate


def is_off(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.lower() in ("off", "false", "no"))


class _OffInSchema:
    def __get_pydantic_json_schema__(self, source: Any, handler: GetJsonSchemaHandler) -> Any:
        schema = handler(source)
        schema["anyOf"].append({"enum": ["off", False]})
        return schema


T = TypeVar("T")
# `off` lets one application do without what "*" gives the others.
OrOff = Annotated[T | None, BeforeValidator(lambda v: None if is_off(v) else v), _OffInSchema()]
Text = Annotated[str, Field(min_length=1)]
Url = Annotated[str, AfterValidator(checked_url)]
Name = Annotated[str, matching(r"[\w!#$%&'+.^`|~-]+", "one header's or cookie's name")]
NameOrStar = Annotated[str, matching(r"[\w!#$%&'*+.^`|~-]+", "a header or method name, or *")]
Origin = Annotated[
    str, matching(r"\*|[a-z][\w+.-]*://[^/\s*]+", "* or an origin such as https://app.example.com")
]
Rate = Annotated[float, Field(gt=0, le=10**12), AfterValidator(_not_vanishing)]
Count = Annotated[int, Field(gt=0, le=10**12)]
Network = Annotated[IPvAnyNetwork, BeforeValidator(_network), WithJsonSchema({"type": "string"})]


def _as_the_file_has_it(schema: dict[str, Any]) -> None:
    """Removes null from the JSON Schema, because the file leaves out a name that has no value."""
    for field in schema["properties"].values():
        field.pop("title", None)
        if field.get("default", ...) is None:
            del field["default"]
            options = [option for option in field.pop("anyOf") if option != {"type": "null"}]
            field.update(options[0] if len(options) == 1 else {"anyOf": options})


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, json_schema_extra=_as_the_file_has_it)
