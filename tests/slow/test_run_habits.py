"""`gateway run` in the place of `serve run`: options, reloads and a Serve file's address."""

import json
import re
import subprocess
import sys
from pathlib import Path

import grpc
import httpx
import pytest
import yaml

from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.support.cluster import ECHO_SERVICER, free_port, scratch_environment, scratch_home
from tests.support.gateways import Gateway, status_of
from tests.support.process import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

APPLICATION = """
import os, time
from ray import serve
from words import WORD

@serve.deployment(
    ray_actor_options={"num_cpus": 0},
    max_constructor_retry_count=1,
    graceful_shutdown_wait_loop_s=0.2,
)
class Model:
    def __init__(self, word, needs=""):
        assert word != "broken", "the constructor fails"
        while needs and not os.path.exists(needs):
            time.sleep(0.1)
        self.word = word

    def __call__(self):
        return f"{self.word} {os.environ.get('PLACE')} {serve.get_replica_context().app_name}"

    def Unary(self, note):
        return note

def build(args):
    return Model.bind(args.get("word", WORD) + args.get("mark", ""), args.get("needs", ""))
"""


@pytest.fixture
def home():
    with scratch_home() as home:
        (home / "src").mkdir()
        (home / "src/model.py").write_text(APPLICATION)
        (home / "src/words.py").write_text("WORD = 'one'")
        yield home


def get(url, **headers):
    return httpx.get(url, headers=headers, trust_env=False, timeout=120)


def test_the_options_of_serve_run_and_reloads_that_work_and_fail(home):
    def save(source, expected_line):
        before = gateway.log.count(expected_line)
        (home / "src/words.py").write_text(source)
        gateway.wait_for(lambda: gateway.log.count(expected_line) > before, 240)

    options = ["--app-dir", "src", "--name", "shop", "--route-prefix", "/in", "--reload"]
    options += ["--runtime-env-json", json.dumps({"env_vars": {"PLACE": "here"}})]
    with Gateway(
        home, "model:build", "mark=!", "--address", "local", *options, cwd=home
    ) as gateway:
        url = f"{gateway.url}/in"
        gateway.wait_for(lambda: "Watching" in gateway.log, 240)
        eventually(lambda: get(url).text == "one! here shop")
        save("WORD = 'two'", "Reloaded")
        eventually(lambda: get(url).text == "two! here shop")
        save("WORD = (", "The old version keeps serving")
        assert "SyntaxError" in gateway.log
        save("raise SystemExit('no model')", "The old version keeps serving")
        assert get(url).text == "two! here shop"

        model = home / "src/model.py"
        (home / "src/words.py").write_text("WORD = 'two'")
        model.write_text(APPLICATION.replace('word != "broken"', "False"))
        gateway.wait_for(lambda: "The reload failed" in gateway.log, 240)
        assert "the constructor fails" in gateway.log
        eventually(lambda: get(url).text == "two! here shop")


def test_a_serve_files_applications_are_served_as_they_are_ready_at_its_address(home):
    def application(name, **arguments):
        fields = {"name": name, "route_prefix": f"/{name}", "import_path": "model:build"}
        return fields | {"args": arguments}

    def serve(*arguments):
        command = [Path(sys.executable).with_name("serve"), *arguments]
        return subprocess.run(
            command, env=env, cwd=home, capture_output=True, text=True, check=True
        )

    port, grpc_port = free_port(), free_port()
    document = {
        "http_options": {"host": "127.0.0.2", "port": port},
        "grpc_options": {"port": grpc_port, "grpc_servicer_functions": [ECHO_SERVICER]},
        "applications": [
            application("good"),
            application("slow", needs=str(home / "weights")),
            application("bad", word="broken"),
        ],
    }
    (home / "serve.yaml").write_text(yaml.safe_dump(document))
    env = scratch_environment(home)
    options = ["--address", "local", "--app-dir", "src"]
    with Gateway(home, "serve.yaml", *options, cwd=home) as gateway:
        gateway.wait_for(lambda: status_of(f"{gateway.url}/good") == 200, 300)
        answer = get(f"http://127.0.0.2:{port}/good")
        assert (answer.text, answer.headers["server"]) == ("one None good", "serve-gateway")
        for address in (gateway.grpc, f"127.0.0.1:{grpc_port}"):
            with grpc.insecure_channel(address) as channel:
                note = EchoStub(channel).Unary(Note(text="a"), metadata=[("application", "good")])
                assert note.text == "a"
        gateway.wait_for(lambda: "bad failed to deploy" in gateway.log, 240)
        gateway.wait_for(lambda: "the constructor fails" in gateway.log)
        (home / "weights").touch()
        gateway.wait_for_route("/slow")

        dashboard = [child for child in gateway.descendants("dashboard.py") if child.is_running()]
        (listening,) = {
            connection.laddr
            for process in dashboard
            for connection in process.net_connections()
            if connection.status == "LISTEN" and 8265 <= connection.laddr.port < 8365
        }
        assert listening.ip == "127.0.0.1"
        env["RAY_DASHBOARD_ADDRESS"] = f"http://127.0.0.1:{listening.port}"
        assert re.search(r"good:\s+status: RUNNING", serve("status").stdout)
        document["applications"] = [application("good"), application("later")]
        (home / "serve.yaml").write_text(yaml.safe_dump(document))
        serve("deploy", "serve.yaml")
        gateway.wait_for(lambda: status_of(f"{gateway.url}/later") == 200, 240)
