"""The sections that say who may call: `keys` and `jwt`."""

import hashlib
import re
from datetime import date, datetime, time, timedelta, timezone
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from gateway.base.addresses import is_loopback
from gateway.config.section import Count, Name, Rate, Section, Text, checked_url, matching

# How the shared limits of callers with tokens are named.
TOKEN_LIMITS = "jwt "

_DAY = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_MOMENT = _DAY + r"[T ][0-9]{2}:[0-9]{2}(:[0-9]{2})?(Z|[+-][0-9]{2}:[0-9]{2})"


def _end_of(text: str) -> datetime:
    try:
        if re.fullmatch(_DAY, text):
            return datetime.combine(date.fromisoformat(text), time(), timezone.utc) + timedelta(1)
        if re.fullmatch(_MOMENT, text):
            return datetime.fromisoformat(text.replace("Z", "+00:00"))
    except OverflowError:
        return datetime.max.replace(tzinfo=timezone.utc)
    except ValueError as error:
        raise ValueError(f"is not in the calendar: {error}") from None
    raise ValueError("must be a day such as 2027-06-30, or a time such as 2027-06-30T17:00Z")


def _expiry(text: str) -> str:
    _end_of(text)
    return text


class Rights(Section):
    """What a caller may do, whether a key or a token identifies it."""

    apps: list[str] = ["*"]
    models: list[str] = ["*"]
    requests_per_second: Rate | None = None
    burst: Count | None = None
    tokens_per_minute: Rate | None = None
    max_concurrent: Count | None = None
    priority: Literal["high", "normal", "low"] = "normal"

    @model_validator(mode="after")
    def _check_burst(self) -> "Rights":
        if self.burst is not None and self.requests_per_second is None:
            raise ValueError("burst needs requests_per_second")
        return self


class Key(Rights):
    name: Annotated[str, matching(r"[!-~]([ -~]*[!-~])?", "printable ASCII, to fit a header")]
    secret_env: Annotated[str, matching(r"[A-Za-z_]\w*", "a variable's name")] | None = None
    sha256: Annotated[str, matching(r"[0-9a-fA-F]{64}", "64 hexadecimal digits")] | None = None
    expires: Annotated[str, AfterValidator(_expiry)] | None = None

    @model_validator(mode="after")
    def _check(self) -> "Key":
        if (self.secret_env is None) == (self.sha256 is None):
            raise ValueError("give exactly one of secret_env and sha256")
        if str(self.sha256).lower() == hashlib.sha256(b"").hexdigest():
            raise ValueError("sha256 is the digest of an empty key")
        return self

    @property
    def expires_at(self) -> float:
        """In seconds since the epoch. A day lasts to its end in UTC."""
        return _end_of(self.expires).timestamp() if self.expires else float("inf")

    def limit_names(self) -> list[str]:
        """The names under which gateways share this key's limits."""
        rates = {"requests": self.requests_per_second, "tokens": self.tokens_per_minute}
        return [f"{kind} {self.name}" for kind, rate in rates.items() if rate]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def is_url(source: str) -> bool:
    return "://" in source


def is_remote_http(source: str) -> bool:
    url = urlsplit(source if is_url(source) else "")
    return url.scheme == "http" and not is_loopback(url.hostname or "")


def _url_or_file(source: str) -> str:
    return checked_url(source) if is_url(source) else source


_SCALAR = ["string", "number", "boolean"]
_OneOrMore = Annotated[
    list[Text],
    Field(min_length=1),
    BeforeValidator(_as_list),
    WithJsonSchema({"type": [*_SCALAR, "array"], "items": {"type": _SCALAR}, "minItems": 1}),
]
DISCOVERY_PATH = "/.well-known/openid-configuration"


class Jwt(Rights):
    issuer: Annotated[str, matching(r"[!-~]{1,512}", "the tokens' iss claim, without spaces")]
    audience: _OneOrMore
    jwks: Annotated[Text, AfterValidator(_url_or_file)] | None = None
    name_claim: Text = "sub"
    require: dict[Text, _OneOrMore] = {}
    cookie: Name | None = None
    allow_id_tokens: bool = False
    allow_http: bool = False

    @model_validator(mode="after")
    def _check(self) -> "Jwt":
        if self.issuer.endswith(DISCOVERY_PATH):
            raise ValueError(f"leave {DISCOVERY_PATH} out of the issuer")
        if self.jwks is None:
            try:
                checked_url(self.issuer)
            except ValueError as error:
                raise ValueError(f"without jwks, the issuer {error}") from None
        return self

    @property
    def key_source(self) -> str:
        """The file or URL from which its keys are found."""
        return self.jwks or self.issuer.rstrip("/") + DISCOVERY_PATH

    def check_source(self, source: str) -> None:
        """Whoever is on the path to a plain HTTP URL can replace the keys, and forge any token."""
        if is_remote_http(source) and not self.allow_http:
            raise ValueError(
                "they would come over plain HTTP, where anyone on the path can replace them; give "
                "jwks an https:// URL or a file, or set allow_http if a mesh encrypts that hop"
            )
