"""Every setting of Serve's proxy is documented, and special values mean what they do to Serve."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray.serve._private import constants
from ray.serve.config import HTTPOptions, gRPCOptions

from gateway.ray_compat import version
from gateway.ray_compat.driver import in_actors
from tests.support.process import ROOT

RAY = Path(ray.__file__).parent
PROXY = [
    *("proxy", "proxy_router", "proxy_request_response", "proxy_response_generator"),
    *("http_util", "grpc_util", "request_ingress_metrics", "logging_utils", "default_impl"),
    *("router", "handle_options", "request_router/request_router"),
    *("request_router/pow_2_router", "request_router/replica_wrapper"),
]


def variables_read(tree):
    """The names given to `os.environ.get`, `os.getenv` and Ray's `get_env_*`."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args)
    names = (c.args[0] for c in calls if re.search("environ.get|get_?env", ast.unparse(c.func)))
    return {name.value for name in names if isinstance(name, ast.Constant)}


def variables_of(modules, their_constants):
    sources = [path.read_text() for path in modules]
    words = set(re.findall(r"\w+", "\n".join(sources)))
    found = set().union(*(variables_read(ast.parse(source)) for source in sources))
    for node in ast.walk(ast.parse(their_constants.read_text())):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in words:
            found |= variables_read(node)
    return found


@pytest.mark.skipif(
    version.release_of(ray.__version__) < version.NEWEST, reason="the page follows the newest Ray"
)
def test_every_option_and_variable_is_listed():
    serve, llm = RAY / "serve/_private", RAY / "llm/_internal/serve"
    settings = {
        *HTTPOptions.model_fields,
        *gRPCOptions.model_fields,
        *variables_of([serve / f"{name}.py" for name in PROXY], serve / "constants.py"),
        *variables_of([llm / "core/ingress/ingress.py"], llm / "constants.py"),
    }
    assert {"RAY_SERVE_LLM_ROUTER_HTTP_TIMEOUT", "RAY_SERVE_PROXY_GC_THRESHOLD"} <= settings
    listed = re.findall(r"`(\w+)`", (ROOT / "docs/serve-settings.md").read_text())
    assert settings - set(listed) == set()


def options(http=None, grpc=None):
    controller = SimpleNamespace(
        get_http_config=lambda: HTTPOptions(**http or {}),
        get_grpc_config=lambda: gRPCOptions(**grpc or {}),
        get_proxies=dict,
        done_recovering_event=SimpleNamespace(is_set=lambda: True),
        cluster_node_info_cache=SimpleNamespace(get_alive_node_ids=list),
    )
    return in_actors.describe_cluster(controller)["options"]


@pytest.mark.parametrize(("given", "taken"), [(2.5, 2.5), (None, None), (0, None), (-1, None)])
def test_a_timeout_of_zero_or_less_is_none(given, taken):
    found = options({"request_timeout_s": given}, {"request_timeout_s": given})
    assert (found["http_timeout"], found["grpc_timeout"]) == (taken, taken)


@pytest.mark.parametrize(("variable", "taken"), [(7, 7), (0, 20), (-1, 20)])
def test_the_keep_alive_variable_wins_only_above_zero(monkeypatch, variable, taken):
    monkeypatch.setattr(constants, "RAY_SERVE_HTTP_KEEP_ALIVE_TIMEOUT_S", variable)
    assert options({"keep_alive_timeout_s": 20})["keep_alive"] == taken


@pytest.mark.parametrize(
    ("own", "taken"), [(None, 30), ("5.5", 5.5), ("0", 0), ("-1", 0), ("inf", 1e9), ("soon", None)]
)
def test_an_ingresss_own_llm_timeout_wins(monkeypatch, own, taken):
    name = "RAY_SERVE_LLM_ROUTER_HTTP_TIMEOUT"
    monkeypatch.setenv(name, "30")
    actor = {"runtime_env": {"env_vars": {name: own}}} if own else {}
    assert in_actors._llm_timeout(SimpleNamespace(ray_actor_options=actor)) == taken
