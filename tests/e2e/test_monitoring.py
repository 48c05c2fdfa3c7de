"""Every query in deploy/monitoring, against a real Prometheus, after real trouble."""

import contextlib
import json
import re

import grpc
import pytest
import yaml

from tests.apps import pipeline
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.apps.models import Scripted
from tests.apps.probe import deployment
from tests.support.load import Load
from tests.support.openai_client import HELLO
from tests.support.process import eventually
from tests.support.prometheus import MONITORING, Prometheus

pytestmark = [pytest.mark.ci, pytest.mark.needs("prometheus")]

DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
[GROUP] = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
RULES = {rule["alert"]: rule["expr"] for rule in GROUP["rules"]}
VARIABLES = {"$job": "gateway", "$application": ".+", "$__rate_interval": "1m"}

PROVOKED = {
    "GatewayApplicationOnFallback",
    "GatewayHttpErrors",
    "GatewayGrpcErrors",
    "GatewaySheddingLoad",
    "GatewayServiceSlow",
}


def filled(query):
    return re.sub(r"\$\w+", lambda match: VARIABLES[match[0]], query)


@pytest.fixture(scope="module")
def troubled(api, deploy, start_module_gateway):
    deploy(pipeline=pipeline.build, llm=lambda: deployment(Scripted).bind())
    models = [{"id": "small", "app": "llm", "server": "Scripted"}]
    return start_module_gateway(
        config={"apps": {"api": {"via": "proxy"}}, "limits": {"max_queued": 2}, "models": models}
    )


@pytest.fixture(scope="module")
def prometheus(troubled, tmp_path_factory):
    with Prometheus(tmp_path_factory.mktemp("prometheus"), troubled) as prometheus:
        yield prometheus


@pytest.fixture(scope="module")
def trouble(troubled, gateway, http):
    """Keeps `single` overloaded, and returns a function that causes one of each other fault."""

    def cause():
        http.get(f"{troubled.url}/probe/fail")
        http.get(f"{troubled.url}/pipeline")
        prompt = {"model": "small", "messages": HELLO, "stream": True}
        http.post(f"{troubled.url}/llm/v1/chat/completions", json=prompt)
        # Through another gateway, so that the replica turns this one's requests away.
        http.get(f"{gateway.url}/single?sleep=0.1")
        with contextlib.suppress(grpc.RpcError):
            EchoStub(channel).Unary(Note(text="fail"), metadata=[("application", "probe")])

    with (
        grpc.insecure_channel(troubled.grpc) as channel,
        Load(f"{troubled.url}/single?sleep=0.1", clients=5, pause=0.05),
    ):
        yield cause


def wait_for_data(prometheus, queries, trouble):
    def all_answer():
        trouble()
        assert [query for query in queries if not prometheus.query(query)] == []
        return True

    eventually(all_answer, interval=0.5)


def active_alerts(prometheus):
    alerts = prometheus.get("alerts")["alerts"]
    return {alert["labels"]["alertname"]: alert["annotations"]["summary"] for alert in alerts}


def test_every_dashboard_query_has_data(prometheus, trouble):
    queries = [filled(t["expr"]) for panel in DASHBOARD["panels"] for t in panel["targets"]]
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            queries.append(f"{filled(series)} unless on ({label}) vector(1)")
    wait_for_data(prometheus, queries, trouble)


def test_rays_own_panels_have_data(prometheus, trouble):
    from ray.dashboard.modules.metrics.dashboards.serve_dashboard_panels import (
        SERVE_GRAFANA_PANELS,
    )

    ours = re.compile(r"ray_serve_(num_(ongoing_)?)?\(?(http|grpc)|deployment_queued")
    queries = [
        re.sub(r"\$\w+", ".*", target.expr.format(global_filters=""))
        for panel in SERVE_GRAFANA_PANELS
        for target in panel.targets
        if ours.search(target.expr)
    ]
    assert len(queries) > 10
    wait_for_data(prometheus, queries, trouble)


def test_alerts_notice_the_trouble_and_nothing_else(prometheus, trouble):
    def provoked():
        trouble()
        alerts = active_alerts(prometheus)
        assert alerts.keys() == PROVOKED
        return alerts

    assert eventually(provoked, interval=0.5)["GatewayApplicationOnFallback"] == (
        "api goes through Serve's proxy, because the configuration says via: proxy."
    )
    # The quiet rules must at least look at series that exist: turned round, each one matches.
    for name in RULES.keys() - PROVOKED:
        assert prometheus.query(re.sub(r"(==|>) [\d.]+", ">= 0", RULES[name])), name


def test_alerts_notice_a_dead_worker_a_refused_file_and_a_dead_gateway(prometheus, troubled):
    eventually(lambda: prometheus.query("gateway_worker_restarts_total == 0"))
    troubled.workers()[0].kill()
    eventually(lambda: "GatewayWorkerRestarted" in active_alerts(prometheus))
    troubled.write_config({"mistake": 1})
    eventually(lambda: "(refused)" in active_alerts(prometheus).get("GatewayConfigPending", ""))
    troubled.stop()
    eventually(lambda: "GatewayDown" in active_alerts(prometheus))
