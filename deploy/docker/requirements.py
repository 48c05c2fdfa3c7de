"""Prints what the images install: the gateway's dependencies and its otel extra, without Ray."""

import re
from pathlib import Path

import tomllib

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["otel"]:
    if not re.match(r"ray(?![\w.-])", requirement):
        print(requirement)
