"""Handle calls on the link match those of Serve's gRPC transport, which throughput mode uses."""

import sys

import pytest
import ray
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.apps import call_patterns as patterns
from tests.apps.call_patterns import CARRIED, awaited, describe, echo, on_leaf, outcome
from tests.apps.composed import composed
from tests.e2e.test_handles import call_patterns
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway
from tests.support.programs import FIRST_RAY, compare, wait_until_carried

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

MODES = {
    "throughput mode": {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1"},
    "own threads": {"RAY_SERVE_USE_GRPC_BY_DEFAULT": "1"},
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("throughput mode", marks=pytest.mark.ci),
        pytest.param("own threads", marks=pytest.mark.slow),
    ],
)
def mode(request, ray_version):
    if ray_version < FIRST_RAY:
        pytest.skip("this Ray's handle calls stay with Serve")
    return request.param


@pytest.fixture(scope="module")
def urls(mode):
    with Cluster(MODES[mode]) as cluster:
        cluster.start_serve().deploy(linked=composed(), routed=composed())
        with Bridge(cluster) as bridge, Gateway(cluster.home, bridges=[bridge]) as gateway:
            wait_until_carried(linked := f"{gateway.wait_until_ready().url}/linked")
            yield linked, f"{cluster.proxy_url}/routed"


def can_be_compared(mode, pattern):
    way, *arguments = pattern
    # These raise at once and leave their call running, so its effects come at no fixed time.
    by_reference = way is patterns.as_reference or "references" in map(str, arguments[-1:])
    on_one_loop = patterns.needs_a_router_thread(pattern) or patterns.is_cancelled_unawaited(
        pattern
    )
    if "('value', 'large')" in repr(arguments):  # This transport has no object store.
        return False
    if way is patterns.streamed and arguments[1:3] == [[], None]:
        return False  # Serve's transport raises RuntimeError for a stream that yields nothing.
    if way is patterns.streamed and arguments[2] == "unpicklable":
        return False  # Serve's transport lets this error overtake the items that are still unread.
    if way is patterns.with_context and arguments[0]:
        return False  # The last test has this case.
    return not by_reference and not (mode == "throughput mode" and on_one_loop)


def comparable(mode, drawn):
    return [pattern for pattern in drawn if can_be_compared(mode, pattern)]


async def with_options(front, tag, options, value):
    handle = front.leaf.options(**options)
    first = handle.echo.remote(tag, value)
    return await outcome(first), await outcome(handle.echo.remote(tag, value=first))


async def mixed_transports(front, tag):
    by_grpc, by_ray = front.leaf, front.leaf.options(_by_reference=True)
    return [
        await outcome(second.echo.remote(tag, first.echo.remote(tag, (1, 2))))
        for first, second in ((by_grpc, by_ray), (by_ray, by_grpc))
    ]


async def shared_arguments(front, tag):
    items = [1]
    (first, _, second), keywords = await front.leaf.remote(
        items, front.leaf.remote(), items, a=items
    )
    return first is second, keywords["a"] is first, describe(keywords)


async def no_reference(front, tag):
    return await outcome(front.leaf.remote()._to_object_ref())


async def result_of_size(front, tag, size):
    return await outcome(anext(front.leaf.options(stream=True).flood.remote("", 1, size)))


PICKLE = {"request_serialization": "pickle", "response_serialization": "pickle"}
GROUPS = CARRIED | {
    "options": [(with_options, PICKLE, (1, {2})), (shared_arguments,), (no_reference,)],
    "sizes": [(awaited, echo("array", 150_000)), *((result_of_size, n * 10**6) for n in (3, 5))],
}


@pytest.mark.parametrize("name", GROUPS)
def test_these_patterns_take_the_link_and_match(mode, urls, name):
    assert compare(urls, comparable(mode, GROUPS[name])).keys() == {"carried"}


@pytest.mark.parametrize(
    ("reason", "pattern"),
    [
        ("object_ref", (awaited, echo("ref", 1))),
        ("large", (awaited, echo("array", 300_000))),
        ("unpicklable", (awaited, echo("lock"))),
        ("unpicklable", (with_options, {"request_serialization": "noop"}, b"x")),
        ("response_argument", (awaited, echo("response", on_leaf("fail", "own")))),
        ("response_argument", (with_options, {"response_serialization": "pickle"}, 1)),
        ("response_argument", (mixed_transports,)),
    ],
)
def test_what_the_link_cannot_carry_is_counted_and_matches(urls, reason, pattern):
    assert compare(urls, [pattern])[reason] > 0


@settings(max_examples=25, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(st.lists(call_patterns, min_size=1, max_size=4))
def test_drawn_patterns_have_the_same_results_errors_and_effects(mode, urls, drawn):
    compare(urls, comparable(mode, drawn))


def test_a_model_id_matches(urls):
    """It comes last, because loading a model updates the list of replicas. With no gateway at all,
    Serve's transport can then hang on a large call that is on its way."""
    assert compare(urls, [(patterns.with_context, "a", "b")]).keys() == {"carried"}
