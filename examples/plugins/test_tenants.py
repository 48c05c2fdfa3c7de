from tenants import Tenants

from gateway.plugin import Request

plugin = Tenants(members={"acme": ["ada"], "initech": ["bob"]}, suspended=["initech"])


def test_a_client_cannot_choose_its_tenant():
    request = Request("POST", "/predict", caller="ada", headers={"X-Tenant": "initech"})
    assert plugin.on_request(request) is None
    assert request.headers["x-tenant"] == "acme"


def test_a_suspended_tenant_is_refused_and_counted():
    request = Request(caller="bob")
    assert plugin.on_request(request).status == 402
    assert request.counts == {"suspended": 1}
