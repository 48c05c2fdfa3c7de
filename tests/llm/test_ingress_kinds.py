"""Which ingresses count as Ray's own. The gateway may bypass only those."""

import pytest

pytestmark = pytest.mark.llm


@pytest.fixture(scope="module")
def ray_ingress():
    from ray.llm._internal.serve.core.ingress import ingress

    return ingress


def is_customised(cls, **arguments):
    from ray import cloudpickle

    from gateway.ray_compat.driver.llm_apps import describe

    keywords = {"Ingress": cloudpickle.dumps({"llm_deployments": {}, **arguments})}
    found = describe("app", "Ingress", cloudpickle.dumps(cls), keywords, {})
    assert found.error is None
    return found.customised


def check():
    """Stands for a user's own."""


def test_rays_own_is_not_customised_unless_it_gets_more_arguments(ray_ingress):
    stock = ray_ingress.make_fastapi_ingress(ray_ingress.OpenAiIngress)
    assert not is_customised(stock)
    assert is_customised(stock, _get_lora_model_metadata_func=check)


def test_subclasses_are_customised(ray_ingress):
    class OpenAiIngress(ray_ingress.OpenAiIngress):
        async def _get_model_id(self, model):
            return model

    class Outer(ray_ingress.make_fastapi_ingress(ray_ingress.OpenAiIngress)):
        _get_model_id = check

    assert is_customised(ray_ingress.make_fastapi_ingress(OpenAiIngress))
    assert is_customised(Outer)


@pytest.mark.parametrize(
    "change", ["middleware", "function", "cors", "dependency", "route", "mount"]
)
def test_a_changed_fastapi_app_is_customised(ray_ingress, change):
    from fastapi import Depends, FastAPI
    from starlette.middleware.cors import CORSMiddleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware

    app = ray_ingress.init()
    changes = {
        "middleware": lambda: app.add_middleware(TrustedHostMiddleware, allowed_hosts=["a"]),
        "function": lambda: app.middleware("http")(lambda request, rest: rest(request)),
        "cors": lambda: app.add_middleware(CORSMiddleware, allow_origins=["https://a"]),
        "dependency": lambda: app.router.dependencies.append(Depends(check)),
        "route": lambda: app.post("/v1/chat/completions")(check),
        "mount": lambda: app.mount("/v1", FastAPI()),
    }
    changes[change]()
    assert is_customised(ray_ingress.make_fastapi_ingress(ray_ingress.OpenAiIngress, app=app))


def test_fewer_routes_are_customised(ray_ingress):
    only_chat = {"chat": ray_ingress.DEFAULT_ENDPOINTS["chat"]}
    cls = ray_ingress.make_fastapi_ingress(ray_ingress.OpenAiIngress, endpoint_map=only_chat)
    assert is_customised(cls)
