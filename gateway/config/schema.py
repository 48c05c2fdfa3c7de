"""What the file may hold: kinds of value, then sections.

docs/generate.py copies each field's default and docstring into docs/configuration.md.
"""

import functools
import hashlib
import ipaddress
import re
from collections import Counter
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta, timezone
from typing import Annotated, Any, Literal, TypeVar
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
    field_validator,
    model_validator,
)

from gateway.base.addresses import is_loopback, split
from gateway.base.rates import MAX_KEYS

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


def _matching(pattern: str, expected: str) -> Any:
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


def _require_unique(names: Iterable[str], what: str) -> None:
    # Without `list`, a Counter would take a mapping's values for the counts.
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


def _is_off(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.lower() in ("off", "false", "no"))


class _OffInSchema:
    def __get_pydantic_json_schema__(self, source: Any, handler: GetJsonSchemaHandler) -> Any:
        schema = handler(source)
        schema["anyOf"].append({"enum": ["off", False]})
        return schema


T = TypeVar("T")
# `off` lets one application do without what "*" gives the others.
OrOff = Annotated[T | None, BeforeValidator(lambda v: None if _is_off(v) else v), _OffInSchema()]
Text = Annotated[str, Field(min_length=1)]
Url = Annotated[str, AfterValidator(checked_url)]
Name = Annotated[str, _matching(r"[\w!#$%&'+.^`|~-]+", "one header's or cookie's name")]
NameOrStar = Annotated[str, _matching(r"[\w!#$%&'*+.^`|~-]+", "a header or method name, or *")]
Origin = Annotated[
    str, _matching(r"\*|[a-z][\w+.-]*://[^/\s*]+", "* or an origin such as https://app.example.com")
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


# Guards

# No guard may set these: they frame or route the request, or applications trust them to be ours.
RESERVED_HEADERS = frozenset(
    {"connection", "content-length", "expect", "host", "transfer-encoding", "upgrade"}
    | {"x-gateway-issuer", "x-gateway-key-name"}
)

_Wait = Annotated[Duration, Field(le=3600)]


def _copyable(name: str) -> str:
    if name.lower().replace("_", "-") in RESERVED_HEADERS:
        raise ValueError(f"{name} is the gateway's to set")
    return name


class ForwardAuth(Section):
    url: Url
    """The authentication service."""
    copy_headers: list[Annotated[Name, AfterValidator(_copyable)]] = []
    """Headers of its answer that the application gets. A client's own copies are removed."""
    timeout: _Wait = 5
    """How long the service may take. Then the request gets 503."""


class PerAddress(Section):
    requests_per_second: Rate
    """The rate for each address. An IPv6 /64 counts as one address."""
    burst: Count | None = None
    """Requests that may arrive at once. The default is one second's worth."""


class PluginUse(Section):
    use: Annotated[
        str, _matching(r"[A-Za-z_]\w*(\.\w+)*:[A-Za-z_]\w*", "a class, as in my_package.rules:Name")
    ]
    """The plug-in's class, as `module:Class`."""
    options: Annotated[dict[str, Any], Field(alias="with")] = {}
    """Keyword arguments for its constructor."""
    timeout: _Wait = 5
    """How long `on_request` may await. Then the request gets 503."""


# Limits on what clients may cost a worker


class Limits(Section):
    # A request's head must fit in one link frame.
    max_header_bytes: Annotated[Size, Field(le=MIB)] = 64 * KIB
    """A request's head or gRPC metadata, at most 1 MiB. A larger one gets 431."""
    max_header_fields: Annotated[int, Field(gt=0, le=10_000)] = 200
    """The fields in a request's head. More get 431."""
    header_timeout: Duration = 30
    """The time to send the head. A slower client gets 408."""
    keep_alive: Duration | None = None
    """How long an idle connection stays open. The default is the cluster's, usually 90 s."""
    stall_timeout: Duration = 60
    """How long a client may send or read below `min_bytes_per_second`. Then its request ends."""
    min_bytes_per_second: Size = 256
    """The slowest rate that does not count as a stall."""
    max_connections: Count | None = None
    """Open connections. Further HTTP ones wait, and gRPC ones are closed. The default follows the
    descriptor limit, up to 20,000 for HTTP and 4,096 for gRPC."""
    max_queued: Count = 2048
    """The length of a deployment's queue, unless it sets `max_queued_requests`. Further requests
    get 503."""
    max_queued_bytes: Size = 256 * MIB
    """The bodies of all waiting requests. Beyond it, a request gets 503."""
    queue_timeout: Duration | None = None
    """How long a request may wait for a slot before it gets 503. A start from zero replicas does
    not count."""
    response_buffer: Size = 4 * MIB
    """How much of one response may wait for its client before the handler pauses."""
    total_response_buffer: Size = 256 * MIB
    """The same for all responses. Handlers pause at half of it, and slow clients are dropped at the
    limit. It also bounds a WebSocket message from an application."""
    max_websocket_message: Size = 16 * MIB
    """A message from a client. A larger one gets close code 1009."""
    max_grpc_message: Annotated[Size, Field(lt=2 * GIB)] = 256 * MIB
    """A message in either direction. A larger one gets `RESOURCE_EXHAUSTED`."""
    max_grpc_calls: Count = 4096
    """Open gRPC calls. Further ones get `RESOURCE_EXHAUSTED`."""
    grpc_connection_age: Annotated[Duration, Field(le=20 * 86400)] = 300
    """When a gRPC client is asked to reconnect, so that new gateways get traffic."""


# Language models


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_Variable = Annotated[str, _matching(r"[A-Za-z_]\w*", "a variable's name")]
_Urls = Annotated[
    list[Url],
    Field(min_length=1),
    BeforeValidator(_as_list),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}, "minItems": 1}),
]


class Model(Section):
    id: str
    """The name that clients ask for."""
    app: str = ""
    """The application that has the deployment. A model at a URL is by default an application of its
    own, named by its `id`."""
    server: str | None = None
    """The deployment that runs the model."""
    prefill: str | None = None
    """In place of `server`, the deployment that reads the prompt."""
    decode: str | None = None
    """With `prefill`, the deployment that writes the answer."""
    url: _Urls | None = None
    """In place of `server`, the base URL of an OpenAI-compatible API, or a list of them."""
    model: Text | None = None
    """With `url`, that server's name for the model. The default is the `id`."""
    secret_env: _Variable | None = None
    """With `url`, the variable that holds that server's key."""

    @model_validator(mode="before")
    @classmethod
    def _name_the_app(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "url" in fields and isinstance(fields.get("id"), str):
            return {"app": fields["id"], **fields}
        return fields

    @model_validator(mode="after")
    def _check(self) -> "Model":
        given = {name for name in ("server", "prefill", "decode", "url") if getattr(self, name)}
        if given not in ({"server"}, {"prefill", "decode"}, {"url"}):
            raise ValueError("give either server, or both prefill and decode, or url")
        if not self.app:
            raise ValueError("give app, the application that has its deployment")
        if not self.url and (self.model or self.secret_env):
            raise ValueError("model and secret_env need url")
        _require_unique(self.url or (), "url")
        if any(urlsplit(url).path.endswith("/completions") for url in self.url or ()):
            raise ValueError("url must be the base of the API, such as https://example.com/v1")
        return self


class Llm(Section):
    aliases: dict[str, list[str] | dict[str, Percent]] = {}
    """More names for models. A list is tried in order, and a map splits requests by percentage."""
    keep_alive: Duration = 15
    """The silence after which a model's stream gets a comment or a ping."""

    @field_validator("aliases", mode="before")
    @classmethod
    def _one_model_is_a_list(cls, aliases: Any) -> Any:
        if not isinstance(aliases, dict):
            return aliases
        return {name: _as_list(to) for name, to in aliases.items()}

    @field_validator("aliases")
    @classmethod
    def _check(cls, aliases: dict[str, Any]) -> dict[str, Any]:
        for name, models in aliases.items():
            if not models:
                raise ValueError(f"{name} names no model")
            _require_unique(models, "model")
            if isinstance(models, dict) and abs((total := sum(models.values())) - 100) > 0.011:
                raise ValueError(f"the shares of {name} add up to {total:g}, not 100")
            # An alias may have the name of one of its own models, so that this one can fail over.
            if nested := [
                model for model in models if model in aliases and model not in aliases[model]
            ]:
                raise ValueError(f"{name} names the alias {nested[0]}; name its models instead")
        return aliases


# Callers: `keys` and `jwt`

# The prefix of the names under which gateways share the limits of callers with JWTs.
JWT_LIMITS = "jwt "

_DAY = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_DAY_AND_TIME = _DAY + r"[T ][0-9]{2}:[0-9]{2}(:[0-9]{2})?(Z|[+-][0-9]{2}:[0-9]{2})"


def _end_of(text: str) -> datetime:
    try:
        if re.fullmatch(_DAY, text):
            return datetime.combine(date.fromisoformat(text), time(), timezone.utc) + timedelta(1)
        if re.fullmatch(_DAY_AND_TIME, text):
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
    """The applications that the caller may use."""
    models: list[str] = ["*"]
    """The models and aliases that the caller may use."""
    requests_per_second: Rate | None = None
    """The caller's rate, which may be a fraction. A WebSocket or a gRPC stream counts once."""
    burst: Count | None = None
    """Requests that may arrive at once. The default is one second's worth."""
    tokens_per_minute: Rate | None = None
    """The caller's input and output tokens on the model routes."""
    max_concurrent: Count | None = None
    """The caller's open requests, streams and WebSockets, in each gateway."""
    priority: Literal["high", "normal", "low"] = "normal"
    """The caller's place in the queue of a full deployment."""

    @model_validator(mode="after")
    def _check_burst(self) -> "Rights":
        if self.burst is not None and self.requests_per_second is None:
            raise ValueError("burst needs requests_per_second")
        return self


class Key(Rights):
    name: Annotated[str, _matching(r"[!-~]([ -~]*[!-~])?", "printable ASCII, to fit a header")]
    """The caller's name, in printable ASCII."""
    secret_env: _Variable | None = None
    """The variable that holds the key."""
    sha256: Annotated[str, _matching(r"[0-9a-fA-F]{64}", "64 hexadecimal digits")] | None = None
    """In place of `secret_env`, the key's SHA-256 digest in hexadecimal."""
    expires: Annotated[str, AfterValidator(_expiry)] | None = None
    """A day such as `2027-06-30`, which lasts to its end in UTC, or a time such as
    `2027-06-30T17:00Z`. The status warns 14 days ahead."""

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
# Anyone can have an account with these, and get a token for an audience of their choice.
_PUBLIC_ISSUERS = (
    "https://accounts.google.com",
    "accounts.google.com",
    "https://token.actions.githubusercontent.com",
    "https://gitlab.com",
)


class Jwt(Rights):
    issuer: Annotated[str, _matching(r"[!-~]{1,512}", "the tokens' iss claim, without spaces")]
    """The exact `iss` claim of the JWTs."""
    audience: _OneOrMore
    """One value or a list. The `aud` claim must have one of them."""
    jwks: Annotated[Text, AfterValidator(_url_or_file)] | None = None
    """The URL or file of the issuer's public keys. By default, OIDC discovery finds them."""
    name_claim: Text = "sub"
    """The claim that names the caller."""
    require: dict[Text, _OneOrMore] = {}
    """Claims that must have, or contain, all the given values. A name may be a path such as
    `realm_access.roles`. `scope` and `scp` are split at spaces."""
    cookie: Name | None = None
    """Also read the JWT from this cookie."""
    allow_id_tokens: bool = False
    """Also accept JWTs that are marked as ID tokens."""
    allow_http: bool = False
    """Fetch keys over plain HTTP beyond loopback. Use it only where a service mesh encrypts that
    hop."""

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

    @property
    def refusal(self) -> str | None:
        """Why this entry admits nobody, if it would otherwise admit the whole world."""
        if self.issuer in _PUBLIC_ISSUERS and not self.require:
            return (
                f"Anyone can get a token of {self.issuer} for any audience, so a jwt entry for it "
                "admits nobody without `require`."
            )
        return None

    def check_source(self, source: str) -> None:
        """Whoever is on the path to a plain HTTP URL can replace the keys, and forge any token."""
        if is_remote_http(source) and not self.allow_http:
            raise ValueError(
                "they would come over plain HTTP, where anyone on the path can replace them; give "
                "jwks an https:// URL or a file, or set allow_http if a mesh encrypts that hop"
            )


# Applications, and the file as a whole

_Host = Annotated[
    str,
    _matching(r"[\w-]+(\.[\w-]+)*\.?", "a name such as api.example.com, with no scheme, port or *"),
    AfterValidator(lambda name: name.lower().removesuffix(".")),
]


class Cors(Section):
    origins: list[Origin]
    """Origins such as `https://app.example.com`, or `"*"`."""
    methods: list[NameOrStar] = ["*"]
    """Methods that a preflight may ask for."""
    headers: list[NameOrStar] = ["*"]
    """Request headers that a preflight may ask for."""
    expose_headers: list[NameOrStar] = ["retry-after", "x-request-id"]
    """Response headers that a page may read."""
    credentials: bool = False
    """Allow cookies. This needs named origins."""
    max_age: Duration = 600
    """How long browsers keep a preflight's answer."""

    @model_validator(mode="after")
    def _check(self) -> "Cors":
        if self.credentials and "*" in self.origins:
            raise ValueError("credentials needs named origins, not *")
        return self


class Sticky(Section):
    header: Name | None = None
    """The header in which the application issues a session's id, and clients send it back."""
    cookie: Name | None = None
    """In place of `header`, the name of a cookie that the gateway sets."""

    @model_validator(mode="after")
    def _check(self) -> "Sticky":
        if bool(self.header) == bool(self.cookie):
            raise ValueError("give either header or cookie")
        return self


class App(Section):
    auth: Literal["none", "required"] | None = None
    """Whether a request needs a credential. The default is `required` if the file has `keys` or
    `jwt`."""
    keep_token: bool | None = None
    """Whether the application and its plug-ins get the caller's JWT. By default they do only with
    `auth: none`."""
    via: Literal["link", "proxy"] = "link"
    """`proxy` puts the application on the fallback."""
    timeout: OrOff[Duration] = None
    """The time for a whole request or stream. By default, and with `off`, the cluster's applies."""
    max_body: Size = 2 * GIB
    """The size of an HTTP request's body. A larger one gets 413."""
    balance: Literal["least-load", "round-robin", "session", "prefix"] | None = None
    """How a replica is chosen. The default follows the deployment's request router."""
    max_per_replica: OrOff[Count] = None
    """A limit on each replica's open requests, below its `max_ongoing_requests`."""
    openai: Literal["auto", "gateway", "ingress"] = "auto"
    """Who serves the model routes. `auto` means the gateway, unless the ingress is customised."""
    sticky: OrOff[Sticky] = None
    """Keeps each session with its replica."""
    compress: bool = False
    """Compress responses, and decode compressed requests."""
    cors: OrOff[Cors] = None
    """A CORS policy that replaces the application's own. With `off`, the application keeps its own,
    and the model routes stay open to every origin."""
    split: dict[str, Percent] = {}
    """Percentages of its requests, by the application that answers them. They add up to 100."""
    split_header: Name | None = None
    """A request header that names one of the split's applications, even one with 0%."""
    mirror: dict[str, Percent] = {}
    """Percentages of its requests, by the application that gets a copy."""
    hosts: list[_Host] = []
    """Host names under which the application is also served at `/`."""
    allow: OrOff[Annotated[list[Network], Field(min_length=1)]] = None
    """The only addresses and networks that may use it."""
    per_address: OrOff[PerAddress] = None
    """A rate limit for each client address."""
    forward_auth: OrOff[ForwardAuth] = None
    """A service that admits or refuses each request."""
    filters: list[PluginUse] = []
    """Plug-ins, in the order in which they run."""

    @model_validator(mode="after")
    def _check(self) -> "App":
        if self.split_header and not self.split:
            raise ValueError("split_header needs a split")
        if self.sticky and self.via == "proxy":
            raise ValueError("sticky needs the link, because Serve's proxy chooses the replica")
        return self

    @field_validator("split")
    @classmethod
    def _adds_up(cls, split: dict[str, float]) -> dict[str, float]:
        if split and abs(sum(split.values()) - 100) > 0.011:
            raise ValueError(f"the shares add up to {sum(split.values()):g}, not 100")
        return split


class Tls(Section):
    cert: str
    """The PEM file of the certificate, followed by its chain."""
    key: str
    """The PEM file of its private key, without a password."""
    client_ca: str | None = None
    """Require client certificates from the authorities in this PEM file."""


def _off_as_false(value: Any) -> Any:
    """For `tls`, where `off` differs from leaving it out."""
    return False if _is_off(value) else value


_Off = Annotated[Literal[False], WithJsonSchema({"enum": ["off", False]})]


def _bridge(address: str) -> str:
    host, _ = split(address)
    try:
        host.encode("idna")
    except UnicodeError:
        raise ValueError(f"{host!r} is not a host name") from None
    return address


class RayCluster(Section):
    name: Annotated[str, _matching(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", "a name such as blue")]
    """The cluster's name in the status, metrics and logs."""
    bridges: Annotated[list[Annotated[str, AfterValidator(_bridge)]], Field(min_length=1)]
    """Its bridges as `HOST:PORT`, in order of preference."""
    weight: Annotated[float, Field(ge=0, le=10**6)] = 100
    """Its share of requests, relative to the other clusters."""


class Config(Section):
    """The configuration file of serve-gateway."""

    keys: Annotated[list[Key], Field(max_length=MAX_KEYS)] = []
    """A list of up to 10,000 API keys. An empty list admits nobody, unless `jwt` does."""
    jwt: Annotated[list[Jwt], Field(max_length=32)] = []
    """A list of up to 32 entries that accept an identity provider's JWTs."""
    clusters: Annotated[list[RayCluster], Field(max_length=32)] = []
    """A list of up to 32 Ray clusters, in place of `--bridge`."""
    cluster_header: Name | None = None
    """A request header that names the cluster to use."""
    apps: dict[str, App] = {}
    """Settings by Serve application name."""
    models: list[Model] = []
    """A list of the models that are not discovered from `ray.serve.llm`."""
    llm: Llm = Llm()
    """Settings for all models."""
    trusted_proxies: list[Network] | None = None
    """The addresses and networks whose `X-Forwarded-*` headers are believed."""
    tls: Annotated[Tls | _Off | None, BeforeValidator(_off_as_false)] = None
    """Certificates for the HTTP and gRPC ports. `off` serves plaintext even if Serve has HTTPS."""
    limits: Limits = Limits()
    """Bounds on what clients may cost each worker."""

    @field_validator("keys")
    @classmethod
    def _unique_keys(cls, keys: list[Key]) -> list[Key]:
        _require_unique((key.name for key in keys), "name")
        return keys

    @field_validator("clusters")
    @classmethod
    def _distinct_clusters(cls, clusters: list[RayCluster]) -> list[RayCluster]:
        _require_unique((cluster.name for cluster in clusters), "name")
        _require_unique((bridge for each in clusters for bridge in set(each.bridges)), "bridge")
        if clusters and not any(cluster.weight for cluster in clusters):
            raise ValueError("at least one cluster needs a weight above 0")
        return clusters

    @model_validator(mode="after")
    def _header_has_clusters(self) -> "Config":
        if self.cluster_header and not self.clusters:
            raise ValueError("cluster_header needs clusters")
        return self

    @field_validator("apps")
    @classmethod
    def _no_default_targets(cls, apps: dict[str, App]) -> dict[str, App]:
        if "*" in apps and (apps["*"].split or apps["*"].mirror):
            raise ValueError('split and mirror belong to one application, not to "*"')
        if "*" in apps and apps["*"].hosts:
            raise ValueError('hosts belong to one application, not to "*"')
        _require_unique((host for app in apps.values() for host in set(app.hosts)), "host")
        return apps

    @field_validator("models")
    @classmethod
    def _unique_models(cls, models: list[Model]) -> list[Model]:
        _require_unique((f"{model.app}/{model.id}" for model in models), "application and id")
        return models

    @property
    def has_callers(self) -> bool:
        """Then every application needs a credential, unless it says otherwise."""
        return bool(self.keys or self.jwt)

    @functools.cached_property
    def limits_callers(self) -> bool:
        """Whether some caller has a limit on its requests."""
        return any(r.requests_per_second or r.max_concurrent for r in (*self.keys, *self.jwt))

    @property
    def has_guards(self) -> bool:
        """Whether some requests are to be kept out."""
        apps = self.apps.values()
        return self.has_callers or any(a.allow or a.forward_auth or a.filters for a in apps)

    def app(self, name: str) -> App:
        """An application's own entry, laid over the one for "*"."""
        defaults, own = self.apps.get("*", _DEFAULT_APP), self.apps.get(name)
        if own is None:
            return defaults
        return defaults.model_copy(update={key: getattr(own, key) for key in own.model_fields_set})

    @functools.cached_property
    def url_apps(self) -> frozenset[str]:
        """The applications that have a model at a URL, and so exist even if no cluster has them."""
        return frozenset(model.app for model in self.models if model.url)

    def named_apps(self) -> set[str]:
        """Those that a cluster is expected to have."""
        names = {*self.apps, *(model.app for model in self.models)}
        names.update(name for rights in (*self.keys, *self.jwt) for name in rights.apps)
        names.update(name for app in self.apps.values() for name in (*app.split, *app.mirror))
        deployed = {model.app for model in self.models if not model.url}
        return names - {"*"} - (self.url_apps - deployed)


_DEFAULT_APP = App()
