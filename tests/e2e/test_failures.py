"""The status, the access log and the span say why requests fail, and what batches and models do."""

import json
import socket
import time

import pytest
from ray import serve

from tests.apps.probe import deployment
from tests.support.browser import Browser
from tests.support.load import Load
from tests.support.process import eventually
from tests.support.spans import Collector
from tests.support.watch import application, status, status_command

SECRET = "a user's data"


def canary():
    class Canary:
        async def __call__(self, request):
            raise ZeroDivisionError(SECRET)

    return deployment(Canary).bind()


def embedder():
    class Embedder:
        @serve.batch(max_batch_size=32)
        async def embed(self, requests):
            time.sleep(0.05)
            return ["vector"] * len(requests)

        @serve.multiplexed(max_num_models_per_replica=2)
        async def load(self, name):
            return name

        async def __call__(self, request):
            if name := serve.get_multiplexed_model_id():
                return await self.load(name)
            return await self.embed(request)

    return deployment(Embedder, max_ongoing_requests=5).bind()


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def watched(api, deploy, start_module_gateway, collector):
    deploy(canary=canary, embedder=embedder)
    config = {"apps": {"single": {"split": {"single": 0, "canary": 100}}}}
    return start_module_gateway("--access-log", "json", "--trace", config=config, env=collector.env)


def logged(gateway, request_id):
    def find():
        return [line for line in gateway.log.splitlines() if f'"{request_id}"' in line]

    return json.loads(eventually(find)[0])


def diagnoses(gateway, app):
    return {
        d["kind"]: d["message"] for d in status(gateway)["diagnoses"] if d["application"] == app
    }


def test_a_failing_canary_is_named_with_its_exception_but_not_its_text(
    watched, cluster, collector, http
):
    for number in range(22):
        http.get(f"{watched.url}/single/x", headers={"x-request-id": f"try-{number}"})
    app = application(watched, "canary")
    assert app["failing"] and not application(watched, "single")["failing"]
    assert [error["request_id"] for error in app["last_errors"]] == [
        f"try-{number}" for number in range(21, 16, -1)
    ]
    message = diagnoses(watched, "canary")["failing"]
    assert "canary, which gets a share of single, failed 22 of its last 22" in message
    assert "ZeroDivisionError" in message and f"Failing: {message}" in status_command(watched)

    line = logged(watched, "try-21")
    assert (line["path"], line["split_from"], line["application"], line["exception"]) == (
        *("/single/x", "single", "canary", "ZeroDivisionError"),
    )
    span = eventually(lambda: [s for s in collector.spans if "try-21" in str(s)])[0]
    assert {
        "url.path": "/single/x",
        "gateway.split_from": "single",
        "gateway.application": "canary",
        "exception.type": "ZeroDivisionError",
    }.items() <= {each.key: each.value.string_value for each in span.attributes}.items()

    assert SECRET not in f"{status(watched)}{watched.log}{span}"
    [log] = cluster.home.glob("**/session_2*/" + app["last_errors"][0]["log"].split()[0])
    eventually(lambda: SECRET in log.read_text() and "try-21" in log.read_text())


@pytest.mark.parametrize("path", ["/api/fail", "/probe/stream?count=2&fail=1"])
def test_the_type_is_known_under_fastapi_and_in_the_middle_of_a_stream(watched, path, tag):
    with socket.create_connection(("127.0.0.1", watched.port)) as sock:
        sock.sendall(f"GET {path} HTTP/1.1\r\nhost: x\r\nx-request-id: {tag}\r\n\r\n".encode())
        assert logged(watched, tag)["exception"] == "ValueError"


def test_a_client_that_leaves_is_no_client_error(watched, counts, tag):
    before = application(watched, "probe")
    with socket.create_connection(("127.0.0.1", watched.port)) as sock:
        sock.sendall(f"GET /probe?sleep=30&tag={tag} HTTP/1.1\r\nhost: x\r\n\r\n".encode())
        eventually(
            lambda: application(watched, "probe")["deployments"][0]["replicas"][0]["ongoing"]
        )
    eventually(lambda: application(watched, "probe")["clients_left"] == before["clients_left"] + 1)
    assert application(watched, "probe")["client_errors"] == before["client_errors"]


def test_loads_and_evictions_of_multiplexed_models(watched, http):
    for name in "abcab":
        http.get(f"{watched.url}/embedder", headers={"serve_multiplexed_model_id": name})
    expected = {"models": 2, "capacity": 2, "loads": 5, "evictions": 3}
    eventually(
        lambda: application(watched, "embedder")["deployments"][0]["multiplexed"] == expected
    )
    assert "holds 2 of 2 models, after 5 loads and 3 evictions" in status_command(watched)


@pytest.mark.ci
@pytest.mark.needs("chromium")
def test_capped_batches_and_a_failing_application_on_the_page(watched, tmp_path):
    with (
        Browser(tmp_path) as browser,
        Load(f"{watched.url}/embedder", clients=32, pause=0),
        Load(f"{watched.url}/single", clients=1, pause=0.1),
        Load(f"{watched.url}/probe", clients=1, pause=0.1),
    ):
        browser.call("Page.navigate", url=watched.admin_url)
        found = eventually(lambda: diagnoses(watched, "embedder").get("small_batches"))
        assert "capped at 5 of 32 by max_ongoing_requests" in found
        for text in (found, "Batches of Embedder", "at most, of 32", "ZeroDivisionError"):
            eventually(lambda text=text: text in browser.evaluate("document.body.innerText"))
        badges = "[...document.querySelectorAll('header .tag.red')].map((tag) => tag.innerText)"
        assert browser.evaluate(badges) == ["failing"]
        for width in (1200, 390):
            size = {"width": width, "height": 1900, "deviceScaleFactor": 1, "mobile": False}
            browser.call("Emulation.setDeviceMetricsOverride", **size)
            eventually(lambda: browser.evaluate("document.body.scrollWidth <= innerWidth"))
        assert browser.heard("Runtime.exceptionThrown") == []
