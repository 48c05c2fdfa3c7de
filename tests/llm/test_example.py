"""examples/smollm.py, with its real model. The first run downloads 270 MB."""

import openai
import pytest

from examples import smollm, smollm_client
from tests.support.conversations import anthropic_sdk, openai_sdk
from tests.support.gateways import Gateway
from tests.support.openai_client import sdk
from tests.support.process import ROOT

pytestmark = [pytest.mark.llm, pytest.mark.timeout(1200)]

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def weights():
    """The cluster is offline, and reads them from this process's cache."""
    from huggingface_hub import snapshot_download

    snapshot_download(smollm.MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])


def test_the_example_answers_all_three_apis(weights, cluster, bridge, capsys):
    cluster.deploy({"default": "/"}, default=smollm.SmolLM.bind)
    with Gateway(cluster.home, bridges=[bridge], config=ROOT / "examples/smollm.yaml") as gateway:
        gateway.wait_until_ready().wait_for_apps(["default"])
        capsys.readouterr()
        smollm_client.main(QUESTION, gateway.url)
        streamed = capsys.readouterr().out
        assert "Paris" in streamed

        create = sdk(gateway.url).chat.completions.create
        whole = create(model="smollm", messages=[{"role": "user", "content": QUESTION}])
        assert whole.choices[0].message.content + "\n" == streamed
        with pytest.raises(openai.BadRequestError, match="messages"):
            create(model="smollm", messages=[])

        with openai_sdk(gateway.url).responses.stream(model="smollm", input=QUESTION) as stream:
            assert stream.get_final_response().output_text + "\n" == streamed
        messages = [{"role": "user", "content": QUESTION}]
        api = anthropic_sdk(gateway.url).messages
        with api.stream(model="smollm", messages=messages, max_tokens=256) as stream:
            assert stream.get_final_text() + "\n" == streamed
        chinese = {"model": "smollm", "messages": [{"role": "user", "content": "天地玄黄" * 20}]}
        used = api.create(**chinese, max_tokens=1).usage.input_tokens
        assert api.count_tokens(**chinese).input_tokens == used
    cluster.delete("default")
