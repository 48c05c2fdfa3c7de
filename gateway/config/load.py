"""Reads and checks the configuration file. Each problem is reported with its line.

The YAML is first turned into plain data, noting the line of each value. The schema then checks that
data. Last come the checks that look outside the file.
"""

import copy
import difflib
import hashlib
import json
import os
import re
import ssl
import sys
import threading
import typing
import unicodedata
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgpack
import yaml
from pydantic import BaseModel, ValidationError
from yaml.reader import Reader

from gateway.base.certificates import server_context
from gateway.base.errors import UserError
from gateway.config.changes import UNKNOWN_KEY
from gateway.config.schema import Config, Jwt, Key, PluginUse, Tls, is_url
from gateway.plugin import create_plugin

_MAX_DEPTH = 16
# YAML references can multiply a few lines into more than memory holds.
_MAX_VALUES = 300_000
# The whole configuration goes to each worker in one message.
_MAX_BYTES = 16_000_000
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")
_NOTHING = ("", "~", "null", "Null", "NULL")
# What word processors and web pages put in place of spaces and quotes. YAML would take them as
# part of a name, and the rule would silently apply to nothing.
_LOOK_ALIKES = re.compile("[\u00a0\u2007\u200b\u2018\u2019\u201c\u201d\u202f\ufeff]")
# YAML's line ends. `str.splitlines` also splits at control characters, which we must report.
_LINE_END = re.compile("\r\n?|[\n\x85\u2028\u2029]")
_COMMENT = re.compile(r"(^|\s)#.*")
_PLUGIN_SECONDS = 30.0
# These replace pydantic's messages, by its type of error.
_PLAIN_MESSAGES = {
    "model_type": "must be a mapping of `name: value` lines",
    "dict_type": "must be a mapping of `name: value` lines",
    "list_type": "must be a list, such as [a, b]",
    "too_short": "is empty; give a value, or remove the line",
    "string_too_short": "is empty; give a value, or remove the line",
    "missing": "is missing",
}

# The names and indexes that lead to a value in the file.
Location = tuple[str | int, ...]


class Invalid(Exception):
    def __init__(self, *problems: tuple[Location, str]) -> None:
        self.problems = problems


def load(path: str | Path, data: bytes | None = None, in_force: Config | None = None) -> Config:
    """The file's settings, with secrets replaced by digests and file names made absolute.

    `data` is the file's content, if that has been read. A reload passes the configuration that is
    `in_force`. Files and plug-ins that it uses are then not checked again, and a key whose variable
    is unset gets no digest, so that neither holds up the rest of the file.
    """
    path = Path(path)
    data = read_bytes(path) if data is None else data
    lines: dict[Location, int] = {}
    try:
        # Scalars stay text until the schema says what they are, so `no` can be a name.
        document = _plain(_compose(path, data), (), lines)
        config = _resolve(_validate(document), path.parent, in_force)
        if len(msgpack.packb(to_plain(config))) > _MAX_BYTES:
            raise Invalid(((), f"holds over {_MAX_BYTES} bytes of settings"))
        return config
    except OSError as error:
        raise UserError(f"Cannot check {path}: {error}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}:{line}: this is not valid YAML: {_cause(error)}.") from None
    except RecursionError:
        raise UserError(f"{path}: the file is nested too deeply.") from None
    except Invalid as invalid:
        messages = (_describe(path, lines, *problem) for problem in invalid.problems)
        raise UserError("\n".join(messages)) from None


def read_bytes(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def read_document(path: str, data: bytes) -> Any:
    """The file as plain data that no schema has checked, or None if it cannot be parsed."""
    try:
        return _plain(_compose(Path(path), data), (), {}, is_strict=False)
    except (UserError, Invalid, yaml.YAMLError, RecursionError):
        return None


def to_plain(config: Config) -> dict[str, Any]:
    """A loaded configuration as data that `Config.model_validate` takes back."""
    plain = config.model_dump(mode="json", exclude_unset=True, by_alias=True)
    for key in plain.get("keys", ()):
        key.pop("secret_env", None)
    return plain


# Parsing


def _compose(path: Path, data: bytes) -> yaml.Node:
    loader = yaml.BaseLoader(_text(path, data))
    try:
        root = loader.get_single_node()
    except (ValueError, OverflowError):
        raise UserError(f"{path}:{loader.line + 1}: this escape is no character.") from None
    if root is None or (isinstance(root, yaml.ScalarNode) and root.value in _NOTHING):
        # A failed export leaves an empty file, and applying that would remove every guard.
        raise UserError(f"{path}: the file is empty or all comments; for no settings, write {{}}.")
    return root


def _text(path: Path, data: bytes) -> str:
    encoding = "utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text; save it as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path}: this is not UTF-8 text; save it as UTF-8.")
    for number, line_text in enumerate(_LINE_END.split(text), start=1):
        found = Reader.NON_PRINTABLE.search(line_text)
        if found := found or _LOOK_ALIKES.search(_COMMENT.sub("", line_text)):
            name = unicodedata.name(found[0], "control character").lower()
            raise UserError(
                f"{path}:{number}: column {found.start() + 1} has a {name} "
                f"(U+{ord(found[0]):04X}); remove it, or type the plain character."
            )
    return text if text.strip() else ""


def _cause(error: yaml.MarkedYAMLError) -> str:
    if "'\\t'" in str(error.problem):
        return "it has a tab; use spaces"
    if "'`'" in str(error.problem):
        return "it has a backtick; remove any Markdown code fence"
    if "alias" in f"{error.context} {error.problem}":
        return 'a * starts a reference to an earlier &anchor; for every application, write "*"'
    return ", ".join(filter(None, (error.context, error.problem)))


def _plain(
    node: yaml.Node, at: Location, lines: dict[Location, int], is_strict: bool = True
) -> Any:
    """Unless `is_strict`, a name may have no value, and a repeated one has a list of them."""
    lines.setdefault(at, node.start_mark.line + 1)
    if len(at) > _MAX_DEPTH:
        raise Invalid((at[:2], "is nested too deeply"))
    if len(lines) > _MAX_VALUES:
        raise Invalid(((), f"has over {_MAX_VALUES} values, counting each use of a reference"))
    if isinstance(node, yaml.ScalarNode):
        if is_strict and node.style is None and node.value in _NOTHING:
            # An emptied `keys:` must not open the gateway unnoticed.
            raise Invalid((at, "has no value; give one, or remove the line"))
        # A plug-in's options have no schema, so unquoted booleans and numbers keep their type.
        if node.style is None and "with" in at[2:] and _JSON_SCALAR.fullmatch(node.value):
            return json.loads(node.value)
        return _scalar(node, at)
    if isinstance(node, yaml.SequenceNode):
        return [
            _plain(item, (*at, index), lines, is_strict) for index, item in enumerate(node.value)
        ]

    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise Invalid((at, "has a list or mapping in place of a name"))
        name = _scalar(key, at)
        if name == "<<":
            shared = _plain(value, (*at, name), lines, is_strict)
            for part in shared if isinstance(shared, list) else [shared]:
                if not isinstance(part, dict):
                    raise Invalid(((*at, name), "must refer to a mapping"))
                merged = part | merged
            continue
        place = (*at, name)
        lines[place] = key.start_mark.line + 1
        if is_strict and name in own:
            raise Invalid((place, "appears twice"))
        plain = _plain(value, place, lines, is_strict)
        own[name] = [own[name], plain] if name in own else plain
    return merged | own


def _scalar(node: yaml.ScalarNode, at: Location) -> str:
    """Refuses escapes for characters that no file name, header or JSON document can hold."""
    if "\0" in node.value:
        raise Invalid((at, "has an escaped NUL; remove it"))
    try:
        # JSON writes an emoji as two escapes, which YAML leaves apart.
        return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16").strip()
    except UnicodeDecodeError:
        raise Invalid((at, "has half of an escaped character; type the character")) from None


# Checking against the schema


def _validate(document: Any) -> Config:
    try:
        return Config.model_validate(document)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(problem) for problem in error.errors())
        raise Invalid(*filter(None, problems)) from None


def _explain(problem: Mapping[str, Any]) -> tuple[Location, str] | None:
    # Pydantic reports each side of `tls`'s union, under a name that is not in the file.
    at = problem["loc"]
    if at[:1] == ("tls",) and len(at) > 1:
        if at[1] != "Tls":
            return None
        at = (at[0], *at[2:])
    if at[:2] == ("llm", "aliases") and len(at) > 3:
        return at[:3], "must be a list of models, or a mapping of models to percentages"
    if problem["type"] == "extra_forbidden":
        valid = _names_at(at[:-1])
        nearest = difflib.get_close_matches(str(at[-1]).lower(), valid, n=1, cutoff=0.5)
        hint = f"did you mean {nearest[0]}?" if nearest else f"use one of {', '.join(valid)}"
        return at, f"is not a known name; {hint}"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return at, _PLAIN_MESSAGES.get(problem["type"], message)


def _names_at(at: Location) -> list[str]:
    """The names that the section at this place may have."""
    section: type[BaseModel] = Config
    parts = iter(at)
    for part in parts:
        annotation = section.model_fields[str(part)].annotation
        if typing.get_origin(annotation) in (list, dict):
            next(parts)  # The entry's index or name is not a field.
        section = next(
            option
            for option in (*typing.get_args(annotation), annotation)
            if isinstance(option, type) and issubclass(option, BaseModel)
        )
    return [field.alias or name for name, field in section.model_fields.items()]


def _describe(path: Path, lines: dict[Location, int], at: Location, message: str) -> str:
    known = next(at[:length] for length in range(len(at), -1, -1) if at[:length] in lines)
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in at)
    return f"{path}:{lines[known]}: {name.lstrip('.') or 'the file'}: {message}"


# The checks that need more than the file's text: variables, other files and plug-ins


def _resolve(config: Config, folder: Path, in_force: Config | None) -> Config:
    if in_force is None:
        _require_variables(config)
        in_force = Config()
    keys = [_with_digest(key) for key in config.keys]
    owners: dict[str | None, str] = {}
    for index, key in enumerate(keys):
        if key.sha256 and owners.setdefault(key.sha256, key.name) != key.name:
            raise Invalid((("keys", index), f"has the same secret as {owners[key.sha256]}"))
    # `keys: []` is what remains when the last key is revoked, so it admits nobody, not everybody.
    if not config.has_callers and {"keys", "jwt"} & config.model_fields_set:
        keys = [UNKNOWN_KEY]
    for name, app in config.apps.items():
        if app.auth == "required" and not (keys or config.jwt):
            raise Invalid((("apps", name, "auth"), "is required, but the file has no keys or jwt"))
    jwt = [_with_key_file(entry, index, folder, in_force) for index, entry in enumerate(config.jwt)]
    tls = _checked_tls(config.tls, folder, in_force) if config.tls else config.tls
    _check_plugins(config, folder, in_force)
    return config.model_copy(update={"keys": keys, "tls": tls} | ({"jwt": jwt} if jwt else {}))


def _secret_in(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _require_variables(config: Config) -> None:
    for section in ("keys", "models"):
        for index, entry in enumerate(getattr(config, section)):
            if entry.secret_env and not _secret_in(entry.secret_env):
                at = (section, index, "secret_env")
                raise Invalid((at, "names a variable that is unset or empty"))


def _with_digest(key: Key) -> Key:
    if key.secret_env is None:
        return key.model_copy(update={"sha256": str(key.sha256).lower()})
    if secret := _secret_in(key.secret_env):
        return key.model_copy(update={"sha256": hashlib.sha256(os.fsencode(secret)).hexdigest()})
    return key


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


def _check_plugins(config: Config, folder: Path, in_force: Config) -> None:
    """Make each new plug-in once, so that one that cannot load never reaches the workers."""
    loaded = [entry for app in in_force.apps.values() for entry in app.filters]
    new = {
        ("apps", name, "filters", index): entry
        for name, app in config.apps.items()
        for index, entry in enumerate(app.filters)
        if entry not in loaded
    }
    new_modules = {entry.use.partition(":")[0] for entry in new.values()} - sys.modules.keys()
    for at, entry in new.items():
        if problem := _problem_of(entry, folder):
            # The next reload must read the corrected code, and not this copy.
            for module in new_modules:
                sys.modules.pop(module, None)
            raise Invalid((at, f"cannot load {entry.use}: {problem}"))


def _problem_of(entry: PluginUse, folder: Path) -> str | None:
    """Uses a thread, so that a constructor that hangs cannot hold up all later reloads."""
    problem: str | None = f"it took over {_PLUGIN_SECONDS:g} s"

    def create() -> None:
        nonlocal problem
        try:
            create_plugin(entry.use, copy.deepcopy(entry.options), str(folder.absolute()))
            problem = None
        except BaseException as error:
            text = " ".join(f"{type(error).__name__}: {error}".split())[:500]
            problem = text.encode(errors="replace").decode()

    thread = threading.Thread(target=create, name="plug-in check", daemon=True)
    thread.start()
    thread.join(_PLUGIN_SECONDS)
    return problem
