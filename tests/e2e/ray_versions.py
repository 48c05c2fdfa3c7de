"""Which tests run on every release of Ray, and which need what an older one lacks.

Names are a file under tests/e2e and a function. A name with `[` selects that function's cases
whose ids contain the rest.
"""

import pytest

# With the tests that are marked `smoke` in place, these use every operation of the adapter.
SMOKE = (
    "test_cancellation.py::test_a_timeout_cancels_the_handlers_calls_to_other_deployments",
    "test_cancellation.py::test_one_disconnect_does_not_fail_its_batch",
    "test_fallback.py::test_a_custom_router_still_decides",
    "test_fallback.py::test_a_replica_whose_agent_fails_its_check_is_still_served",
    "test_multiplexing.py::test_a_model_that_serves_proxy_placed_is_found",
    "test_same_as_serve.py::test_bodies_match",
    "test_same_as_serve.py::test_plain_callables_match",
    "test_scheduling.py::test_no_kind_of_caller_is_starved_of_the_only_slot",
)

_CLIENT_STREAMS = (
    "test_fallback.py::test_grpc[Bidi",
    "test_fallback.py::test_grpc[ClientStream",
    "test_grpc.py::test_a_cancelled_upload_never_looks_complete",
    "test_grpc.py::test_a_message_over_the_limit_is_refused",
    "test_grpc.py::test_a_slow_handler_stops_the_upload",
    "test_grpc.py::test_both_directions_flow_at_once",
    "test_grpc.py::test_calls_end_as_through_serves_proxy[Bidi",
    "test_grpc.py::test_calls_end_as_through_serves_proxy[ClientStream",
    "test_grpc.py::test_compression_chosen_in_mid_stream_harms_no_call",
)

# The first release that has what the test needs.
NEEDS = {
    "test_fallback.py::test_a_custom_router_still_decides": (2, 47),
    **dict.fromkeys(_CLIENT_STREAMS, (2, 55)),
}


def _is_named(item, name):
    function, _, case = name.partition("[")
    own_function, _, own_case = item.nodeid.removeprefix("tests/e2e/").partition("[")
    return own_function == function and case in own_case


def mark(item, ray_release):
    if any(_is_named(item, name) for name in SMOKE):
        item.add_marker(pytest.mark.smoke)
    for name, first in NEEDS.items():
        if ray_release < first and _is_named(item, name):
            item.add_marker(pytest.mark.skip(reason=f"needs Ray {first[0]}.{first[1]}"))
