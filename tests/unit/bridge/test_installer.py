import subprocess
import sys

import msgpack

from gateway.bridge.installer import agent_package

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
    given = msgpack.packb((sources[package + ".ray_compat.in_actors"], package, sources))
    subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], input=given, check=True, timeout=120)
