"""What the sections of the file share: their base class, and checked kinds of value."""

import ipaddress
import re
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    WithJsonSchema,
)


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
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} entries have the {what} {name!r}")


Token = Annotated[str, matching(r"[\w!#$%&'*+.^`|~-]+", "a header or method name, or *")]
Origin = Annotated[
    str, matching(r"\*|[a-z][\w+.-]*://[^/\s*]+", "* or an origin such as https://app.example.com")
]
Rate = Annotated[float, Field(gt=0, le=10**12)]
Count = Annotated[int, Field(gt=0, le=10**12)]
Network = Annotated[IPvAnyNetwork, BeforeValidator(_network), WithJsonSchema({"type": "string"})]


def _as_the_file_has_it(schema: dict[str, Any]) -> None:
    """In the file, a name is left out rather than given no value."""
    for field in schema["properties"].values():
        field.pop("title", None)
        if field.get("default", ...) is None:
            del field["default"]
            options = [option for option in field.pop("anyOf") if option != {"type": "null"}]
            field.update(options[0] if len(options) == 1 else {"anyOf": options})


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, json_schema_extra=_as_the_file_has_it)
