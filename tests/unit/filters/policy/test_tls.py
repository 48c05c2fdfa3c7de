import contextlib
import http.client
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from websockets.exceptions import WebSocketException

from tests.support.authority import Authority
from tests.support.callers import PROTOCOLS, Caller
from tests.support.gateways import Gateway
from tests.support.process import eventually

NO_CONNECTION = (OSError, http.client.HTTPException, WebSocketException, grpc.RpcError)


def connects(gateway, protocol, authority=None, identity=None):
    try:
        with Caller(gateway, protocol, authority, identity) as caller:
            return caller.call("outer").status == 200
    except NO_CONNECTION:
        return False


@contextlib.contextmanager
def serving(folder, bridge, **more):
    authority = Authority(folder)
    cert, key = authority.issue("server")
    config = {"tls": {"cert": cert, "key": key, **more}}
    with Gateway(folder, bridges=[bridge], config=config) as gateway:
        gateway.wait_until_ready()
        yield SimpleNamespace(gateway=gateway, authority=authority, folder=folder, config=config)
        assert "Traceback" not in gateway.log


@pytest.fixture(scope="module")
def mutual(encrypted_bridge, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutual")
    clients = Authority(folder, "clients")
    with serving(folder, encrypted_bridge, client_ca=clients.ca.name) as site:
        site.identity = clients.issue("client")
        yield site


def test_only_a_client_with_a_certificate_connects(mutual, protocol):
    gateway, authority = mutual.gateway, mutual.authority
    with Caller(gateway, protocol, authority, mutual.identity) as caller:
        seen = caller.call("outer").seen
    assert seen.get("scheme") == {"http": "https", "websocket": "wss", "grpc": None}[protocol]
    assert not connects(gateway, protocol, authority)
    assert not connects(gateway, protocol, authority, authority.issue("from-another-authority"))
    assert not connects(gateway, protocol)


def test_a_new_client_authority_is_picked_up(mutual):
    old, mutual.identity = mutual.identity, Authority(mutual.folder, "clients").issue("next")
    for protocol in PROTOCOLS:
        eventually(
            lambda p=protocol: connects(mutual.gateway, p, mutual.authority, mutual.identity)
        )
        assert not connects(mutual.gateway, protocol, mutual.authority, old)


def test_renewal_keeps_open_connections(encrypted_bridge, tmp_path):
    with serving(tmp_path, encrypted_bridge) as site, contextlib.ExitStack() as stack:
        gateway, old = site.gateway, site.authority
        # These trust the old authority alone, so none of them could connect again.
        callers = [stack.enter_context(Caller(gateway, protocol, old)) for protocol in PROTOCOLS]
        assert [caller.call("outer").status for caller in callers] == [200] * 3

        # Half a renewal: the certificate no longer matches the key.
        Path(site.config["tls"]["cert"]).write_bytes(old.ca.read_bytes())
        gateway.wait_for(lambda: "needs a PEM certificate and its key" in gateway.log)
        assert all(connects(gateway, protocol, old) for protocol in PROTOCOLS)

        def renew(name):
            new = Authority(tmp_path, name)
            new.issue("server")
            eventually(lambda: all(connects(gateway, protocol, new) for protocol in PROTOCOLS))
            assert not any(connects(gateway, protocol, old) for protocol in PROTOCOLS)
            assert [caller.call("outer").status for caller in callers] == [200] * 3

        renew("second")
        gateway.write_config(site.config | {"mistake": 1})
        gateway.wait_for(lambda: "mistake: is not a known name" in gateway.log)
        renew("third")


def test_a_gateway_with_tls_refuses_a_plaintext_bridge(bridge, tmp_path):
    cert, key = Authority(tmp_path).issue("server")
    with Gateway(tmp_path, bridges=[bridge], config={"tls": {"cert": cert, "key": key}}) as gateway:
        assert gateway.wait() == 1
        assert "does not offer TLS; start the bridge with --encrypt" in gateway.log
