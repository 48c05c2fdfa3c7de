"""What the file may hold. docs/configuration.md explains each name."""

import hashlib
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from gateway.base.rates import MAX_KEYS
from gateway.config.limits import Limits
from gateway.config.models import Llm, Model
from gateway.config.section import (
    Count,
    Network,
    Origin,
    Rate,
    Section,
    Token,
    matching,
    require_unique,
)
from gateway.config.units import GIB, Duration, Percent, Size


class Key(Section):
    name: Annotated[str, matching(r"[!-~]([ -~]*[!-~])?", "printable ASCII, to fit a header")]
    secret_env: Annotated[str, matching(r"[A-Za-z_]\w*", "a variable's name")] | None = None
    sha256: Annotated[str, matching(r"[0-9a-fA-F]{64}", "64 hexadecimal digits")] | None = None
    apps: list[str] = ["*"]
    models: list[str] = ["*"]
    requests_per_second: Rate | None = None
    burst: Count | None = None
    tokens_per_minute: Rate | None = None
    max_concurrent: Count | None = None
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
    origins: list[Origin]
    methods: list[Token] = ["*"]
    headers: list[Token] = ["*"]
    expose_headers: list[Token] = ["retry-after", "x-request-id"]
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


class Tls(Section):
    cert: str
    key: str
    client_ca: str | None = None


def _off(value: Any) -> Any:
    return False if isinstance(value, str) and value.lower() in ("off", "false", "no") else value


_Off = Annotated[Literal[False], WithJsonSchema({"enum": ["off", False]})]


class Config(Section):
    """The configuration file of serve-gateway."""

    keys: Annotated[list[Key], Field(max_length=MAX_KEYS)] = []
    apps: dict[str, App] = {}
    models: list[Model] = []
    llm: Llm = Llm()
    trusted_proxies: list[Network] | None = None
    tls: Annotated[Tls | _Off | None, BeforeValidator(_off)] = None
    limits: Limits = Limits()

    @field_validator("keys")
    @classmethod
    def _unique_keys(cls, keys: list[Key]) -> list[Key]:
        require_unique((key.name for key in keys), "name")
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
        require_unique((f"{model.app}/{model.id}" for model in models), "application and id")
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
