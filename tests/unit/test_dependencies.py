"""The gateway declares what it imports, and upgrades nothing that Serve works with."""

import ast
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.process import ROOT

tomllib = pytest.importorskip("tomllib")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# Those of a Ray 2.44.1 from its own time. Serve up to 2.55 fails with the newest of each.
HELD = {"protobuf": "3.20.3", "grpcio": "1.66.2", "fastapi": "0.115.0", "starlette": "0.38.6"}


def applicable(texts):
    requirements = map(Requirement, texts or ())
    return [r for r in requirements if r.marker is None or r.marker.evaluate({"extra": ""})]


def test_no_dependency_upgrades_what_an_older_serve_needs():
    ours = PROJECT["dependencies"]
    pending, seen = [("serve-gateway", r) for r in applicable(ours)], {"ray"}
    while pending:
        parent, requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if name in HELD:
            # Another package's next release could ask for a newer one, so only we may name it.
            assert parent == "serve-gateway", f"{parent} requires {requirement}"
            assert HELD[name] in requirement.specifier
        elif name not in seen:
            seen.add(name)
            pending += [(name, r) for r in applicable(metadata.requires(name))]
    assert "multidict" in seen  # aiohttp's, so the walk went beyond our own list


def imported_modules():
    for path in (ROOT / "gateway").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                yield node.module


def test_every_imported_package_is_declared():
    texts = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["otel"]
    declared = {canonicalize_name(Requirement(text).name) for text in texts}
    providers = metadata.packages_distributions()
    # A replica uses numpy only if the application has installed it.
    exempt = {*sys.stdlib_module_names, "gateway", "numpy"}
    exempt.add("compression")  # It is in the standard library from Python 3.14 on.
    imported = {module.partition(".")[0] for module in imported_modules()} - exempt
    undeclared = [
        name
        for name in sorted(imported)
        if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))
    ]
    assert "aiohttp" in imported and not undeclared
