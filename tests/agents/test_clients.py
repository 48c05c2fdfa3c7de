"""Each real client finishes a session with tools, against a model that is as strict as vLLM.

A client gets a scratch home, a dummy key, and no setting but the URL, the key and the model's name.
Telemetry is off. The session has two questions, so the second carries the first one's history.
"""

import asyncio
import base64
import contextlib
import functools
import itertools
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from gateway.telemetry import metrics
from tests.apps.strict_model import THOUGHT, StrictModel, text_of
from tests.unit.llm.rig import key, serving
from tests.unit.rig import on_uvloop

pytestmark = pytest.mark.agents
# A session starts its client twice, and opencode takes long to start on a busy machine.
patiently = functools.partial(on_uvloop, seconds=280)

INSTALLED = Path(__file__).parents[2] / ".venv-agents"
CLIENTS = Path(__file__).with_name("clients")
KEY = "dummy-key"
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "npm_config_offline": "true",
}
PDF = b"%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)
WEATHER = (
    [("weather", {"city": "Oslo"}), ("weather", {"city": "São Paulo"})],
    [("weather", {"city": "Lima"})],
)
FORECAST = "Done | sun in Oslo | sun in São Paulo | sun in Lima"


class Session:
    def __init__(self, rig, home):
        self.rig, self.home, self.folder = rig, home, home / "project"
        self.environment = {
            "HOME": str(home),
            "TMPDIR": str(home),
            "PATH": f"{INSTALLED}/bin:{INSTALLED}/node_modules/.bin:{os.environ['PATH']}",
            "OPENAI_BASE_URL": f"{rig.url}/v1",
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": rig.url,
            "ANTHROPIC_API_KEY": KEY,
            **QUIET,
        }
        self.write("project/notes.txt", "The code word is heron.\n")

    def write(self, name, data):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())

    async def run(self, *command, status=0):
        """The client's output, or its errors if it is expected to fail."""
        with (self.home / "out").open("w+") as out, (self.home / "err").open("w+") as err:
            client = await asyncio.create_subprocess_exec(
                *command,
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        try:
            await asyncio.wait_for(client.wait(), 120)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(client.pid, signal.SIGKILL)
        output, errors = ((self.home / name).read_text() for name in ("out", "err"))
        assert client.returncode == status, output[-3000:] + errors[-3000:]
        return errors if status else output


@contextlib.asynccontextmanager
async def session_with(model, home, name="small"):
    async with serving({"one": [name]}, keys=[key(KEY)]) as rig:
        rig.scripts[name] = model
        yield Session(rig, home)


def assert_one_conversation(model):
    """Each turn reached the model once, and begins as the one before it, so a cache hits."""
    turns = [body for body in model.bodies if body.get("tools")]
    assert len(turns) == len(model.plan) + 2
    texts = [[text_of(message) for message in body["messages"]] for body in turns]
    for earlier, later in itertools.pairwise(texts):
        assert later[: len(earlier)] == earlier
    assert "Once more." in texts[-1][-1]


def set_up_codex(session, model):
    session.write(
        ".codex/config.toml",
        f"""
        model = "{model}"
        model_provider = "gateway"
        analytics.enabled = false
        check_for_update_on_startup = false
        [model_providers.gateway]
        name = "gateway"
        base_url = "{session.rig.url}/v1"
        env_key = "OPENAI_API_KEY"
        """,
    )
    return "codex", "exec", "--skip-git-repo-check"


@patiently
async def test_codex(tmp_path):
    model = StrictModel([("exec_command", {"cmd": "cat notes.txt"})], [("goals__get_goal", {})])
    async with session_with(model, tmp_path) as session:
        codex = set_up_codex(session, "small")
        assert "heron" in await session.run(*codex, "Read the notes.")
        assert "heron" in await session.run(*codex, "resume", "--last", "Once more.")
        assert session.rig.counted(metrics.LEFT_OUT)["one", "small", "tool"] > 0
    assert_one_conversation(model)
    assert "goal" in json.loads(model.bodies[2]["messages"][-1]["content"])


@patiently
async def test_codex_with_a_custom_tool(tmp_path):
    """Under the name of one of OpenAI's models, Codex takes a program in place of tool calls."""
    program = 'text(await tools.exec_command({cmd: "cat notes.txt"}))'
    model = StrictModel([("functions__exec", {"input": program})])
    async with session_with(model, tmp_path, "gpt-6-sol") as session:
        codex = set_up_codex(session, "gpt-6-sol")
        assert "heron" in await session.run(*codex, "Read the notes.")
        assert "heron" in await session.run(*codex, "resume", "--last", "Once more.")
    assert_one_conversation(model)


@on_uvloop
async def test_codex_compacts_when_the_context_is_full(tmp_path):
    model, is_full = StrictModel([("exec_command", {"cmd": "cat notes.txt"})]), False

    async def chat(body):
        if is_full and "'role': 'tool'" in str(body):
            yield {"error": {"message": "This model's maximum context length is 9.", "code": 400}}
            return
        async for item in model(body):
            yield item

    async with session_with(chat, tmp_path) as session:
        codex = set_up_codex(session, "small")
        await session.run(*codex, "Read the notes.")
        is_full, model.plan, again = True, (), (*codex, "resume", "--last", "Once more.")
        assert "ran out of room" in await session.run(*again, status=1)
        assert "Done" in await session.run(*again)


@pytest.mark.parametrize("sees_images", [True, False])
@patiently
async def test_claude_code(tmp_path, sees_images):
    def read(name):
        return "Read", {"file_path": str(tmp_path / "project" / name)}

    search = ("ToolSearch", {"query": "select:NotebookEdit", "max_results": 1})
    plan = [read("notes.txt"), read("pixel.png")], [read("paper.pdf")], [search]
    model = StrictModel(*plan, sees_images=sees_images)
    async with session_with(model, tmp_path) as session:
        session.write("project/paper.pdf", PDF)
        session.write("project/pixel.png", PIXEL)
        session.environment["ANTHROPIC_MODEL"] = "small"
        assert "heron" in await session.run("claude", "--print", "Read the files.")
        assert "heron" in await session.run("claude", "--print", "--continue", "Once more.")
    assert_one_conversation(model)
    prompt = json.dumps(model.bodies[-1]["messages"])
    assert "cannot read it: application/pdf" in prompt and "call the tool NotebookEdit" in prompt
    assert ("data:image/png" if sees_images else "cannot read it: image") in prompt
    assert THOUGHT in prompt and "billing-header" not in prompt


@patiently
async def test_claude_code_compacts_when_the_context_is_full(tmp_path):
    model, is_full = StrictModel([("Read", {"file_path": f"{tmp_path}/project/notes.txt"})]), False

    async def chat(body):
        if is_full and "Once more." in str(body) and "'role': 'tool'" in str(body):
            yield {"error": {"message": "This model's maximum context length is 9.", "code": 400}}
            return
        async for item in model(body):
            yield item

    async with session_with(chat, tmp_path) as session:
        session.environment["ANTHROPIC_MODEL"] = "small"
        await session.run("claude", "--print", "Read the notes.")
        is_full, model.plan = True, ()
        assert "Done" in await session.run("claude", "--print", "--continue", "Once more.")


@pytest.mark.parametrize("package", ["openai-compatible", "openai", "anthropic"])
@patiently
async def test_opencode(tmp_path, package):
    model = StrictModel([("read", {"filePath": "notes.txt"})], [("bash", {"command": "echo hi"})])
    async with session_with(model, tmp_path) as session:
        options = {"baseURL": f"{session.rig.url}/v1", "apiKey": KEY}
        provider = {"npm": f"@ai-sdk/{package}", "options": options, "models": {"small": {}}}
        settings = {"model": "gateway/small", "provider": {"gateway": provider}}
        session.write("project/opencode.json", json.dumps(settings))
        assert "heron" in await session.run("opencode", "run", "Read the notes.")
        assert "heron" in await session.run("opencode", "run", "--continue", "Once more.")
    assert_one_conversation(model)


@pytest.mark.parametrize(
    "client",
    [
        "openai_agents",
        *("pydantic_ai openai", "pydantic_ai openai-chat", "pydantic_ai anthropic"),
        *("langchain chat", "langchain responses", "langchain messages"),
    ],
)
@patiently
async def test_python_library(tmp_path, client):
    name, *arguments = client.split()
    model = StrictModel(*WEATHER)
    async with session_with(model, tmp_path) as session:
        output = await session.run("python", CLIENTS / f"with_{name}.py", *arguments)
    assert output.splitlines() == [FORECAST, FORECAST]
    assert_one_conversation(model)


def set_up_vercel(session):
    session.environment["ANTHROPIC_BASE_URL"] += "/v1"
    (session.folder / "node_modules").symlink_to(INSTALLED / "node_modules")
    return "node", shutil.copy(CLIENTS / "with_vercel.mjs", session.folder)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@patiently
async def test_vercel(tmp_path, api):
    model = StrictModel(*WEATHER)
    async with session_with(model, tmp_path) as session:
        output = await session.run(*set_up_vercel(session), api)
    assert output.splitlines() == [FORECAST, FORECAST]
    assert_one_conversation(model)


@patiently
async def test_vercel_is_told_what_to_set(tmp_path):
    async with session_with(StrictModel(*WEATHER), tmp_path) as session:
        assert "store: false" in await session.run(*set_up_vercel(session), "stored", status=1)
