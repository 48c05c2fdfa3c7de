import json
import socket

import pytest
import yaml

from tests.support.callers import PROTOCOLS, bearer, call, key, secret
from tests.support.process import ROOT, eventually

GATE = {"filters": [{"use": "tests.apps.plugins:Gate", "with": {"password": "sesame"}}]}


def logged(gateway):
    return [json.loads(line) for line in gateway.log.split("\n")[:-1] if line.startswith("{")]


def test_a_plug_in_takes_part_in_every_phase(door, configure, http):
    configure([key("a")], {"outer": GATE})
    facts = ["http POST /page", "websocket GET /page", "grpc POST /gatewaytest.Echo/Unary"]
    for protocol, expected in zip(PROTOCOLS, facts, strict=True):
        assert call(door, protocol, "outer", bearer("a")).status == 403
        answer = call(door, protocol, "outer", bearer("a") | {"x-pass": "sesame"})
        assert answer.received("x-facts") == [f"{expected} outer a"]
        assert answer.received("x-gateway-key-name") == ["a"]
    admitted = http.get(f"{door.url}/outer/page", headers=bearer("a") | {"x-pass": "sesame"})
    assert admitted.headers["x-gate"] == "200 yes"
    eventually(lambda: any((e.get("seen"), e.get("ended")) == (7, "200") for e in logged(door)))
    labels = 'application="outer",event="refused",plugin="tests.apps.plugins:Gate"'

    def counted():
        lines = http.get(f"{door.admin_url}/metrics").text.splitlines()
        ours = [line for line in lines if all(part in line for part in labels.split(","))]
        return [float(line.split()[-1]) for line in ours]

    eventually(lambda: counted() == [3])


@pytest.mark.parametrize("expect", ["", "Expect: 100-continue\r\n"])
def test_a_guard_that_waits_still_refuses_before_the_body(door, configure, provider, expect):
    configure(apps={"outer": GATE, "inner": {"forward_auth": provider.forward_auth()}})
    for path, status in (("/outer", b"403"), ("/outer/inner", b"302")):
        with socket.create_connection((door.host, door.port), 30) as sock:
            head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: 9000000\r\n{expect}\r\n"
            sock.sendall(head.encode())
            assert sock.recv(12) == b"HTTP/1.1 " + status


def test_the_example_and_a_plug_in_that_exits(start_gateway, tmp_path):
    example = ROOT / "examples/plugins"
    (tmp_path / "tenants.py").write_text((example / "tenants.py").read_text())
    config = yaml.safe_load((example / "gateway.yaml").read_text())
    config["apps"]["inner"] = {"auth": "none", "filters": [{"use": "tests.apps.plugins:Faulty"}]}
    (tmp_path / "gateway.yaml").write_text(yaml.safe_dump(config))
    variables = {"ADA_KEY": secret("ada"), "BOB_KEY": secret("bob")}
    gateway = start_gateway(config=tmp_path / "gateway.yaml", env=variables)
    assert call(gateway, "http", "outer", bearer("ada")).received("x-tenant") == ["acme"]
    assert call(gateway, "http", "outer", bearer("bob")).status == 402
    workers = gateway.workers()
    for fault in ("exits", "exits_later"):
        assert call(gateway, "http", "inner", {"x-do": fault}).status == 500
        assert call(gateway, "http", "inner").status == 200
    assert gateway.workers() == workers
