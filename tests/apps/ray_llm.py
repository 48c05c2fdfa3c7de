"""Real ray.serve.llm applications. Only the cluster's driver calls these, and imports vLLM."""

ENGINES = "tests.apps.ray_llm_engines"
# No library here has anything to fetch or to report.
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
ADAPTERS = {"dynamic_lora_loading_path": "s3://anonymous@bucket/lora"}
ASLEEP = {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1, "downscale_delay_s": 3600}
# Far longer than any first token may take, so that a token held for it shows.
LONG_BATCH_MS = 3000


def model(model_id, engine="ScriptedEngine", batch_ms=50, deployment=None, **fields):
    from ray.serve.llm import LLMConfig

    return LLMConfig(
        model_loading_config={"model_id": model_id},
        accelerator_config={"kind": "cpu"},
        runtime_env={"env_vars": {"RAYLLM_VLLM_ENGINE_CLS": f"{ENGINES}.{engine}"}},
        deployment_config={"health_check_timeout_s": 120, **(deployment or {})},
        experimental_configs={"stream_batching_interval_ms": batch_ms},
        **fields,
    )


def app(*models, ingress=None, **fields):
    from ray.serve.llm import build_openai_app

    options = {"ray_actor_options": {"num_cpus": 0}, **(ingress or {})}
    return build_openai_app(
        {"llm_configs": list(models), "ingress_deployment_config": options, **fields}
    )


def plain():
    """Both its ingress and its model start with no replica."""
    asleep = {"autoscaling_config": ASLEEP}
    return app(model("org/plain-0.5b", batch_ms=LONG_BATCH_MS, deployment=asleep), ingress=asleep)


def lora():
    return app(model("org/base", lora_config=ADAPTERS, deployment={"num_replicas": 2}))


def split():
    from ray.serve.llm import build_pd_openai_app

    def half():
        connector = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
        return model("split", lora_config=ADAPTERS, engine_kwargs={"kv_transfer_config": connector})

    return build_pd_openai_app({"prefill_config": half(), "decode_config": half()})


def guarded():
    """A subclass of the ingress, under Ray's own name, that checks something."""
    from fastapi import HTTPException, Request
    from ray.llm._internal.serve.core.configs.openai_api_models import ChatCompletionRequest
    from ray.serve.llm import ingress

    class OpenAiIngress(ingress.OpenAiIngress):
        async def chat(self, body: ChatCompletionRequest, request: Request):
            if "x-member" not in request.headers:
                raise HTTPException(403, "Members only.")
            return await super().chat(body, request)

    return app(model("guarded"), ingress_cls_config={"ingress_cls": OpenAiIngress})
