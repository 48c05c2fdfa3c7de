"""Installing the gateway must leave the packages that Serve works with as they are."""

from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.process import ROOT

tomllib = pytest.importorskip("tomllib")

# Those of a Ray 2.44.1 from its own time. Serve up to 2.55 fails with the newest of each.
HELD = {"protobuf": "3.20.3", "grpcio": "1.66.2", "fastapi": "0.115.0", "starlette": "0.38.6"}


def applicable(texts):
    requirements = map(Requirement, texts or ())
    return [r for r in requirements if r.marker is None or r.marker.evaluate({"extra": ""})]


def test_no_dependency_upgrades_what_an_older_serve_needs():
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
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
