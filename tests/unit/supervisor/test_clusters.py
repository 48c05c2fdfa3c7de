"""A real gateway in front of two stand-in clusters."""

import contextlib
import re
import time

import grpc
import httpx
import pytest

from gateway.config.changes import without_restart
from gateway.config.schema import Config
from gateway.control.records import AppRecord, ClusterOptions, LlmApp, Snapshot
from gateway.supervisor.clusters import union
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.support import watch
from tests.support.callers import bearer, key
from tests.support.gateways import Gateway, last_words, status_of
from tests.support.load import Load
from tests.support.process import eventually
from tests.unit.stand_in import App, StandInCluster
from tests.unit.worker.process.conftest import ProbeWithoutServe


class Versioned(ProbeWithoutServe):
    def identity(self):
        return {"version": self.version}

    async def Unary(self, note, *_, **__):
        return Note(text=self.version)


@pytest.fixture
def clusters():
    """Each has /probe, and an application with its own name."""
    with contextlib.ExitStack() as stack:

        def start(name):
            probe = Versioned(name)
            apps = [App(app, f"/{app}", probe.asgi, probe) for app in ("probe", name)]
            return stack.enter_context(StandInCluster(apps, session=name))

        yield {name: start(name) for name in ("blue", "green")}


def weighted(clusters, **weights):
    entries = [
        {"name": n, "bridges": [clusters[n].address], "weight": w} for n, w in weights.items()
    ]
    return {"clusters": entries, "cluster_header": "x-cluster"}


def settles_on(load, *names):
    eventually(lambda: {success.version for success in load.wait_for_more(40)} == set(names))


def test_weights_and_clusters_reload_with_no_failure(clusters, tmp_path):
    config = weighted(clusters, blue=100)
    with Gateway(tmp_path, "--access-log", "text", config=config) as gateway:
        url = gateway.wait_until_ready().url
        with (
            Load(f"{url}/probe") as load,
            httpx.stream("GET", f"{url}/probe/stream?count=40&pause=0.1") as stream,
        ):
            settles_on(load, "blue")
            # One edit both adds a cluster and removes the one that serves.
            gateway.write_config(weighted(clusters, green=100))
            settles_on(load, "green")
            assert status_of(f"{url}/blue") == 404
            assert stream.read().count(b"data") == 40
            gateway.write_config(weighted(clusters, blue=50, green=50))
            settles_on(load, "blue", "green")
            gateway.write_config(weighted(clusters, blue=100, green=0))
            settles_on(load, "blue")
        assert load.failures == []
        assert set(httpx.get(f"{url}/-/routes").json()) == {"/probe", "/blue", "/green"}

        for name, count in load.count("version").items():
            labels = {"cluster": name, "application": "probe", "status_code": "200"}
            counted = watch.metric(gateway, "gateway_cluster_requests_total", **labels)
            assert counted == count + (name == "blue")  # and the stream
        assert watch.metric(gateway, "gateway_cluster_weight", cluster="blue") == 100
        printed = watch.status_command(gateway)
        assert re.search(rf"green +{clusters['green'].address} +- +probe +- +0 +1 ", printed)
        # One column counts the requests since the start, and the other those that are open now.
        assert (printed.count("REQUESTS"), printed.count("ONGOING")) == (1, 1)
        assert "application=probe route=/probe cluster=green" in gateway.log
        assert "Traceback" not in gateway.log


def test_an_edit_that_only_removes_a_cluster_fails_no_request(clusters, tmp_path):
    """This is the last step of a blue/green upgrade. The reload itself removes the cluster."""
    with Gateway(tmp_path, config=weighted(clusters, blue=0, green=100)) as gateway:
        url = gateway.wait_until_ready().url
        with (
            Load(f"{url}/probe") as load,
            httpx.stream("GET", f"{url}/blue/stream?count=30&pause=0.1") as stream,
        ):
            gateway.write_config(weighted(clusters, green=100))
            eventually(lambda: status_of(f"{url}/blue") == 404)
            assert stream.read().count(b"data") == 30
            load.wait_for_more(40)
        assert load.failures == []
        assert [each["name"] for each in watch.status(gateway)["clusters"]] == ["green"]
        assert "Traceback" not in gateway.log


def test_an_edit_to_a_wrong_bridge_is_served_through_but_warned_of(clusters, tmp_path):
    def warns():
        return any("has left the file" in each for each in watch.status(gateway)["warnings"])

    with Gateway(tmp_path, config=weighted(clusters, blue=1)) as gateway:
        url = gateway.wait_until_ready().url
        gateway.write_config({"clusters": [{"name": "blue", "bridges": ["127.0.0.1:1"]}]})
        eventually(warns)
        assert status_of(f"{url}/blue") == 200
        gateway.write_config(
            {"clusters": [{"name": "blue", "bridges": [clusters["green"].address]}]}
        )
        eventually(lambda: status_of(f"{url}/green") == 200 and not warns())


def test_a_callers_limit_holds_across_clusters(clusters, tmp_path):
    keys = [key("a", requests_per_second=0.001, burst=3)]
    with Gateway(tmp_path, config=weighted(clusters, blue=1, green=1) | {"keys": keys}) as gateway:
        url = f"{gateway.wait_until_ready().url}/probe"
        asked = [bearer("a") | {"x-cluster": name} for name in ["blue", "green"] * 3]
        assert [httpx.get(url, headers=h).status_code for h in asked] == [200] * 3 + [429] * 3


@pytest.mark.parametrize("form", ["bridges", "clusters"])
def test_traffic_stays_with_replicas_that_answer(clusters, tmp_path, form):
    blue = clusters["blue"]
    options = {"bridges": clusters.values()}
    if form == "clusters":
        options = {"config": weighted(clusters, blue=1, green=0)}
    with Gateway(tmp_path, **options) as gateway:
        url = gateway.wait_until_ready().url
        with Load(f"{url}/probe", f"{url}/blue") as load:
            blue.contact_age = 60  # as when its controller is frozen
            eventually(lambda: watch.status(gateway)["table_age_seconds"] > 59)
            time.sleep(2.5)  # The gateway looks for a better bridge every 2 s.
            blue.stop_bridge()
            eventually(lambda: watch.status(gateway)["bridge"] != blue.address)
            load.wait_for_more(200)
        assert (load.failures, set(load.count("version"))) == ([], {"blue"})
        assert status_of(f"{url}/-/healthz") == 200

        blue.__exit__()
        eventually(lambda: httpx.get(f"{url}/probe").text.count("green"))
        assert status_of(f"{url}/-/healthz") == 200
        assert "Traceback" not in gateway.log


def test_a_gateway_whose_cluster_is_deleted_says_so(clusters, tmp_path):
    blue = clusters["blue"]
    with Gateway(tmp_path, bridges=[blue]) as gateway:
        url = gateway.wait_until_ready().url
        blue.contact_age = 17  # This skips most of the 20 s that the gateway waits.
        eventually(lambda: watch.status(gateway)["table_age_seconds"] > 16)
        blue.__exit__()
        assert httpx.get(f"{url}/probe", timeout=13).status_code == 503
        assert status_of(f"{url}/-/healthz") == status_of(f"{gateway.admin_url}/ready") == 503
        assert status_of(f"{gateway.admin_url}/live") == 200
        assert watch.application(gateway, "probe")["state"] == "unhealthy"


def test_the_status_does_not_count_the_replicas_of_a_dead_cluster(clusters, tmp_path):
    def counted():
        (deployment,) = watch.application(gateway, "blue")["deployments"]
        (replica,) = deployment["replicas"]
        by_cluster = {
            cluster["name"]: sum(app["replicas"] for app in cluster["applications"])
            for cluster in watch.status(gateway)["clusters"]
        }
        return by_cluster, deployment["running_replicas"], deployment["capacity"], replica["link"]

    with Gateway(tmp_path, config=weighted(clusters, blue=1, green=1)) as gateway:
        gateway.wait_until_ready()
        assert counted() == ({"blue": 2, "green": 2}, 1, 1000, "idle")
        clusters["blue"].__exit__()
        eventually(lambda: not watch.metric(gateway, "gateway_cluster_reachable", cluster="blue"))
        assert counted() == ({"blue": 0, "green": 2}, 0, None, "unreachable")


def test_a_cluster_that_never_answers_holds_up_no_other(clusters, tmp_path):
    clusters["blue"].__exit__()
    with Gateway(tmp_path, config=weighted(clusters, blue=1, green=0)) as gateway:
        assert status_of(f"{gateway.wait_until_ready().url}/probe") == 200
        assert "The cluster blue does not answer" in watch.status(gateway)["warnings"][0]


def test_clusters_and_a_bridge_are_refused_together(clusters, tmp_path):
    gateway = Gateway(tmp_path, bridges=["127.0.0.1:1"], config=weighted(clusters, blue=1))
    assert "leave out --bridge" in last_words(gateway)


A, B = {"name": "a", "bridges": ["a:1"]}, {"name": "b", "bridges": ["b:1"]}


@pytest.mark.parametrize(
    ("clusters", "message"),
    [
        ([A, B | {"name": "a"}], "name"),
        ([A, A | {"name": "b"}], "bridge"),
        ([A | {"weight": 0}], "a weight above 0"),
        ([A | {"bridges": ["a"]}], "HOST:PORT"),
        ([A | {"bridges": ["http://a:1"]}], "HOST:PORT"),
        ([A | {"bridges": ["a:1,b:2"]}], "HOST:PORT"),
        ([A | {"bridges": ["a..b:1"]}], "not a host name"),
        ([], "cluster_header needs clusters"),
    ],
)
def test_mistakes_in_the_file(clusters, message):
    with pytest.raises(ValueError, match=message):
        Config(clusters=clusters, cluster_header="x-cluster")


def test_the_first_and_the_last_cluster_need_a_restart():
    for old, new in ((Config(), Config(clusters=[A])), (Config(clusters=[A]), Config())):
        config, waiting = without_restart(old, new)
        assert (config.clusters, len(waiting)) == (old.clusters, 1)


def test_the_union_bypasses_no_clusters_checks_and_gives_a_route_one_owner():
    plain = {"llm": AppRecord("/", "I", llm=LlmApp((), False)), "old": AppRecord("/shop", "I")}
    strict = {"llm": AppRecord("/", "I", llm=LlmApp((), True)), "new": AppRecord("/shop", "I")}
    options = ClusterOptions(has_middleware=True, finds_models=False)
    merged = union([Snapshot(ClusterOptions(), apps=plain), Snapshot(options, apps=strict)])
    assert (merged.options, list(merged.apps)) == (options, ["llm", "old"])
    assert merged.apps["llm"].llm.customised


def test_grpc_and_the_fallback_reach_the_chosen_cluster(clusters, tmp_path):
    config = weighted(clusters, blue=1, green=0) | {"apps": {"green": {"via": "proxy"}}}
    with Gateway(tmp_path, config=config) as gateway:
        answer = httpx.get(f"{gateway.wait_until_ready().url}/green").json()
        assert answer["version"] == "green"
        with grpc.insecure_channel(gateway.grpc) as channel:
            for name, chosen in (("blue", ()), ("green", [("x-cluster", "green")])):
                metadata = [("application", "probe"), *chosen]
                assert EchoStub(channel).Unary(Note(text="?"), metadata=metadata).text == name
