"""The kinds of model server that the agent can call in place of Ray's ingress."""

import inspect
import sys
from typing import Any

from .pickle_outline import Outline

# Ray's own, under their public names or their private ones.
_SERVERS = {
    "LLMServer",
    "DPServer",
    "PDPrefillServer",
    "PDDecodeServer",
    "DPPDPrefillServer",
    "DPPDDecodeServer",
    "SGLangServer",
}
_METHODS = ("chat", "completions", "embeddings")


def is_known_server(definition: Outline) -> bool:
    """Whether a pickled class is one of Ray's servers, or visibly a subclass of one.

    A class that can be imported is pickled as its name alone, which hides its bases.
    """
    return _descends(definition.root)


def _descends(cls: Any) -> bool:
    if cls.origin.endswith("._make_skeleton_class"):  # It is pickled by value.
        return any(map(_descends, cls.arguments[2]))
    return _is_rays(*cls.origin.rsplit(".", 1))


def speaks_rays_protocol(instance: Any) -> bool:
    """Whether its methods take Ray's request objects, and not the dicts that plain models take."""
    if any(_is_rays(cls.__module__, cls.__name__) for cls in type(instance).__mro__):
        return True
    methods = (getattr(type(instance), name, None) for name in _METHODS)
    return "ray.llm" in sys.modules and any(
        "raw_request_info" in inspect.signature(method).parameters
        for method in methods
        if inspect.isfunction(method)
    )


def _is_rays(module: str, name: str) -> bool:
    return name in _SERVERS and module.startswith("ray.")
