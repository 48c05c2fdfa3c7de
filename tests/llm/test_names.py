"""The names that only a replica with ray.serve.llm's dependencies can check."""

import pytest

from gateway.ray_compat import names
from gateway.ray_compat.replica.parts import WrappedUserCode

pytestmark = pytest.mark.llm


@pytest.mark.parametrize("feature", [names.LLM_SERVERS, names.PREFILL_SERVERS])
def test_this_ray_has_them(feature):
    assert feature.lost is None


def test_a_server_whose_names_are_lost_gets_no_agent(monkeypatch):
    from ray.llm._internal.serve.core.server.llm_server import LLMServer

    monkeypatch.delattr(LLMServer, "_get_batch_interval_ms")
    monkeypatch.delitem(vars(names.LLM_SERVERS), "lost", raising=False)
    user_code = object.__new__(WrappedUserCode)
    user_code.instance = object.__new__(LLMServer)
    with pytest.raises(RuntimeError, match=r"lacks .*LLMServer\._get_batch_interval_ms"):
        user_code.llm_server()
    del names.LLM_SERVERS.lost
