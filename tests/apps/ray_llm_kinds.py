"""An application for each kind of server in ray.serve.llm. Only a driver calls these."""

import os
from pathlib import Path

from tests.apps.ray_llm import ADAPTERS, ASLEEP, app, model

_STAND_INS = f"{Path(__file__).with_name('stand_ins')}:{os.environ.get('PYTHONPATH', '')}"
# It stays at zero for as long as the gateway calls the servers itself.
IDLE_INGRESS = {"autoscaling_config": ASLEEP, "ray_actor_options": {"num_cpus": 0}}


def sglang():
    from ray.llm._internal.serve.engines.sglang import SGLangServer

    config = model("m", server_cls=SGLangServer)
    config.placement_group_config = {"placement_group_bundles": [{"CPU": 1}]}
    config.runtime_env = {"env_vars": {"PYTHONPATH": _STAND_INS}}
    return app(config, ingress=IDLE_INGRESS)


def yielding():
    from ray.serve.llm.deployment import LLMServer

    class Yielding(LLMServer):
        async def chat(self, request, raw_request_info=None):
            async for batch in await super().chat(request, raw_request_info):
                for item in batch if request.stream else [batch]:
                    yield item

    return app(model("m", server_cls=Yielding), ingress=IDLE_INGRESS)


def data_parallel():
    from ray.serve.llm import build_dp_openai_app

    config = model("m", engine_kwargs={"data_parallel_size": 2})
    return build_dp_openai_app({"llm_config": config, "ingress_deployment_config": IDLE_INGRESS})


def split_data_parallel():
    from ray.serve.llm import build_pd_openai_app

    def half():
        connector = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
        return model("m", engine_kwargs={"kv_transfer_config": connector, "data_parallel_size": 2})

    halves = {"prefill_config": half(), "decode_config": half()}
    return build_pd_openai_app({**halves, "ingress_deployment_config": IDLE_INGRESS})


def unknown():
    """A server of the user's own, which only follows Ray's protocol."""
    from tests.apps.ray_llm_engines import ScriptedEngine

    class Homemade:
        def __init__(self, llm_config):
            self._engine = ScriptedEngine(llm_config)

        @classmethod
        def get_deployment_options(cls, llm_config):
            return dict(llm_config.deployment_config)

        async def chat(self, request, raw_request_info=None):
            async for item in self._engine.chat(request):
                yield item

    return app(model("m", server_cls=Homemade))


def direct_streaming():
    """Like those below, it needs a cluster with that mode on."""
    from ray.serve.llm import build_openai_app

    config = model("org/base", lora_config=ADAPTERS, deployment={"num_replicas": 2})
    return build_openai_app({"llm_configs": [config]})


def kv_aware():
    from ray.serve.llm import build_openai_app

    router = {"request_router_class": "ray.serve.llm.request_router.KVAwareRouter"}
    config = model("kv", deployment={"num_replicas": 2, "request_router_config": router})
    config.runtime_env["env_vars"]["PYTHONPATH"] = _STAND_INS
    return build_openai_app({"llm_configs": [config]})


def router_application():
    from ray.llm._internal.serve.core.ingress.builder import build_openai_router_app

    apps = {"org/base": "direct_streaming", "kv": "kv_aware"}
    configs = [model(id) for id in apps]
    return build_openai_router_app({"model_applications": apps, "llm_configs": configs})
