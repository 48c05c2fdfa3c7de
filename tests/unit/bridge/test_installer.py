import ast
import inspect
import subprocess
import sys
from importlib.util import resolve_name

import msgpack
import pytest

from gateway.bridge.installer import Installer, agent_package
from gateway.config.settings import ClusterSettings
from gateway.ray_compat import version
from gateway.ray_compat.driver import in_actors

# Runs where the gateway cannot be imported, as in a replica.
IMPORT_EVERYTHING = """
import importlib, sys, msgpack
code, package, sources = msgpack.unpackb(sys.stdin.buffer.read())
sys.modules["gateway"] = None
scope = {}
exec(code, scope)
scope["install_agent"](None, package, sources, {})
importlib.import_module(package + ".agent.install")
importlib.import_module(package + ".routing.balancers")
"""


def test_the_shipped_sources_load_by_themselves_with_their_subpackages():
    package, sources = agent_package()
    given = msgpack.packb((inspect.getsource(in_actors), package, sources))
    subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], input=given, check=True, timeout=120)


def test_exactly_the_modules_that_a_replica_can_import_are_shipped():
    package, sources = agent_package()
    reached = set()

    def visit(name):
        if name in reached or not name:
            return
        reached.add(name)
        parent = name.rpartition(".")[0]
        visit(parent)
        is_package = any(other.startswith(f"{name}.") for other in sources)
        for node in ast.walk(ast.parse(sources[name])):
            if isinstance(node, ast.ImportFrom) and node.level:
                relative = "." * node.level + (node.module or "")
                visit(module := resolve_name(relative, name if is_package else parent))
                for member in sources.keys() & {f"{module}.{each.name}" for each in node.names}:
                    visit(member)

    visit(f"{package}.agent.install")
    visit(f"{package}.agent.meter")
    assert sources.keys() == reached


@pytest.mark.parametrize(
    ("option", "release", "mode"),
    [
        (ClusterSettings.link_handles, "2.61.0", "auto"),
        (("auto",), "2.54.1", "off"),
        (("off",), "2.61.0", "off"),
        (("all",), "2.54.1", "all"),
        (("other", "shop"), "2.61.0", "all"),
        (("other",), "2.61.0", "off"),
    ],
)
def test_what_link_handles_means_for_a_replica(monkeypatch, option, release, mode):
    monkeypatch.setattr(version, "installed", lambda: release)
    installer = Installer(ClusterSettings(link_handles=option), ["secret"], print)
    assert installer._handle_mode(("shop", "Ranker")) == mode
