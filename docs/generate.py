"""Writes the tables of options.md and configuration.md from the code: `python docs/generate.py`.

A table stands below a comment such as `<!-- generated: Limits -->`, which names a section of
gateway/config/schema.py or a group of options.
The rest of each page is written by hand.

It also cuts the README's chart from the one that `python -m loadtest compare` draws.
"""

import ast
import inspect
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
from PIL import Image
from pydantic.fields import FieldInfo

from gateway import cli
from gateway.config import schema
from gateway.config.settings import ClusterSettings

PAGES = [Path(__file__).with_name(name) for name in ("options.md", "configuration.md")]
README_CHART = Path(__file__).with_name("images") / "fastapi.png"

_FIRST_ROW_PIXELS = 215
_TABLE = re.compile(r"^<!-- generated: (.+) -->\n(?:\n?\|.*\n)*", re.MULTILINE)
_SIZES = ((schema.GIB, "GiB"), (schema.MIB, "MiB"), (schema.KIB, "KiB"), (1, ""))


def _table(titles: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (titles, *rows)]
    head, *body = (f"| {line} |\n" for line in lines)
    return head + "|---" * len(titles) + "|\n" + "".join(body)


def _field_docstrings(section: type) -> dict[str, str]:
    """Python drops the string below a field, so it is read from the source."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    return {
        field.target.id: " ".join(below.value.value.split())
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _field_default(field: FieldInfo) -> str:
    value = field.default
    readers = {getattr(each, "func", None) for each in field.metadata}
    if field.is_required():
        return "required"
    if value in (None, "", [], {}) or isinstance(value, schema.Section):
        return ""
    if schema.seconds in readers:
        return f"`{value}s`"
    if schema._bytes in readers:
        size, unit = next(each for each in _SIZES if value % each[0] == 0)
        return f"`{value // size}{unit}`"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _fields(section: Any) -> Iterator[tuple[str, ...]]:
    """Inherited fields are left to the table of the class that defines them."""
    docstrings = _field_docstrings(section)
    properties = section.model_json_schema()["properties"]
    for attribute in section.__annotations__:
        if attribute not in docstrings:
            raise ValueError(f"{section.__name__}.{attribute} needs a docstring")
        field = section.model_fields[attribute]
        name, meaning = field.alias or attribute, docstrings[attribute]
        if choices := properties[name].get("enum"):
            meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        yield f"`{name}`", _field_default(field), meaning


def _option_groups() -> dict[str, dict[str, click.Option]]:
    """By command, with a group each for those of `serve run` and those that commands share."""
    groups = defaultdict(dict)
    for group, command in cli.commands.commands.items():
        for option in command.params:
            if not isinstance(option, click.Option) or option.hidden:
                continue
            if not option.envvar:
                groups["deploying"][option.name] = option
            elif option.name in ClusterSettings.__dataclass_fields__:
                groups["joining Ray"][option.name] = option
            else:
                groups[group][option.name] = option
    return groups


def _options(options: Iterable[click.Option]) -> Iterator[tuple[str, ...]]:
    for option in options:
        flags = ", ".join(f"`{flag}`" for flag in (*option.opts, *option.secondary_opts))
        if isinstance(option.type, click.Choice):
            flags += f" `{'|'.join(option.type.choices)}`"
        elif option.metavar:
            flags += f" `{option.metavar}`"
        if option.is_flag:
            default = "on" if option.default is True else "off"
        else:
            default = f"`{option.default}`" if isinstance(option.default, str | int) else ""
        yield flags, f"`{option.envvar}`" if option.envvar else "", default, option.help or ""


def _generated(marker: re.Match[str]) -> str:
    if group := _option_groups().get(marker[1]):
        table = _table(("Option", "Variable", "Default", "Meaning"), _options(group.values()))
    else:
        table = _table(("Name", "Default", "Meaning"), _fields(getattr(schema, marker[1])))
    return f"<!-- generated: {marker[1]} -->\n\n{table}"


def updated(page: Path) -> str:
    return _TABLE.sub(_generated, page.read_text())


def readme_chart() -> Image.Image:
    """The first row of panels, which is the one with Serve's default settings."""
    with Image.open(README_CHART.with_name("compare.png")) as chart:
        return chart.crop((0, 0, chart.width, _FIRST_ROW_PIXELS))


if __name__ == "__main__":
    readme_chart().save(README_CHART)
    for page in PAGES:
        page.write_text(updated(page))
