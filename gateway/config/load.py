"""Reads and checks the file. A file with any problem is refused whole."""

import difflib
import hashlib
import os
import re
import ssl
import typing
import unicodedata
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from yaml.reader import Reader

from gateway.base.certificates import server_context
from gateway.base.errors import UserError
from gateway.config.schema import Config, Key, Tls

Location = tuple[str | int, ...]

_MAX_DEPTH = 16
_NOTHING = ("", "~", "null", "Null", "NULL")
# What word processors and web pages put in place of spaces and quotes. YAML would take them as
# part of a name, and the rule would silently apply to nothing.
_LOOK_ALIKES = re.compile("[\u00a0\u2007\u200b\u2018\u2019\u201c\u201d\u202f\ufeff]")
_COMMENT = re.compile(r"(^|\s)#.*")


class _Invalid(Exception):
    def __init__(self, *problems: tuple[Location, str]) -> None:
        self.problems = problems


def load(path: str | Path) -> Config:
    """The file's settings, with secrets replaced by digests and file names made absolute."""
    path = Path(path)
    lines: dict[Location, int] = {}
    try:
        # Scalars stay text until the schema says what they are, so `no` can be a name.
        root = yaml.compose(_text(path), yaml.BaseLoader)
        return _resolve(_validate(_plain(root, (), lines) if root else {}), path.parent)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}:{line}: this is not valid YAML: {_cause(error)}.") from None
    except RecursionError:
        raise UserError(f"{path}: the file is nested too deeply.") from None
    except _Invalid as invalid:
        messages = (_describe(path, lines, *problem) for problem in invalid.problems)
        raise UserError("\n".join(messages)) from None


def _text(path: Path) -> str:
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text; save it as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path}: this is not UTF-8 text; save it as UTF-8.")
    if not text.strip():
        # As a failed export leaves it. Taken as it is, it would open the gateway.
        raise UserError(f"{path}: the file is empty; for no settings, write {{}}.")
    for number, line_text in enumerate(text.splitlines(), start=1):
        found = Reader.NON_PRINTABLE.search(line_text)
        if found := found or _LOOK_ALIKES.search(_COMMENT.sub("", line_text)):
            name = unicodedata.name(found[0], "control character").lower()
            raise UserError(
                f"{path}:{number}: column {found.start() + 1} has a {name} "
                f"(U+{ord(found[0]):04X}); remove it, or type the plain character."
            )
    return text


def _cause(error: yaml.MarkedYAMLError) -> str:
    if "'\\t'" in str(error.problem):
        return "it has a tab; use spaces"
    if "'`'" in str(error.problem):
        return "it has a backtick; remove any Markdown code fence"
    if "alias" in f"{error.context} {error.problem}":
        return 'a * starts a reference to an earlier &anchor; for every application, write "*"'
    return ", ".join(filter(None, (error.context, error.problem)))


def _plain(node: yaml.Node, at: Location, lines: dict[Location, int]) -> Any:
    lines.setdefault(at, node.start_mark.line + 1)
    if len(at) > _MAX_DEPTH:
        raise _Invalid((at[:2], "is nested too deeply"))
    if isinstance(node, yaml.ScalarNode):
        if node.style is None and node.value in _NOTHING:
            # An emptied `keys:` must not open the gateway unnoticed.
            if at:
                raise _Invalid((at, "has no value; give one, or remove the line"))
            return {}
        return node.value.strip()
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, (*at, index), lines) for index, item in enumerate(node.value)]

    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _Invalid((at, "has a list or mapping in place of a name"))
        name = key.value.strip()
        if name == "<<":
            shared = _plain(value, (*at, name), lines)
            for part in shared if isinstance(shared, list) else [shared]:
                if not isinstance(part, dict):
                    raise _Invalid(((*at, name), "must refer to a mapping"))
                merged = part | merged
            continue
        place = (*at, name)
        lines[place] = key.start_mark.line + 1
        if name in own:
            raise _Invalid((place, "appears twice"))
        own[name] = _plain(value, place, lines)
    return merged | own


def _validate(document: Any) -> Config:
    try:
        return Config.model_validate(document)
    except ValidationError as error:
        problems = (_explain(problem) for problem in error.errors())
        raise _Invalid(*filter(None, problems)) from None


def _explain(problem: Mapping[str, Any]) -> tuple[Location, str] | None:
    # Pydantic reports each side of `tls`'s union, under a name that is not in the file.
    at = problem["loc"]
    if at[:1] == ("tls",) and len(at) > 1:
        if at[1] != "Tls":
            return None
        at = (at[0], *at[2:])
    if problem["type"] == "extra_forbidden":
        valid = _names_at(at[:-1])
        nearest = difflib.get_close_matches(str(at[-1]).lower(), valid, n=1, cutoff=0.5)
        hint = f"did you mean {nearest[0]}?" if nearest else f"use one of {', '.join(valid)}"
        return at, f"is not a known name; {hint}"
    if problem["type"] in ("model_type", "dict_type"):
        return at, "must be a mapping of `name: value` lines"
    if problem["type"] == "list_type":
        return at, "must be a list, such as [a, b]"
    if problem["type"] == "missing":
        return at, "is missing"
    return at, problem["msg"].removeprefix("Value error, ").replace("Input should", "must")


def _names_at(at: Location) -> list[str]:
    section: type[BaseModel] = Config
    in_collection = False
    for part in at:
        if in_collection:
            in_collection = False
            continue
        annotation = section.model_fields[str(part)].annotation
        in_collection = typing.get_origin(annotation) in (list, dict)
        section = next(
            option
            for option in (*typing.get_args(annotation), annotation)
            if isinstance(option, type) and issubclass(option, BaseModel)
        )
    return list(section.model_fields)


def _describe(path: Path, lines: dict[Location, int], at: Location, message: str) -> str:
    known = next(at[:length] for length in range(len(at), -1, -1) if at[:length] in lines)
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in at)
    return f"{path}:{lines[known]}: {name.lstrip('.') or 'the file'}: {message}"


def _resolve(config: Config, folder: Path) -> Config:
    keys = [_with_digest(key, index) for index, key in enumerate(config.keys)]
    owners: dict[str | None, str] = {}
    for index, key in enumerate(keys):
        if owners.setdefault(key.sha256, key.name) != key.name:
            raise _Invalid((("keys", index), f"has the same secret as {owners[key.sha256]}"))
    for name, app in config.apps.items():
        if app.auth == "required" and not keys:
            raise _Invalid((("apps", name, "auth"), "is required, but the file has no keys"))
    tls = _checked_tls(config.tls, folder) if config.tls else config.tls
    return config.model_copy(update={"keys": keys, "tls": tls})


def _with_digest(key: Key, index: int) -> Key:
    if key.secret_env is None:
        return key.model_copy(update={"sha256": str(key.sha256).lower()})
    secret = os.environ.get(key.secret_env, "").strip()
    if not secret:
        raise _Invalid((("keys", index, "secret_env"), "names a variable that is unset or empty"))
    return key.model_copy(update={"sha256": hashlib.sha256(os.fsencode(secret)).hexdigest()})


def _checked_tls(tls: Tls, folder: Path) -> Tls:
    files = {name: str((folder / file).absolute()) for name, file in tls if file}
    for name, file in files.items():
        if not os.access(file, os.R_OK):
            raise _Invalid((("tls", name), f"cannot read {file}"))
    tls = Tls(**files)
    try:
        server_context(tls.cert, tls.key, tls.client_ca)
    except (ssl.SSLError, OSError) as error:
        problem = f"needs a PEM certificate and its key, without a password ({error})"
        raise _Invalid((("tls",), problem)) from None
    return tls


def to_plain(config: Config) -> dict[str, Any]:
    """A loaded configuration as data that `Config.model_validate` takes back."""
    plain = config.model_dump(mode="json", exclude_unset=True)
    for key in plain.get("keys", ()):
        key.pop("secret_env", None)
    return plain
