"""What the file may hold. docs/configuration.md explains each name."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    PositiveInt,
    field_validator,
    model_validator,
)

from gateway.config.units import Duration, Percent, Size

KIB, MIB, GIB = 2**10, 2**20, 2**30
MAX_KEYS = 10_000


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(value: str) -> str:
        # The value is not repeated: it may be a secret in the wrong place.
        if not re.fullmatch(pattern, value):
            raise ValueError(f"must be {expected}")
        return value

    return AfterValidator(check)


def _require_unique(names: Iterable[str], what: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} entries have the {what} {name!r}")


_Token = Annotated[str, _matching(r"[\w!#$%&'*+.^`|~-]+", "a header or method name, or *")]
_Origin = Annotated[
    str, _matching(r"\*|[a-z][\w+.-]*://[^/\s*]+", "* or an origin such as https://app.example.com")
]
_Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Key(Section):
    name: Annotated[str, _matching(r"[!-~]([ -~]*[!-~])?", "printable ASCII")]
    secret_env: Annotated[str, _matching(r"[A-Za-z_]\w*", "a variable's name")] | None = None
    sha256: Annotated[str, _matching(r"[0-9a-fA-F]{64}", "64 hexadecimal digits")] | None = None
    apps: list[str] = ["*"]
    requests_per_second: _Rate | None = None
    burst: PositiveInt | None = None
    tokens_per_minute: _Rate | None = None
    priority: Literal["high", "normal", "low"] = "normal"

    @model_validator(mode="after")
    def _check(self) -> "Key":
        if (self.secret_env is None) == (self.sha256 is None):
            raise ValueError("give exactly one of secret_env and sha256")
        if self.burst is not None and self.requests_per_second is None:
            raise ValueError("burst needs requests_per_second")
        return self


class Cors(Section):
    origins: list[_Origin]
    methods: list[_Token] = ["*"]
    headers: list[_Token] = ["*"]
    expose_headers: list[_Token] = ["x-request-id"]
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
    max_connections: PositiveInt | None = None
    max_queued: PositiveInt = 2048
    max_queued_bytes: Size = 256 * MIB
    queue_timeout: Duration = 60
    response_buffer: Size = 4 * MIB
    total_response_buffer: Size = 256 * MIB
    max_websocket_message: Size = 16 * MIB
    max_grpc_message: Annotated[Size, Field(lt=2 * GIB)] = 256 * MIB
    grpc_connection_age: Annotated[Duration, Field(le=20 * 86400)] = 300


def _off(value: Any) -> Any:
    return False if isinstance(value, str) and value.lower() in ("off", "false") else value


class Config(Section):
    keys: Annotated[list[Key], Field(max_length=MAX_KEYS)] = []
    apps: dict[str, App] = {}
    models: list[Model] = []
    trusted_proxies: list[IPvAnyNetwork] | None = None
    tls: Annotated[Tls | Literal[False] | None, BeforeValidator(_off)] = None
    limits: Limits = Limits()

    @field_validator("keys")
    @classmethod
    def _unique_keys(cls, keys: list[Key]) -> list[Key]:
        _require_unique((key.name for key in keys), "name")
        return keys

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
