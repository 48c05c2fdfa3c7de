"""The checks that need more than the file's text: variables, other files and plug-ins."""

import hashlib
import os
import ssl
from pathlib import Path

from gateway.base.certificates import server_context
from gateway.config import plugins
from gateway.config.callers import Jwt, Key, is_url
from gateway.config.schema import Config, Tls

Location = tuple[str | int, ...]


class Invalid(Exception):
    def __init__(self, *problems: tuple[Location, str]) -> None:
        self.problems = problems


def resolve(config: Config, folder: Path, in_force: Config | None = None) -> Config:
    """On a reload, a file or plug-in that `in_force` uses already is not checked again, and a key
    whose variable is unset gets no digest. So neither holds up the rest of the configuration.
    """
    keys = [_with_digest(key, index, in_force is None) for index, key in enumerate(config.keys)]
    in_force = in_force or Config()
    owners: dict[str | None, str] = {}
    for index, key in enumerate(keys):
        if key.sha256 and owners.setdefault(key.sha256, key.name) != key.name:
            raise Invalid((("keys", index), f"has the same secret as {owners[key.sha256]}"))
    for name, app in config.apps.items():
        if app.auth == "required" and not config.has_callers:
            raise Invalid((("apps", name, "auth"), "is required, but the file has no keys or jwt"))
    jwt = [_with_key_file(entry, index, folder, in_force) for index, entry in enumerate(config.jwt)]
    tls = _checked_tls(config.tls, folder, in_force) if config.tls else config.tls
    _try_plugins(config, folder, in_force)
    return config.model_copy(update={"keys": keys, "tls": tls} | ({"jwt": jwt} if jwt else {}))


def _with_digest(key: Key, index: int, is_required: bool) -> Key:
    if key.secret_env is None:
        return key.model_copy(update={"sha256": str(key.sha256).lower()})
    secret = os.environ.get(key.secret_env, "").strip()
    if not secret and not is_required:
        return key
    if not secret:
        raise Invalid((("keys", index, "secret_env"), "names a variable that is unset or empty"))
    return key.model_copy(update={"sha256": hashlib.sha256(os.fsencode(secret)).hexdigest()})


def _absolute(folder: Path, name: str) -> str:
    return str((folder / name).absolute())


def _require_readable(file: str, at: Location) -> None:
    # A pipe or a device could be read for ever.
    if not (os.path.isfile(file) and os.access(file, os.R_OK)):
        raise Invalid((at, f"cannot read {file}"))


def _with_key_file(entry: Jwt, index: int, folder: Path, in_force: Config) -> Jwt:
    if entry.jwks is None or is_url(entry.jwks):
        return entry
    from gateway.config import key_sets

    at = ("jwt", index, "jwks")
    file = _absolute(folder, entry.jwks)
    if all(each.jwks != file for each in in_force.jwt):
        _require_readable(file, at)
        try:
            key_sets.parse(key_sets.read(file))
        except (OSError, ValueError) as error:
            raise Invalid((at, f"cannot use {file}: {error}")) from None
    return entry.model_copy(update={"jwks": file})


def _checked_tls(tls: Tls, folder: Path, in_force: Config) -> Tls:
    paths = {name: _absolute(folder, file) for name, file in tls if file is not None}
    if (tls := Tls(**paths)) == in_force.tls:
        return tls
    for name, file in paths.items():
        _require_readable(file, ("tls", name))
    try:
        server_context(tls.cert, tls.key, tls.client_ca)
    except (ssl.SSLError, OSError) as error:
        problem = f"needs a PEM certificate and its key, without a password ({error})"
        raise Invalid((("tls",), problem)) from None
    return tls


def _try_plugins(config: Config, folder: Path, in_force: Config) -> None:
    loaded = [entry for app in in_force.apps.values() for entry in app.filters]
    found = [
        (("apps", name, "filters", index), (entry.use, entry.options))
        for name, app in config.apps.items()
        for index, entry in enumerate(app.filters)
        if entry not in loaded
    ]
    if found and (problem := plugins.first_problem([entry for _, entry in found], folder)):
        at, (use, _) = found[problem[0]]
        raise Invalid((at, f"cannot load {use}: {problem[1]}"))
