import pytest

from gateway.base.request import HTTP, Request
from gateway.base.stream import BadResponse
from gateway.transport.http1.response import ResponseEncoder


def start(encoder, headers=(), data=b"", end_stream=True, method="GET", version="1.1"):
    request = Request(HTTP, method, b"/", b"", [], version, "http", None, None)
    output = encoder.start(request, True, 200, headers, b"", data, end_stream)
    return output.removeprefix(b"HTTP/1.1 200 OK\r\n")


@pytest.mark.parametrize("name", [b"x-request-id", b"other"])
def test_a_value_may_hold_no_control_character_but_a_tab(name):
    for byte in range(256):
        value = b"a%cb" % byte
        if byte == 0x7F or (byte < 0x20 and byte != 0x09):
            with pytest.raises(BadResponse):
                start(ResponseEncoder(), [(name, value)])
        else:
            assert start(ResponseEncoder(), [(name, value)]).startswith(name + b": " + value)


@pytest.mark.parametrize("size", [0, 1, 2047, 2048])
def test_a_length_is_written_once_whether_or_not_it_was_declared(size):
    declared, body = (b"content-length", b"%d" % size), bytes(size)
    for headers in ([], [declared], [declared, declared]):
        assert start(ResponseEncoder(), headers, body) == b"%s: %s\r\n\r\n%s" % (*declared, body)
    with pytest.raises(BadResponse):
        start(ResponseEncoder(), [declared, (b"content-length", b"7")], body)


@pytest.mark.parametrize(
    "earlier",
    [
        {"method": "HEAD", "headers": [(b"content-length", b"9")]},
        {"end_stream": False},
        {"end_stream": False, "version": "1.0"},
        {"headers": [(b"connection", b"close")]},
    ],
)
def test_a_response_inherits_nothing_from_the_one_before(earlier):
    encoder = ResponseEncoder()
    start(encoder, **earlier)
    head = start(encoder, [(b"content-length", b"2")], b"o", end_stream=False)
    assert head + encoder.body(b"k", True) == b"content-length: 2\r\n\r\nok"
