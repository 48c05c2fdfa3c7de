import contextlib

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.wire import messages
from gateway.wire.channel import (
    BlockDecoder,
    encode_attachment_start,
    encode_block,
    encode_bulk_start,
)
from gateway.wire.frames import NUMBERS, Attachment, Data, ProtocolError
from tests.unit.splits import splits

fields = st.none() | st.booleans() | st.integers(0, 2**63) | st.text() | st.binary()
frames = st.lists(fields, max_size=5).map(tuple)


def block(frames):
    packed = [msgpack.packb(frame) for frame in frames]
    return encode_block(packed, sum(map(len, packed)))


def decode(pieces):
    """Each piece is overwritten once it has been fed, as a channel's buffer is."""
    decoder, decoded = BlockDecoder(2**20), []
    for piece in map(bytearray, pieces):
        decoded += decoder.feed(memoryview(piece))
        piece[:] = b"?" * len(piece)
    return decoded


@given(st.lists(st.lists(frames, max_size=4), max_size=4), st.data())
def test_frames_survive_any_split(blocks, data):
    pieces = data.draw(splits(b"".join(map(block, blocks))))
    assert decode(pieces) == [frame for frames in blocks for frame in frames]


@given(st.binary(min_size=1), st.booleans(), st.data())
def test_a_bulk_block_reads_as_data_frames_under_any_split(body, more, data):
    start = encode_bulk_start(2**40, len(body), more)
    pieces = data.draw(splits(block([("before",)]) + start + body + block([("after",)])))
    first, *middle, last = decode(pieces)
    assert (first, last) == (("before",), ("after",))
    assert {frame[:2] for frame in middle} == {(NUMBERS[Data], 2**40)}
    assert b"".join(frame[2] for frame in middle) == body
    assert [frame[3] for frame in middle] == [True] * (len(middle) - 1) + [more]


@given(st.lists(st.binary(min_size=1), max_size=3), st.data())
def test_attachments_arrive_whole_whether_read_in_place_or_fed(sent, data):
    decoder, decoded = BlockDecoder(64), []
    decoder.takes_attachments = True
    stream = b"".join(encode_attachment_start(7, len(each)) + each for each in sent)
    for piece in data.draw(splits(stream + block([("after",)]))):
        if room := decoder.room_in_attachment():
            with room:
                size = min(len(room), len(piece))
                room[:size], piece = piece[:size], piece[size:]
                decoder.filled(size)
        decoded += decoder.feed(memoryview(piece))
    assert decoded == [*((NUMBERS[Attachment], 7, each) for each in sent), ("after",)]


def test_only_a_link_for_handle_calls_takes_attachments():
    with pytest.raises(ProtocolError, match="over the limit"):
        decode([encode_attachment_start(1, 1)])


@given(st.binary(min_size=1, max_size=64))
def test_a_garbled_block_is_frames_or_a_protocol_error(content):
    with contextlib.suppress(ProtocolError):
        decoded = BlockDecoder(64).feed(len(content).to_bytes(4, "big") + content)
        assert tuple(decoded) == msgpack.unpackb(content, use_list=False) or "nan" in str(decoded)


def test_an_oversized_block_is_refused_by_its_length_alone():
    decoder = BlockDecoder(100)
    assert decoder.feed(b"\0\0") == []
    with pytest.raises(ProtocolError, match="101 bytes"):
        decoder.feed(b"\0\x65")


def test_blocks_and_messages_have_the_documented_bytes():
    assert block([(3, 7, True)]).hex() == "00000009dd00000001930307c3"
    assert messages.encode(messages.TEXT, b"hi").hex() == "01000000026869"


@given(st.lists(st.tuples(st.integers(0, 4), st.binary())), st.data())
def test_messages_survive_any_split(sent, data):
    decoder = messages.MessageDecoder()
    pieces = data.draw(splits(b"".join(messages.encode(*message) for message in sent)))
    assert [record for piece in pieces for record in decoder.feed(piece)] == sent


def test_a_status_may_have_unknown_fields():
    status = ("OK", "", (("name", b"value"),))
    assert messages.decode_status(msgpack.packb((*status, "later"))) == status


@pytest.mark.parametrize(
    "fields",
    [
        "OK!",
        ("OK", ""),
        (0, "", ()),
        ("OK", b"", ()),
        ("OK", "", ""),
        ("OK", "", ["ab"]),
        ("OK", "", [("a", "b"), ("a",)]),
    ],
)
def test_a_garbled_status_is_an_error(fields):
    with pytest.raises(ValueError):
        messages.decode_status(msgpack.packb(fields))
