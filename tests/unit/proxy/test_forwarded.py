import pytest

from gateway.base.request import HTTP, Request
from gateway.proxy.client_address import TrustedProxies


@pytest.mark.parametrize(
    ("peer", "values", "client"),
    [
        ("10.0.0.1", ["203.0.113.9"], ("203.0.113.9", 0)),
        ("10.0.0.1", ["10.0.0.9, 203.0.113.9:81, 10.0.0.2"], ("203.0.113.9", 81)),
        ("10.0.0.1", ["198.51.100.1", "203.0.113.9"], ("203.0.113.9", 0)),
        ("10.0.0.1", ["10.0.0.3, 10.0.0.2"], ("10.0.0.3", 0)),
        ("10.0.0.1", ["[2001:db8::1]:81"], ("2001:db8::1", 81)),
        ("10.0.0.1", ["2001:db8::1"], ("2001:db8::1", 0)),
        ("10.0.0.1", [""], ("10.0.0.1", 5)),
        ("::ffff:10.0.0.1", ["203.0.113.9"], ("203.0.113.9", 0)),
        ("10.1.0.1", ["10.0.0.2"], ("10.1.0.1", 5)),
    ],
)
def test_the_client_is_the_last_stranger_in_the_chain(peer, values, client):
    headers = [(b"x-forwarded-for", value.encode()) for value in values]
    request = Request(HTTP, "GET", b"/", b"", headers, "1.1", "http", (peer, 5), None)
    TrustedProxies(["10.0.0.0/16"], is_configured=False).apply(request)
    assert request.client == client
    assert len(request.headers) == len(values)
