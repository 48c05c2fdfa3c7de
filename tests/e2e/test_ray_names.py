"""Fails, and names it, when a private name that gateway/ray_compat uses has moved in this Ray.

The names are read from the source, so there is no list to keep up to date.
"""

import ast
import re

import pytest
import ray

from gateway.ray_compat import version
from tests.support.process import ROOT
from tests.support.ray_source import is_private, words_in_ray

pytestmark = pytest.mark.smoke

PACKAGE = ROOT / "gateway" / "ray_compat"
MODULES = {path.stem: ast.parse(path.read_text()) for path in PACKAGE.glob("*.py")}
TREES = list(MODULES.values())
# In this one, `replica` and `target_info` are the controller's own records.
OTHER_MEANINGS = MODULES["in_controller_states"]
OLDER_TREES = [ast.parse(path.read_text()) for path in PACKAGE.glob("older/*.py")]
RELEASE = version.release_of(ray.__version__)
# Outside older/, these are used only after a look has shown that the release is an older one.
ONLY_IN_OLDER = {
    "_to_deployment_mode",
    "record_handle_metrics",
    "actor_handle",
    "_get_user_method_info",
}
recent = pytest.mark.skipif(RELEASE < (2, 55), reason="this release has older/ in their place")
# These import only beside vLLM, and `make test-llm` runs them.
NEEDS_VLLM = ("ray.llm", "ray.serve.llm")


def dotted_names(tree):
    """Such as "self.replica._semaphore.locked"."""
    names = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {name for name in names if re.fullmatch(r"[\w.]+", name)}


def attributes_of(*variables, without=None):
    """What the source reads from anything that has one of these names."""
    pattern = re.compile(rf"(?:^|\.)(?:{'|'.join(variables)})\.(.+)")
    trees = [tree for tree in TREES if tree is not without]
    matches = (pattern.search(name) for tree in trees for name in dotted_names(tree))
    found = {match[1] for match in matches if match}
    assert found
    return found - ONLY_IN_OLDER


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


@recent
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
                uses = [name for name in uses if name.removeprefix(local) not in ONLY_IN_OLDER]
                names = [alias.name, *(f"{alias.name}.{use.removeprefix(local)}" for use in uses)]
                found = __import__(module, fromlist=[alias.name])
                absent += [f"{module}.{name}" for name in missing(found, names)]
                checked += len(names)
    assert checked > 20
    assert absent == []


@recent
def test_the_replica_has_what_the_agent_uses(cluster):
    names = {
        *attributes_of("replica", "_replica", without=OTHER_MEANINGS),
        *(f"_user_callable_wrapper.{name}" for name in attributes_of("wrapper", "_wrapper")),
        *(f"_metrics_manager.{name}" for name in attributes_of("metrics", "_metrics")),
        *(f"_semaphore.{name}" for name in attributes_of("_semaphore")),
        *(f"_deployment_config.{name}" for name in attributes_of("deployment_config")),
    }
    (replica,) = cluster.replicas("probe")
    assert cluster.in_replica(replica, lambda actor: missing(actor._replica_impl, names)) == []


@recent
def test_the_controller_has_what_the_bridge_uses(cluster):
    calls = {name.removesuffix(".remote") for name in attributes_of("controller", "_controller")}
    calls -= {"_actor", *ONLY_IN_OLDER}  # the first is of our own `Controller`
    calls |= {f"cluster_node_info_cache.{name}" for name in attributes_of("node_cache")}
    http, grpc = attributes_of("http_options"), attributes_of("grpc_options")

    def check(controller):
        return [
            *missing(controller, calls),
            *missing(controller.get_http_config(), http),
            *missing(controller.get_grpc_config(), grpc),
        ]

    assert cluster.in_controller(check) == []


@recent
def test_what_the_long_poll_sends_has_what_the_bridge_uses():
    from ray.serve._private import common

    for variable, cls in (
        ("endpoint_info", common.EndpointInfo),
        ("target_info", common.DeploymentTargetInfo),
        ("replica_info", common.RunningReplicaInfo),
    ):
        names = attributes_of(variable, f"_{variable}", without=OTHER_MEANINGS)
        used = {name.partition(".")[0] for name in names}
        assert used - {*dir(cls), *cls.__dataclass_fields__} == set()


def private_attributes(trees):
    attributes = [n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Attribute)]
    return {n.attr for n in attributes if is_private(n.attr) and ast.unparse(n.value) != "self"}


def test_the_agents_own_check_passes(cluster):
    def check(actor):
        from gateway.ray_compat.replica import required_names

        return missing(actor._replica_impl, required_names(actor._replica_impl))

    assert cluster.in_replica(cluster.replicas("probe")[0], check) == []


@pytest.mark.skipif(RELEASE != version.OLDEST, reason="only the oldest release needs all of them")
def test_the_private_attributes_of_the_older_parts_are_in_rays_source():
    used = private_attributes(OLDER_TREES) - {"_call_http_entrypoint", "_http_method"}
    assert used
    assert used - words_in_ray() == set()


@recent
def test_every_other_private_attribute_is_still_in_rays_source():
    used = private_attributes(TREES) - ONLY_IN_OLDER
    used -= {"_private", "_method_handlers"}  # a package, and one of grpcio's
    if ray.__version__.startswith("2.55."):
        used.discard("_get_connector_backend")  # the agent looks before it uses this one
    assert used
    assert used - words_in_ray() == set()


@pytest.mark.skipif(RELEASE < version.NEWEST, reason="older releases lack these")
def test_names_that_are_read_with_a_default_are_still_in_rays_source():
    """If one of these moved, its default would be used in silence."""
    calls = [n for tree in TREES for n in ast.walk(tree) if isinstance(n, ast.Call)]
    names = [n.args[1] for n in calls if ast.unparse(n.func) in ("getattr", "hasattr")]
    used = {name.value for name in names if isinstance(name, ast.Constant)}
    used -= {"serves", "origin", "__wrapped__", "__self__", "__func__"}  # our own, and Python's
    used -= ONLY_IN_OLDER
    assert len(used) > 5
    assert used - words_in_ray() == set()
