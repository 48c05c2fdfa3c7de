"""Sets aside what docs/compatibility.md lists as a difference, and nothing else.

Each rule is one row there. Where it can, it turns only the listed outcome into Serve's.
"""

from copy import deepcopy

from gateway.wire.frames import PIECE


def comparable(case, outcome, is_gateway):
    outcome = deepcopy(outcome)
    for rule in _SOCKET_RULES if "messages" in case else _HTTP_RULES:
        rule(case, outcome, is_gateway)
    return outcome


def _drop_header(outcome, header):
    if header in outcome["answer"].get("headers", ()):
        outcome["answer"]["headers"].remove(header)


def _drop_effects(outcome):
    outcome["journal"] = outcome["children"] = None


def _streams(script):
    return "answer" in script and "stream" in script["answer"][0]


def _event_streams_are_marked_unbuffered(case, outcome, is_gateway):
    if is_gateway:
        _drop_header(outcome, ["x-accel-buffering", "no"])


def _a_500_has_the_request_id(case, outcome, is_gateway):
    if outcome["answer"].get("status") == 500:
        _drop_header(outcome, ["x-request-id", "same"])


def _one_piece_has_a_length_and_large_writes_are_split(case, outcome, is_gateway):
    answer = outcome["answer"]
    if "chunks" in answer:
        # The last chunk ends with the body, which is compared anyway.
        answer["chunks"] = [end for end in answer["chunks"][:-1] if end < PIECE]


def _work_after_a_response_has_no_timeout(case, outcome, is_gateway):
    if case["act"] == "times out" and case["pause"][0] == "after":
        if is_gateway and ["cancelled"] in outcome["journal"]:
            return
        _drop_effects(outcome)


def _an_upload_that_breaks_off_is_cancelled(case, outcome, is_gateway):
    if case["act"] in ("leaves", "resets") and case["pause"][1] == "upload":
        can_be_cancelled = case["path"] != "/interpreter/sync"
        if is_gateway and can_be_cancelled and ["cancelled"] not in outcome["journal"]:
            return
        _drop_effects(outcome)


def _a_handshake_has_the_request_id(case, outcome, is_gateway):
    if is_gateway:
        _drop_header(outcome, ["x-request-id", "same"])


def _the_route_of_a_socket_is_its_pattern(case, outcome, is_gateway):
    for name, *result in outcome["journal"]:
        if is_gateway and name == "context" and result[0][1] == "/interpreter/socket":
            result[0][1] = "/interpreter"


def _a_socket_that_is_left_open_is_closed(case, outcome, is_gateway):
    if not is_gateway or outcome["answer"].get("status") != 101:
        return
    steps = case["script"]["steps"]
    code = 1011 if steps[-1][0] == "fail" or case["act"] == "times out" else 1000
    is_left_open = code == 1011 or all(step[0] != "close" for step in steps)
    if is_left_open and outcome["answer"].get("end", [0])[0] == code:
        outcome["answer"]["end"] = "broken"


def _a_dropped_socket_has_code_1006(case, outcome, is_gateway):
    for step in outcome["journal"]:
        if not is_gateway and step == ["receive", ["disconnect", 1005, ""]]:
            step[1][1] = 1006


def _a_handshake_that_times_out_gets_408(case, outcome, is_gateway):
    if is_gateway and outcome["answer"].get("status") == 408:
        outcome["answer"].update(status=500, body="Internal Server Error")


def _a_denial_gets_no_default_content_type(case, outcome, is_gateway):
    _drop_header(outcome, ["content-type", "text/plain; charset=utf-8"])


def _a_handler_that_ignores_its_cancel_is_not_cancelled_again(case, outcome, is_gateway):
    """How far it then gets is a race, in Serve too."""
    script, journal = case["script"], outcome["journal"]
    if "returns" not in script["on_cancel"] or ["cancelled"] not in (journal or ()):
        return
    steps = script.get("steps") or [*script["before"], *script["after"]]
    if _streams(script) or steps[-1][0] != "pause":
        outcome["journal"], outcome["children"] = journal[: journal.index(["cancelled"]) + 1], None


def _an_abandoned_stream_runs_no_background_task(case, outcome, is_gateway):
    if case["act"] == "outlived":  # The handler is not cancelled, so the task runs on both sides.
        return
    journal = outcome["journal"] or []
    if case["pause"][0] == "stream" and case["script"]["after"] and ["cancelled"] in journal:
        outcome["children"] = None
        if not is_gateway:
            del journal[journal.index(["cancelled"]) + 1 :]


def _starlette_stops_a_stream_that_nobody_reads(case, outcome, is_gateway):
    """No difference, but a race on both sides: a call may or may not leave before that."""
    script = case["script"]
    if case["act"] == "outlived" and _streams(script):
        calls = [step for step in script["answer"][1] if step[0] in ("call", "forget")]
        outcome["children"] = None if calls else outcome["children"]
        # Through middleware the stop takes several turns of the loop, so a call may even return.
        if ["call"] in calls and "/middleware" in case["path"]:
            outcome["journal"] = [step for step in outcome["journal"] if step[0] != "call"]


_HTTP_RULES = [
    _event_streams_are_marked_unbuffered,
    _a_500_has_the_request_id,
    _one_piece_has_a_length_and_large_writes_are_split,
    _work_after_a_response_has_no_timeout,
    _an_upload_that_breaks_off_is_cancelled,
    _an_abandoned_stream_runs_no_background_task,
    _starlette_stops_a_stream_that_nobody_reads,
    _a_handler_that_ignores_its_cancel_is_not_cancelled_again,
]
_SOCKET_RULES = [
    _a_handshake_has_the_request_id,
    _the_route_of_a_socket_is_its_pattern,
    _a_socket_that_is_left_open_is_closed,
    _a_dropped_socket_has_code_1006,
    _a_handshake_that_times_out_gets_408,
    _a_denial_gets_no_default_content_type,
    _a_handler_that_ignores_its_cancel_is_not_cancelled_again,
]
