"""A value arrives on the link as it does through Ray's own serializer."""

import pickle
from unittest import mock

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from ray import cloudpickle
from ray.serve._private.common import RequestMetadata, RequestProtocol

from gateway.ray_compat.handles import values

LARGE = values.MIN_ATTACHMENT

arrays = npst.arrays(
    npst.scalar_dtypes() | npst.unicode_string_dtypes(max_len=2),
    npst.array_shapes(min_dims=0, min_side=0, max_side=3),
)
views = arrays | arrays.map(numpy.transpose) | arrays.map(lambda a: a[::2] if a.ndim else a)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | views
nested = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(st.text(max_size=2) | st.integers(), inner, max_size=3)
    ),
    max_leaves=4,
)


def on_link(value):
    return values.decode(values.encode(value))


def through_ray(value):
    return values.decode(values.pack((False, *values._split_objects(value))))


def describe(value):
    if isinstance(value, numpy.ndarray):
        flags = [value.flags[name] for name in ("WRITEABLE", "C", "F", "ALIGNED")]
        return type(value), value.dtype, value.dtype.metadata, value.shape, flags, value.tobytes()
    if isinstance(value, dict):
        return [(describe(key), describe(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [describe(item) for item in value]
    return type(value), repr(value)


@given(nested)
def test_any_value_arrives_as_through_ray(value):
    assert describe(on_link(value)) == describe(through_ray(value))


@pytest.mark.parametrize(
    "array",
    [
        numpy.ma.masked_array([1, 2], [True, False]),
        numpy.array([1, "a"], dtype=object),
        numpy.zeros(2, numpy.dtype(float, metadata={"unit": "m"})),
        numpy.zeros(2, [("x", "i4")]),
    ],
)
def test_unusual_arrays_are_left_to_pickle(array):
    with pytest.raises(TypeError):
        values._split_plain(array)
    assert repr(on_link(array)) == repr(array)


def test_an_array_that_was_loaded_from_a_pickle_is_plain():
    weights = pickle.loads(pickle.dumps(numpy.ones(3, "f4")))
    assert len(values._split_plain(2 * weights)[1]) == 1


def test_an_array_that_appears_twice_stays_one_object():
    one, other = numpy.ones(2), numpy.zeros(2)
    assert len(values._split_plain([one, other, one])[1]) == 2
    first, second, third = on_link([one, other, one])
    assert first is third
    assert second.tolist() == [0, 0]


def test_an_applications_serializer_for_arrays_applies(monkeypatch):
    monkeypatch.setitem(cloudpickle.CloudPickler.dispatch, numpy.ndarray, lambda a: (str, ("own",)))
    assert on_link(numpy.ones(2)) == "own"


@pytest.mark.parametrize("wrap", [lambda a: a, lambda a: [a], lambda a: (a,)])
def test_arrays_count_towards_the_limit(wrap):
    with pytest.raises(values.NotCarried) as raised:
        values.encode(wrap(numpy.zeros(values.MAX_INLINE // 8)))
    assert raised.value.reason == "large"


large_leaves = st.sampled_from([0, 1, 2]).flatmap(
    lambda n: st.sampled_from(
        [bytes([n]) * LARGE, str(n) * LARGE, numpy.full(LARGE, n), numpy.full((LARGE, 2), n).T, n]
    )
)


@given(
    st.lists(
        large_leaves | st.lists(large_leaves, max_size=3) | st.tuples(large_leaves), max_size=3
    )
)
def test_large_values_share_one_list_of_attachments(sent):
    encoded = [values.encode(value) for value in sent]
    attachments = (part for each in encoded for part in getattr(each, "attachments", ()))
    arrived = [values.decode_outline(getattr(e, "outline", e), attachments) for e in encoded]
    assert describe(arrived) == describe([through_ray(value) for value in sent])


def test_large_bytes_and_arrays_that_came_on_the_link_are_not_copied():
    data = bytes(LARGE)
    assert on_link(data) is on_link({"id": 1, "image": data})["image"] is on_link([data])[0] is data
    array = on_link(numpy.arange(LARGE))
    assert numpy.shares_memory(on_link({"x": array})["x"], array)
    assert on_link(array[1:])[0] == 1


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_large_array_is_sent_as_it_was_when_the_call_was_made(protocol):
    """Under protocol 4, NumPy gives a writable array whose memory is a `bytes` object."""
    array = pickle.loads(pickle.dumps(numpy.zeros(LARGE), protocol))
    encoded = values.encode(array)
    array[0] = 1
    assert values.decode(encoded)[0] == 0


def test_values_go_through_ray_while_too_many_bytes_wait(monkeypatch):
    array = numpy.zeros(2**18)
    monkeypatch.setattr(values, "_MAX_HELD", 2.5 * array.nbytes)
    waiting = [values.encode(array), values.encode(array)]
    with pytest.raises(values.NotCarried):
        values.encode(array)
    waiting.pop()
    assert on_link(array).shape == array.shape


def test_a_calls_metadata_arrives_whole():
    sent = RequestMetadata("a", "b", "method", _request_protocol=RequestProtocol.GRPC)
    sent.added_later = None
    assert vars(values.decode_metadata(values.encode_metadata(sent))) == vars(sent)


def test_an_exception_whose_message_is_not_valid_unicode_reaches_its_caller():
    with mock.patch.object(values, "worker") as worker:
        worker.global_worker.actor_id.hex.return_value = "ab"
        error = ValueError("no user \ud800")
        for _ in ("the callee", "a deployment that passes the error on"):
            error = values.decode_error(values.encode_error(error, object()))
            assert isinstance(error, ValueError)
            assert error.cause.args == ("no user \ud800",)
