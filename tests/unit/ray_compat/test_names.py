"""`names.py` declares every private name that our source uses, and notices when one changes."""

import ast
import asyncio
import re
from types import SimpleNamespace

import pytest
import ray
from ray.serve._private import replica, utils

from gateway.base.errors import UserError
from gateway.bridge import process
from gateway.config.settings import ClusterSettings, DeploySettings
from gateway.ray_compat import names, version
from gateway.ray_compat.driver.controller import Controller
from tests.support.process import ROOT
from tests.support.ray_source import is_private, words_in_ray

pytestmark = pytest.mark.smoke
newest = pytest.mark.skipif(names.IS_OLDER, reason="the declaration describes the newest Ray")

PACKAGE = ROOT / "gateway" / "ray_compat"
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}
PATHS = [f"{name.owner}.{name.member}." for each in names.FEATURES for name in each.names]
WORDS = {word for path in PATHS for word in path.split(".")}
# Outside older.py, these are used only after a look has shown that the release is an older one.
ONLY_IN_OLDER = {
    *("_to_deployment_mode", "_resolve_request_arguments", "record_handle_metrics"),
    *("_prepare_prefill_request", "_prepare_decode_request", "actor_handle"),
    "RAY_SERVE_ROUTER_RETRY_MAX_BACKOFF_S",
}
# Of the compiled `ObjectRef`. The code looks for each before use, and works without it.
OF_OBJECT_REF = {"_ready"}
# Of other libraries, one of our own methods, and the value of one of Serve's constants.
NOT_RAYS = {
    *("_replace", "_fields", "_get_running_loop", "_method_handlers"),
    *("_put", "SERVE_CONTROLLER_ACTOR"),
}
# How our variables for Serve's records end. Their fields are private too, with no underscore.
RECORDS = ("_info", "deployment_config")
LOOK_UPS = ("getattr", "hasattr", "observe", "replace", "constant", "_setting")


def own_names(trees):
    """The functions, and the attributes of `self`, that this source defines."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    functions = (n.name for n in nodes if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef))
    stores = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return {*functions, *(n.attr for n in stores if ast.unparse(n.value) == "self")}


def private_uses(tree, own):
    """Paths that it imports or reads from a private module, and private words that it looks up."""
    nodes, modules = list(ast.walk(tree)), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                path = prefix + alias.name
                if path.startswith("ray.") and any(map(is_private, path.split("."))):
                    modules[alias.asname or alias.name] = path
                    yield path
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner in modules and not node.attr.endswith("__"):
                is_object = owner.startswith("global_")
                yield node.attr if is_object else f"{modules[owner]}.{node.attr}"
            elif (owner.endswith(RECORDS) and not node.attr.endswith("__")) or (
                is_private(node.attr) and owner != "self" and node.attr not in own
            ):
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(LOOK_UPS):
            for text in (str(a.value) for a in node.args[:2] if isinstance(a, ast.Constant)):
                if is_private(text) or re.match("(RAY|SERVE)_", text):
                    yield text


def undeclared(tree, own=()):
    return {
        use
        for use in private_uses(tree, own)
        if use.rpartition(".")[2] not in ONLY_IN_OLDER | OF_OBJECT_REF | NOT_RAYS
        and use not in WORDS
        and not any(path.startswith(f"{use}.") for path in PATHS)
    }


@pytest.mark.skipif(names.IS_OLDER, reason="older releases lack them")
def test_the_newest_ray_has_the_optional_methods_of_a_reference():
    assert set(dir(ray.ObjectRef)) >= OF_OBJECT_REF


def test_every_private_name_in_the_source_is_declared():
    own = own_names(TREES.values()) - words_in_ray()
    found = {file: undeclared(tree, own) for file, tree in TREES.items() if "older" not in file}
    assert len(found) > 15
    assert {file: uses for file, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    "code",
    [
        "import ray._private.elsewhere",
        "from ray.serve._private.common import Novelty",
        "from ray.serve._private import constants; constants.NOVELTY",
        "replica._novelty",
        "replica_info.novelty",
        "getattr(replica, '_novelty', None)",
        "names.constant('RAY_SERVE_NOVELTY', 0)",
        "hooks.observe(replica, '_novelty', print)",
    ],
)
def test_each_kind_of_undeclared_use_is_noticed(code):
    assert undeclared(ast.parse(code))


@pytest.mark.skipif(
    version.release_of(version.installed()) != version.OLDEST,
    reason="only the oldest release needs all of them",
)
def test_the_private_attributes_of_the_older_parts_are_in_rays_source():
    older = [tree for file, tree in TREES.items() if "older" in file]
    nodes = [n for tree in older for n in ast.walk(tree) if isinstance(n, ast.Attribute)]
    used = {n.attr for n in nodes if is_private(n.attr) and ast.unparse(n.value) != "self"}
    assert used
    assert used - {"_call_http_entrypoint", "_http_method"} - words_in_ray() == set()


def test_this_ray_has_every_declared_name():
    assert names.losses() == ()


def loss(lines):
    feature = names.Feature("", lines)
    names.FEATURES.remove(feature)
    return feature.lost


@newest
@pytest.mark.parametrize(
    ("method", "is_lost"),
    [
        (lambda self, route, *, latency_ms: None, False),
        (lambda self, route, latency_ms, added=None: None, False),
        (lambda self, route, latency_ms, added: None, True),
        (lambda self, route, latency_s: None, True),
        (lambda self, *, route, latency_ms: None, True),
    ],
)
def test_a_signature_is_lost_only_if_our_call_no_longer_fits(monkeypatch, method, is_lost):
    monkeypatch.setattr(replica.Replica, "record", method, raising=False)
    changed = "this Ray has changed ray.serve._private.replica.Replica.record"
    assert loss("replica.Replica record(1,latency_ms)") == (changed if is_lost else None)


@newest
def test_an_attribute_is_lost_once_its_class_no_longer_assigns_it(monkeypatch):
    class Semaphore:
        def __init__(self, other):
            self._count = other._value

    assert loss("utils.Semaphore _value") is None
    monkeypatch.setattr(utils, "Semaphore", Semaphore)
    assert loss("utils.Semaphore _value").endswith(
        "lacks ray.serve._private.utils.Semaphore._value"
    )


@newest
def test_the_second_way_to_the_routes_keeps_serves_tls(monkeypatch):
    monkeypatch.setitem(vars(names.TABLE), "lost", "this Ray lacks listen_for_change")

    async def details():
        return {"http_options": {"ssl_certfile": "cert.pem", "ssl_keyfile": "key.pem"}}

    controller = SimpleNamespace(get_serve_instance_details=SimpleNamespace(remote=details))
    found = asyncio.run(Controller(controller).describe_cluster())
    assert found.options["tls_files"] == ("cert.pem", "key.pem")


def test_a_ray_on_which_serve_cannot_be_kept_on_loopback_is_not_deployed_to(monkeypatch):
    monkeypatch.setitem(vars(names.DEPLOYING), "lost", "this Ray lacks serve_start")
    settings = ClusterSettings(deploy=DeploySettings("mine:app"))
    with pytest.raises(UserError, match=r"lacks serve_start.*without a target"):
        process.run(SimpleNamespace(bootstrap=SimpleNamespace(settings=settings)))
