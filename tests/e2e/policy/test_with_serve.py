"""The policies that depend on a real bridge, or on how Serve reads paths, metadata and headers.

tests/unit/filters/policy has the rest.
"""

import contextlib
import time

import pytest

from tests.support.callers import bearer, call, key, secret
from tests.support.gateways import TOKEN, Bridge, Gateway
from tests.support.load import Load
from tests.support.policy import SPELLINGS, check_that_no_way_gets_round
from tests.support.process import eventually

ID_HEADERS = ("x-request-id", "request_id")
ADMIN_PAGES = ("/", "/status", "/metrics")
RATE = 40
NAME = "x-gateway-key-name"
OPEN = {"auth": "none"}
HOST = {"host": "API.example.com:8443"}
CLAIMS = {
    "x-forwarded-for": "198.51.100.1, 203.0.113.9, 10.0.0.7",
    "x-forwarded-proto": "https",
    "x-forwarded-user": "claimed",
    "x_forwarded_host": "claimed",
    "x-real-ip": "claimed",
    "forwarded": "for=claimed",
}


def test_no_way_gets_round_a_key(door, configure, provider, journal, via):
    check_that_no_way_gets_round("key", door, configure, provider, journal, via)


@pytest.mark.parametrize("protocol", ["http", "websocket"])
def test_no_spelling_of_a_path_reaches_a_guarded_application(door, configure, protocol, via):
    configure([key("a")], {"outer": OPEN, "narrow": OPEN}, via)
    paths = SPELLINGS + ["http://elsewhere.invalid/outer/inner/page"] * (protocol == "http")
    answers = [call(door, protocol, "", path=path) for path in paths]
    assert {a.seen["app"] if a.seen else a.status for a in answers} == {401, "outer", "narrow"}


def test_no_metadata_reaches_a_guarded_application(door, configure, via):
    configure([key("a")], {"outer": OPEN}, via)
    assert call(door, "grpc", "outer", {"application": "inner"}).status == 401
    assert call(door, "grpc", "inner", {"application": "outer"}).seen["app"] == "outer"
    for name in ("", "Inner", "/outer/inner", "outer,inner"):
        assert call(door, "grpc", name).status == 404
    assert call(door, "http", "outer", {"application": "inner"}).seen["app"] == "outer"


def test_the_application_gets_the_name_and_not_the_key(door, configure, protocol, via):
    configure([key("a"), key("b")], {"inner": OPEN}, via)
    forged = {NAME: "admin", "x_gateway_key-name": "admin"}
    answer = call(door, protocol, "outer", bearer("a") | {"x-api-key": secret("b")} | forged)
    assert answer.received(NAME) == ["a"]
    assert "sk-" not in str(answer.seen)
    assert "admin" not in str(answer.seen)
    assert "admin" not in str(call(door, protocol, "inner", forged).seen)


def test_a_trusted_proxy_is_believed(door, configure, protocol, via):
    configure(trusted_proxies=["127.0.0.1", "10.0.0.0/16"], via=via)
    answer = call(door, protocol, "outer", CLAIMS)
    assert answer.received("x-forwarded-user") == ["claimed"]
    if protocol != "grpc":
        assert answer.seen["client"] == "203.0.113.9"
        assert answer.seen["scheme"] == {"http": "https", "websocket": "wss"}[protocol]


@pytest.mark.parametrize("claims", [CLAIMS, {"x-forwarded-user": "claimed"}], ids=["all", "one"])
def test_anyone_else_is_not(door, configure, protocol, via, claims):
    configure(trusted_proxies=["10.0.0.0/16"], via=via)
    seen = call(door, protocol, "outer", claims).seen
    for claim in ("claimed", "203.0.113.9", "https", "wss"):
        assert claim not in str(seen)
    assert seen.get("client") == (None if protocol == "grpc" else "127.0.0.1")


def test_through_the_proxy_the_urls_with_its_prefix_work_too(door, configure):
    configure(apps={"outer": {"hosts": ["api.example.com"]}}, via="proxy")
    for path in ("/page", "/outer/page"):
        seen = call(door, "http", "", HOST, path=path).seen
        assert (seen["app"], seen["root_path"], seen["path"]) == ("outer", "/outer", "/outer/page")


@pytest.mark.parametrize("protocol", ["http", "websocket"])
@pytest.mark.parametrize(
    ("source", "target", "path", "own_path"),
    [
        ("outer", "inner", "/outer/a%2Fb/c%20d?q=%26", "/outer/inner/a%2Fb/c%20d?q=%26"),
        ("outer", "inner", "/%6Futer/page", "/outer/inner/page"),
        ("inner", "narrow", "/outer/inner", "/"),
        ("narrow", "outer", "/page", "/outer/page"),
    ],
)
def test_the_target_sees_its_own_paths(
    door, configure, protocol, via, source, target, path, own_path
):
    def seen(path):
        facts = call(door, protocol, "", path=path).seen
        return [facts[name] for name in ("app", "path", "raw_path", "root_path", "query")]

    configure(apps={source: {"split": {target: 100}}}, via=via)
    assert seen(path) == seen(own_path)
    assert seen(path)[0] == target


def test_a_split_through_the_proxy_reaches_nothing_but_its_target(door, configure):
    apps = {"outer": {"auth": "none", "split": {"narrow": 100}}, "narrow": {"auth": "none"}}
    configure([key("a")], apps, "proxy")
    assert call(door, "http", "outer").seen["app"] == "narrow"
    for path in ("/outer/probe", "/outer/outer/inner/page", "/outer/-/routes", "/outer/%2D/routes"):
        assert call(door, "http", "", path=path).status == 404


def test_the_urls_that_fastapi_generates_are_right(door, configure, api, http):
    configure(apps={"api": {"hosts": ["api.example.com"]}})
    door.wait_for_route("/api/counts")
    redirect = http.get(f"{door.url}/counts/", headers={"host": "api.example.com"})
    assert redirect.headers["location"] == "http://api.example.com/counts"
    assert "url: '/openapi.json'" in http.get(f"{door.url}/docs", headers=HOST).text
    assert "url: '/api/openapi.json'" in http.get(f"{door.url}/api/docs").text


def test_secrets_appear_in_no_log_metric_or_page(door, bridge, configure, http, protocol):
    configure([key("a"), key("b", apps=["inner"]), {"name": "c", "secret_env": "A_KEY"}])
    for name in ("a", "b", "from-variable", "unknown"):
        request_id = f"secrets-{protocol}-{name}"
        call(door, protocol, "outer", bearer(name) | dict.fromkeys(ID_HEADERS, request_id))
    eventually(lambda: request_id in door.log)
    pages = [http.get(door.admin_url + path).raise_for_status() for path in ADMIN_PAGES]
    everything = "".join([door.log, bridge.log, *(page.text for page in pages)])
    for hidden in ("8d1f0c", key("a")["sha256"], key("from-variable")["sha256"], TOKEN):
        assert hidden not in everything


def test_serves_own_proxy_earns_a_warning(cluster, door, http):
    ports = f"127.0.0.1:{cluster.proxy_port} and [::]:{cluster.proxy_grpc_port}"
    warning = f"Serve's own proxy still listens on {ports} and checks no key"
    assert warning in door.log
    assert warning in http.get(f"{door.admin_url}/status").text


def admitted(loads, start, seconds):
    """Per second, once that time has passed."""
    time.sleep(max(0, start + seconds - time.monotonic()))
    times = [success.at for load in loads for success in list(load.successes)]
    return sum(start <= at < start + seconds for at in times) / seconds


@pytest.mark.ci
def test_gateways_share_a_limit_and_keep_their_shares_without_the_bridge(cluster):
    config = {"keys": [key("fleet", requests_per_second=RATE, burst=10)]}
    with contextlib.ExitStack() as stack:
        bridge = stack.enter_context(Bridge(cluster))
        gateways = [
            stack.enter_context(Gateway(cluster.home, bridges=[bridge], config=config))
            for _ in range(2)
        ]
        first, second = (f"{gateway.wait_until_ready().url}/probe" for gateway in gateways)
        # Equal shares would admit at most 25 a second of this, and no sharing 45.
        heavy = stack.enter_context(Load(first, clients=4, pause=0.02, headers=bearer("fleet")))
        light = stack.enter_context(Load(second, clients=1, pause=0.2, headers=bearer("fleet")))
        loads = (heavy, light)
        heavy.wait_for_more(2 * RATE)

        start = time.monotonic()
        steady = admitted(loads, start, 5)
        heavy.urls, light.urls = [second], [first]
        across_the_swap = admitted(loads, start, 10)

        bridge.stop()
        start = time.monotonic()
        alone = admitted(loads, start, 3)
        # Without their shares, two busy gateways would now admit twice the limit.
        heavy.urls = [first, second]
        both_busy = admitted(loads, start + 3, 4)

    rates = {"steady": steady, "swap": across_the_swap, "alone": alone, "both busy": both_busy}
    print(f"Admitted a second, of {RATE}: {rates}")
    assert rates == dict.fromkeys(rates, pytest.approx(RATE, rel=0.15))
    assert {failure.status for load in loads for failure in load.failures} == {429}
