"""A model at a URL: llama.cpp's real server, behind a real `gateway run` whose cluster is down."""

import string

import gguf
import httpx
import numpy
import pytest

from tests.support.cluster import free_port
from tests.support.conversations import anthropic_sdk, openai_sdk
from tests.support.gateways import Gateway, status_of
from tests.support.process import Process, environment, eventually
from tests.support.watch import status

pytestmark = pytest.mark.needs("llama-server")

HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def write_model(path, width=32):
    """A Llama of one layer, which answers anything with random letters."""
    special, letters = ["<unk>", "<s>", "</s>"], list(string.ascii_letters)
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    kinds = gguf.TokenType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL] * 3 + [kinds.BYTE] * 256 + [kinds.NORMAL] * len(letters))
    writer.add_chat_template(TEMPLATE)
    dice = numpy.random.default_rng(0)
    square = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    tensors = {f"blk.0.{name}": dice.normal(0, 0.1, (width, width)) for name in square}
    norms = ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")
    tensors |= dict.fromkeys(norms, numpy.ones(width))
    tensors |= {name: dice.normal(0, 9, (len(tokens), width)) for name in ("token_embd", "output")}
    tensors["output"][: -len(letters)] = 0
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values.astype(numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("llama"), free_port()
    write_model(folder / "tiny.gguf")
    command = ["llama-server", "--model", folder / "tiny.gguf", "--threads", 1, "--api-key", "its"]
    url = f"http://127.0.0.1:{port}"
    config = {
        "models": [
            {"id": id, "url": f"{url}/v1", "secret_env": "HOSTED_KEY"}
            for id in ("hosted", "metered")
        ],
        "llm": {"aliases": {"smart": ["in-the-cluster", "hosted"]}},
    }
    down = [f"127.0.0.1:{free_port()}"]
    with (
        Process([*command, "--port", port], folder / "llama.log", environment()) as server,
        Gateway(folder, bridges=down, config=config, env={"HOSTED_KEY": "its"}) as gateway,
    ):
        server.wait_for(lambda: status_of(f"{url}/health") == 200)
        gateway.wait_for_route("/v1/models")
        yield gateway


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_get_all_three_apis(gateway, stream):
    openai, messages = openai_sdk(gateway.url), anthropic_sdk(gateway.url).messages
    greedy = {"extra_body": {"temperature": 0}}
    chat = {"model": "smart", "messages": HELLO, "max_tokens": 5, **greedy}
    responses = {"model": "smart", "input": "Hello", "max_output_tokens": 5, **greedy}
    whole = openai.chat.completions.create(**chat)
    if stream:
        chunks = openai.chat.completions.create(**chat, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        response = list(openai.responses.create(**responses, stream=True))[-1].response
        with messages.stream(**chat) as events:
            message = events.get_final_message()
    else:
        text = whole.choices[0].message.content
        response, message = openai.responses.create(**responses), messages.create(**chat)
    assert len(text) == 5 and text == response.output_text == message.content[0].text
    assert response.usage.input_tokens == whole.usage.prompt_tokens
    assert response.usage.output_tokens == message.usage.output_tokens == 5


def test_a_stream_that_asks_for_no_usage_is_counted_exactly(gateway):
    def counted(name):
        lines = httpx.get(f"{gateway.admin_url}/metrics", trust_env=False).text.splitlines()
        ours = (line for line in lines if line.startswith(name + "{") and "metered" in line)
        return sum(float(line.split()[-1]) for line in ours if "cached" not in line)

    create = openai_sdk(gateway.url).chat.completions.create
    chat = {"model": "metered", "messages": HELLO, "max_tokens": 4}
    usage = create(**chat).usage
    assert all(chunk.choices and not chunk.usage for chunk in create(**chat, stream=True))
    eventually(lambda: counted("gateway_model_tokens_total") == 2 * usage.total_tokens)
    assert not counted("gateway_model_estimated_tokens_total")
    assert "metered" in [model["name"] for model in status(gateway)["models"]]


def test_its_other_routes_and_its_errors_pass(gateway):
    with httpx.Client(base_url=gateway.url, trust_env=False) as http:
        tokens = http.post("/tokenize", json={"model": "hosted", "content": "abc"}).json()["tokens"]
        sent = {"model": "hosted", "tokens": tokens[-3:]}
        assert http.post("/detokenize", json=sent).json()["content"] == "abc"
        long = [{"role": "user", "content": "a" * 5000}]
        refused = http.post(
            "/v1/messages", json={"model": "hosted", "messages": long, "max_tokens": 1}
        )
        assert refused.status_code == 400 and "context" in refused.json()["error"]["message"]


def test_it_counts_a_prompt_itself(gateway):
    chat = {"model": "hosted", "messages": [{"role": "user", "content": "天地玄黄" * 50}]}
    usage = openai_sdk(gateway.url).chat.completions.create(**chat, max_tokens=1).usage
    counted = anthropic_sdk(gateway.url).messages.count_tokens(**chat)
    assert counted.input_tokens == usage.prompt_tokens
