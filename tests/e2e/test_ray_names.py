"""Fails, and names it, when a private name that gateway/cluster uses has moved in this Ray.

The names are read from the source, so there is no list to keep up to date.
"""

import ast
import re
from pathlib import Path

import pytest
import ray

from tests.support.process import ROOT

pytestmark = pytest.mark.smoke

SOURCES = [p for d in ("agent", "bridge") for p in (ROOT / "gateway" / d).rglob("*.py")]
TREES = [ast.parse(path.read_text()) for path in SOURCES]
# These import only beside vLLM, and `make test-llm` runs them.
NEEDS_VLLM = ("ray.llm", "ray.serve.llm")


def dotted_names(tree):
    """Such as "self.replica._semaphore.locked"."""
    names = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {name for name in names if re.fullmatch(r"[\w.]+", name)}


def attributes_of(*variables):
    """What the source reads from anything that has one of these names."""
    pattern = re.compile(rf"(?:^|\.)(?:{'|'.join(variables)})\.(.+)")
    matches = (pattern.search(name) for tree in TREES for name in dotted_names(tree))
    found = {match[1] for match in matches if match}
    assert found
    return found


def missing(owner, names):
    absent = []
    for name in sorted(names):
        try:
            value = owner
            for part in name.split("."):
                # What an unset option would have cannot be looked at.
                value = None if value is None else getattr(value, part)
        except AttributeError:
            absent.append(name)
    return absent


def test_imported_names_exist():
    absent, checked = [], 0
    for tree in TREES:
        for node in ast.walk(tree):
            module = node.module or "" if isinstance(node, ast.ImportFrom) else ""
            if module.partition(".")[0] != "ray" or module.startswith(NEEDS_VLLM):
                continue
            for alias in node.names:
                local = f"{alias.asname or alias.name}."
                uses = [name for name in dotted_names(tree) if name.startswith(local)]
                names = [alias.name, *(f"{alias.name}.{use.removeprefix(local)}" for use in uses)]
                found = __import__(module, fromlist=[alias.name])
                absent += [f"{module}.{name}" for name in missing(found, names)]
                checked += len(names)
    assert checked > 20
    assert absent == []


def test_the_replica_has_what_the_agent_uses(cluster):
    from gateway.agent.host import REQUIRED_NAMES

    names = {
        *REQUIRED_NAMES,
        *attributes_of("replica", "_replica"),
        *(f"_user_callable_wrapper.{name}" for name in attributes_of("wrapper")),
        *(f"_metrics_manager.{name}" for name in attributes_of("metrics")),
    }
    (replica,) = cluster.replicas("probe")
    assert cluster.in_replica(replica, lambda actor: missing(actor._replica_impl, names)) == []


def test_the_controller_has_what_the_bridge_uses(cluster):
    calls = {name.removesuffix(".remote") for name in attributes_of("controller")}
    names = {name for name in calls if name != "__ray_call__"}
    assert cluster.in_controller(missing, names) == []


def test_every_other_private_attribute_is_still_in_rays_source():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    attributes = [n for tree in TREES for n in ast.walk(tree) if isinstance(n, ast.Attribute)]
    ours = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    used = {node.attr for node in attributes if is_private(node.attr)} - ours
    used -= {"_exit", "_get_running_loop", "_method_handlers"}  # of os, asyncio and grpcio
    if ray.__version__.startswith("2.55."):
        used.discard("_get_connector_backend")  # the agent looks before it uses this one
    root = Path(ray.__file__).parent
    files = [*root.glob("serve/*.py"), *root.glob("serve/_private/*.py")]
    files += root.glob("llm/_internal/serve/**/*.py")
    words = set(re.findall(r"\w+", "\n".join(path.read_text() for path in files)))
    assert used
    assert used - words == set()
