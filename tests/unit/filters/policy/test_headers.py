"""CORS, and an application's own limits."""

import pytest

from tests.support.callers import bearer, call, key

SITE = "https://app.example.com"
ALLOW_ORIGIN = "access-control-allow-origin"


def preflight(http, door, origin=SITE, method="POST", headers="Authorization", **more):
    asked = {"access-control-request-method": method, "access-control-request-headers": headers}
    return http.options(f"{door.url}/outer/page", headers={"origin": origin, **asked, **more})


def test_the_gateway_answers_a_preflight_without_a_key(door, configure, http, journal, via):
    cors = {"origins": [SITE], "methods": ["post"], "headers": ["authorization"], "max_age": "2m"}
    configure([key("a")], {"outer": {"cors": cors | {"credentials": True}}}, via)
    allowed = preflight(http, door, **journal.headers)
    assert allowed.status_code == 204
    assert {
        ALLOW_ORIGIN: SITE,
        "access-control-allow-methods": "POST",
        "access-control-allow-headers": "Authorization",
        "access-control-allow-credentials": "true",
        "access-control-max-age": "120",
    }.items() <= allowed.headers.items()
    assert journal.entries("outer") == []
    for change in ({"origin": SITE + ".invalid"}, {"method": "PUT"}, {"headers": "x-other"}):
        assert preflight(http, door, **change).status_code == 403
    assert http.options(f"{door.url}/outer/page", headers={"origin": SITE}).status_code == 401


def test_responses_carry_the_gateways_cors_headers_alone(door, configure, http, via):
    configure([key("a")], {"outer": {"cors": {"origins": [SITE]}}}, via)

    def allowed(path, headers):
        return http.get(door.url + path, headers=headers).headers.get_list(ALLOW_ORIGIN)

    assert allowed("/outer/page", bearer("a") | {"origin": SITE}) == [SITE]
    assert allowed("/outer/page", {"origin": SITE}) == [SITE], "a page must be able to read a 401"
    assert allowed("/outer/page", bearer("a") | {"origin": "https://other.example"}) == []
    assert allowed("/outer/inner/page", bearer("a") | {"origin": SITE}) == ["https://own.example"]
    assert call(door, "http", "outer", bearer("a")).headers["vary"] == "origin"


def test_a_websocket_from_another_origin_is_refused(door, configure, via):
    configure(apps={"outer": {"cors": {"origins": [SITE]}}}, via=via)
    origins = ({"origin": SITE}, {}, {"origin": "https://other.example"})
    assert [call(door, "websocket", "outer", o).status for o in origins] == [200, 200, 403]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_client_cannot_extend_the_configured_timeout(door, configure, protocol, via, journal):
    configure(apps={"outer": {"timeout": "200ms"}}, via=via)
    headers = journal.holding_in("outer") | {"x-request-timeout-seconds": "0"}
    assert call(door, protocol, "outer", headers).status == 408


def test_max_body_is_per_application(door, configure, http, via):
    configure(apps={"outer": {"max_body": "1 KiB"}}, via=via)
    assert call(door, "http", "outer", body=bytes(1024)).status == 200
    assert call(door, "http", "outer", body=bytes(1025)).status == 413
    assert http.post(f"{door.url}/outer/page", content=iter([bytes(600)] * 2)).status_code == 413
    assert call(door, "http", "inner", body=bytes(1025)).status == 200
