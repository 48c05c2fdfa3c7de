"""No code outside gateway/ray_compat uses a private module or attribute of Ray."""

import ast

import pytest

from tests.support.process import ROOT
from tests.support.ray_source import is_private, words_in_ray

PACKAGE = ROOT / "gateway"
OUTSIDE = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if not path.is_relative_to(PACKAGE / "ray_compat")
}
# Of the standard library and of aiohttp, though Ray's source has them too.
OF_OTHER_LIBRARIES = {"_asdict", "_replace", "_fields", "_exit", "_get_running_loop", "_response"}


def private_uses(tree):
    """Imports with a private part, and Ray's private attributes that the file does not define."""
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    attributes = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                if name.startswith("ray.") and any(map(is_private, name.split("."))):
                    yield name
        elif isinstance(node, ast.Attribute):
            (own if ast.unparse(node.value) == "self" else attributes).add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            attributes |= {str(a.value) for a in node.args[1:2] if isinstance(a, ast.Constant)}
    for name in attributes - own - OF_OTHER_LIBRARIES:
        if name == "__ray_call__" or (is_private(name) and name in words_in_ray()):
            yield name


def test_only_ray_compat_uses_rays_private_names():
    assert len(OUTSIDE) > 100
    assert [(path, use) for path, tree in OUTSIDE.items() for use in private_uses(tree)] == []


@pytest.mark.parametrize(
    "code",
    [
        "import ray._private.worker",
        "from ray.serve._private.common import DeploymentID",
        "from ray.serve.context import _RequestContext",
        "ray._private.worker.global_worker",
        "actor._replica_impl",
        "getattr(actor, '_replica_impl')",
        "actor.__ray_call__.remote(print)",
    ],
)
def test_each_kind_of_use_is_noticed(code):
    assert list(private_uses(ast.parse(code)))
