"""What the file may hold. docs/configuration.md explains each name."""

import hashlib
import ipaddress
import re
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from gateway.base.rates import MAX_KEYS
from gateway.config.units import Duration, Percent, Size

KIB, MIB, GIB = 2**10, 2**20, 2**30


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
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} entries have the {what} {name!r}")


_Token = Annotated[str, _matching(r"[\w!#$%&'*+.^`|~-]+", "a header or method name, or *")]
_Origin = Annotated[
    str, _matching(r"\*|[a-z][\w+.-]*://[^/\s*]+", "* or an origin such as https://app.example.com")
]
_Rate = Annotated[float, Field(gt=0, le=10**12)]
_Count = Annotated[int, Field(gt=0, le=10**12)]
_Network = Annotated[IPvAnyNetwork, BeforeValidator(_network), WithJsonSchema({"type": "string"})]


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


class Key(Section):
    name: Annotated[str, _matching(r"[!-~]([ -~]*[!-~])?", "printable ASCII, to fit a header")]
    secret_env: Annotated[str, _matching(r"[A-Za-z_]\w*", "a variable's name")] | None = None
    sha256: Annotated[str, _matching(r"[0-9a-fA-F]{64}", "64 hexadecimal digits")] | None = None
    apps: list[str] = ["*"]
    requests_per_second: _Rate | None = None
    burst: _Count | None = None
    tokens_per_minute: _Rate | None = None
    priority: Literal["high", "normal", "low"] = "normal"

    @model_validator(mode="after")
    def _check(self) -> "Key":
        if (self.secret_env is None) == (self.sha256 is None):
            raise ValueError("give exactly one of secret_env and sha256")
        if str(self.sha256).lower() == hashlib.sha256(b"").hexdigest():
            raise ValueError("sha256 is the digest of an empty key")
        if self.burst is not None and self.requests_per_second is None:
            raise ValueError("burst needs requests_per_second")
        return self

    def limit_names(self) -> list[str]:
        """The names under which gateways share this key's limits."""
        rates = {"requests": self.requests_per_second, "tokens": self.tokens_per_minute}
        return [f"{kind} {self.name}" for kind, rate in rates.items() if rate]


class Cors(Section):
    origins: list[_Origin]
    methods: list[_Token] = ["*"]
    headers: list[_Token] = ["*"]
    expose_headers: list[_Token] = ["retry-after", "x-request-id"]
    credentials: bool = False
    max_age: Duration = 600

    @model_validator(mode="after")
    def _check(self) -> "Cors":
        if self.credentials and "*" in self.origins:
            raise ValueError("credentials needs named origins, not *")
        return self


class App(Section):
    auth: Literal["none", "required"] | None = None
    via: Literal["link", "proxy"] = "link"
    timeout: Duration | None = None
    max_body: Size = 2 * GIB
    balance: Literal["least-load", "round-robin", "session", "prefix"] | None = None
    openai: Literal["auto", "gateway", "ingress"] = "auto"
    cors: Cors | None = None
    split: dict[str, Percent] = {}
    mirror: dict[str, Percent] = {}

    @field_validator("split")
    @classmethod
    def _adds_up(cls, split: dict[str, float]) -> dict[str, float]:
        if split and abs(sum(split.values()) - 100) > 0.011:
            raise ValueError(f"the shares add up to {sum(split.values()):g}, not 100")
        return split


class Model(Section):
    id: str
    app: str
    server: str | None = None
    prefill: str | None = None
    decode: str | None = None

    @model_validator(mode="after")
    def _check(self) -> "Model":
        given = (bool(self.server), bool(self.prefill), bool(self.decode))
        if given not in ((True, False, False), (False, True, True)):
            raise ValueError("give either server, or both prefill and decode")
        return self


class Tls(Section):
    cert: str
    key: str
    client_ca: str | None = None


class Limits(Section):
    # A request's head must fit in one link frame.
    max_header_bytes: Annotated[Size, Field(le=MIB)] = 64 * KIB
    max_header_fields: Annotated[int, Field(gt=0, le=10_000)] = 200
    header_timeout: Duration = 30
    keep_alive: Duration | None = None
    stall_timeout: Duration = 60
    min_bytes_per_second: Size = 256
    max_connections: _Count | None = None
    max_queued: _Count = 2048
    max_queued_bytes: Size = 256 * MIB
    queue_timeout: Duration = 60
    response_buffer: Size = 4 * MIB
    total_response_buffer: Size = 256 * MIB
    max_websocket_message: Size = 16 * MIB
    max_grpc_message: Annotated[Size, Field(lt=2 * GIB)] = 256 * MIB
    grpc_connection_age: Annotated[Duration, Field(le=20 * 86400)] = 300


def _off(value: Any) -> Any:
    return False if isinstance(value, str) and value.lower() in ("off", "false", "no") else value


_Off = Annotated[Literal[False], WithJsonSchema({"enum": ["off", False]})]


class Config(Section):
    """The configuration file of serve-gateway."""

    keys: Annotated[list[Key], Field(max_length=MAX_KEYS)] = []
    apps: dict[str, App] = {}
    models: list[Model] = []
    trusted_proxies: list[_Network] | None = None
    tls: Annotated[Tls | _Off | None, BeforeValidator(_off)] = None
    limits: Limits = Limits()

    @field_validator("keys")
    @classmethod
    def _unique_keys(cls, keys: list[Key]) -> list[Key]:
        _require_unique((key.name for key in keys), "name")
        return keys

    @field_validator("apps")
    @classmethod
    def _no_default_targets(cls, apps: dict[str, App]) -> dict[str, App]:
        if "*" in apps and (apps["*"].split or apps["*"].mirror):
            raise ValueError('split and mirror belong to one application, not to "*"')
        return apps

    @field_validator("models")
    @classmethod
    def _unique_models(cls, models: list[Model]) -> list[Model]:
        _require_unique((f"{model.app}/{model.id}" for model in models), "application and id")
        return models

    def app(self, name: str) -> App:
        """An application's own entry, laid over the one for "*"."""
        defaults, own = self.apps.get("*", _DEFAULT_APP), self.apps.get(name)
        if own is None:
            return defaults
        return defaults.model_copy(update={key: getattr(own, key) for key in own.model_fields_set})

    def named_apps(self) -> set[str]:
        names = {*self.apps, *(model.app for model in self.models)}
        names.update(name for key in self.keys for name in key.apps)
        names.update(name for app in self.apps.values() for name in (*app.split, *app.mirror))
        return names - {"*"}


_DEFAULT_APP = App()
