"""The policies that depend on what Serve or a real bridge does. tests/unit/policy has the rest."""

import contextlib
import time

import pytest

from tests.support.callers import bearer, call, key
from tests.support.gateways import TOKEN, Bridge, Gateway
from tests.support.load import Load
from tests.support.process import eventually
from tests.unit.policy import test_guard_matrix as guards
from tests.unit.policy import test_headers as headers
from tests.unit.policy import test_hosts as hosts
from tests.unit.policy import test_keys as keys
from tests.unit.policy import test_split_and_mirror as splits

ID_HEADERS = ("x-request-id", "request_id")
ADMIN_PAGES = ("/", "/status", "/metrics")
RATE = 40

# Serve's proxy reads paths, metadata and forwarded headers in its own way, so these tests run
# against the real one too.
test_paths = keys.test_no_spelling_of_a_path_reaches_a_guarded_application
test_metadata = keys.test_no_metadata_reaches_a_guarded_application
test_key_names = keys.test_the_application_gets_the_name_and_not_the_key
test_trusted_clients = headers.test_a_trusted_proxy_is_believed
test_untrusted_clients = headers.test_anyone_else_is_not
test_hosts_prefix = hosts.test_through_the_proxy_the_urls_with_its_prefix_work_too
test_split_paths = splits.test_the_target_sees_its_own_paths
test_split_reach = splits.test_a_split_through_the_proxy_reaches_nothing_but_its_target


@pytest.fixture
def via():
    return "proxy"


@pytest.mark.parametrize("via", ["link", "proxy"])
def test_no_way_gets_round_a_key(door, configure, provider, journal, via):
    guards.test_no_way_gets_round_a_guard(door, configure, provider, journal, "key", via)


def test_the_urls_that_fastapi_generates_are_right(door, configure, api, http):
    configure(apps={"api": {"hosts": ["api.example.com"]}})
    door.wait_for_route("/api/counts")
    redirect = http.get(f"{door.url}/counts/", headers={"host": "api.example.com"})
    assert redirect.headers["location"] == "http://api.example.com/counts"
    assert "url: '/openapi.json'" in http.get(f"{door.url}/docs", headers=hosts.HOST).text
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
