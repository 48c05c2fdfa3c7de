"""What the file may hold. docs/configuration.md explains each name."""

import functools
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from gateway.base.rates import MAX_KEYS
from gateway.config.callers import Jwt, Key
from gateway.config.guards import ForwardAuth, PerAddress, PluginUse
from gateway.config.limits import Limits
from gateway.config.models import Llm, Model
from gateway.config.section import (
    Name,
    Network,
    Origin,
    OrOff,
    Section,
    Token,
    is_off,
    matching,
    require_unique,
)
from gateway.config.units import GIB, Duration, Percent, Size

_Host = Annotated[
    str,
    matching(r"[\w-]+(\.[\w-]+)*\.?", "a name such as api.example.com, with no scheme, port or *"),
    AfterValidator(lambda name: name.lower().removesuffix(".")),
]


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
    keep_token: bool | None = None
    via: Literal["link", "proxy"] = "link"
    timeout: Duration | None = None
    max_body: Size = 2 * GIB
    balance: Literal["least-load", "round-robin", "session", "prefix"] | None = None
    openai: Literal["auto", "gateway", "ingress"] = "auto"
    cors: Cors | None = None
    split: dict[str, Percent] = {}
    split_header: Name | None = None
    mirror: dict[str, Percent] = {}
    hosts: list[_Host] = []
    allow: OrOff[Annotated[list[Network], Field(min_length=1)]] = None
    per_address: OrOff[PerAddress] = None
    forward_auth: OrOff[ForwardAuth] = None
    filters: list[PluginUse] = []

    @model_validator(mode="after")
    def _check(self) -> "App":
        if self.split_header and not self.split:
            raise ValueError("split_header needs a split")
        return self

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
    return False if is_off(value) else value


_Off = Annotated[Literal[False], WithJsonSchema({"enum": ["off", False]})]


class Config(Section):
    """The configuration file of serve-gateway."""

    keys: Annotated[list[Key], Field(max_length=MAX_KEYS)] = []
    jwt: Annotated[list[Jwt], Field(max_length=32)] = []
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
        if "*" in apps and apps["*"].hosts:
            raise ValueError('hosts belong to one application, not to "*"')
        require_unique((host for app in apps.values() for host in set(app.hosts)), "host")
        return apps

    @field_validator("models")
    @classmethod
    def _unique_models(cls, models: list[Model]) -> list[Model]:
        require_unique((f"{model.app}/{model.id}" for model in models), "application and id")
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

    def named_apps(self) -> set[str]:
        names = {*self.apps, *(model.app for model in self.models)}
        names.update(name for rights in (*self.keys, *self.jwt) for name in rights.apps)
        names.update(name for app in self.apps.values() for name in (*app.split, *app.mirror))
        return names - {"*"}


_DEFAULT_APP = App()
