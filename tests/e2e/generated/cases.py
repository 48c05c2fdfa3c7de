"""What a handler and its client may do. A case is plain JSON, so a failure can be pasted back.

`script` is for tests/apps/interpreter.py, whose `Run` has a method for each step. The rest is for
the client. At the script's one `pause`, the client does its `act`:

waits      reads what was sent so far, and lets the handler go on
stalls     the same, but it is slow to begin reading
leaves     closes its connection; a WebSocket with a close frame
resets     drops its connection
times out  has asked for a timeout, which now ends the request
outlived   leaves, having asked that the handler run on
"""

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

# Small ones, and either side of the link's bulk piece, its piece and its window.
SIZES = st.sampled_from([0, 1, 1, 10, 10, 10, 300, 300, 5000, 70_000, 600_000, 1_200_000])
ERRORS = st.sampled_from(["bug", "http", "cancelled", "timeout", "overload"])
WORK = st.sampled_from([["context"], ["call"], ["forget"]])
ON_CANCEL = st.sampled_from(["raises", "returns", "notes and raises", "notes and returns"])
VALUES = st.sampled_from([None, "", "é", 2.5, [1, {"a": None}], {"a": "b"}])
HEADERS = st.sampled_from([{}, {"x-a": "1", "X-B": ""}, {"content-type": "text/event-stream"}])
CLOSES = st.sampled_from([[1000, ""], [1001, "away"], [4000, "é"]])
PATHS = st.sampled_from(
    ["/plain", "/plain", "/interpreter/async", "/interpreter/sync", "/interpreter/middleware/"]
)


def _insert(draw, steps, step, first=0):
    steps.insert(draw(st.integers(first, len(steps))), step)


@st.composite
def requests(draw):
    method = draw(st.sampled_from(["GET", "POST", "POST", "HEAD"]))
    kind = draw(st.sampled_from(["stream", "stream", "sync stream", "bytes", "value"]))
    phases = {"before": draw(st.lists(WORK | st.just(["read"]), max_size=3))}
    if kind == "value":
        value = draw(VALUES)
    else:
        phases["after"] = draw(st.lists(WORK, max_size=1))
        pieces = SIZES.map(lambda size: ["piece", size])
        value = draw(SIZES if kind == "bytes" else st.lists(pieces | pieces | WORK, max_size=6))
    if "stream" in kind:
        phases["stream"] = value
    if draw(st.integers(0, 3)) == 3:
        phases[draw(st.sampled_from(sorted(phases)))].append(["fail", draw(ERRORS)])

    act = draw(st.sampled_from(["waits", "stalls", "leaves", "resets", "times out", "outlived"]))
    phase = draw(st.sampled_from(sorted(phases)))
    ways = ["sleep", "child"]
    if phase == "before" and act == "outlived":
        ways.append("listen")
    if phase == "before" and method == "POST" and ["read"] not in phases["before"]:
        ways.append("upload")
    how = draw(st.sampled_from(ways))
    steps = phases[phase]
    # Never behind a failure, so that most pauses are reached.
    last = len(steps) - any(step[0] == "fail" for step in steps)
    steps.insert(draw(st.integers(0, last)), ["pause", how])
    script = {
        "before": phases["before"],
        "answer": [kind, value],
        "after": phases.get("after", []),
        "status": draw(st.sampled_from([200, 200, 201, 404, 503])),
        "headers": draw(HEADERS),
        "on_cancel": draw(ON_CANCEL),
    }
    return {
        "path": draw(PATHS),
        "method": method,
        "body": draw(SIZES) if method == "POST" else 0,
        "chunked": method == "POST" and (how == "upload" or draw(st.booleans())),
        "act": act,
        "pause": [phase, how],
        "script": script,
    }


@st.composite
def sockets(draw):
    sends = st.tuples(st.just("send"), SIZES, st.booleans()).map(list)
    together = st.lists(SIZES, min_size=2, max_size=4).map(lambda sizes: ["together", sizes])
    fails = ERRORS.map(lambda error: [["fail", error]])
    close = CLOSES.map(lambda close: ["close", *close])
    steps = draw(st.lists(WORK, max_size=1))
    opened_at = None
    if draw(st.integers(0, 5)) == 5:
        refusals = st.sampled_from([[], [["deny", 401]], [["close", 1008, ""]]])
        ending = draw(refusals | fails)
    else:
        steps.append(["accept", draw(st.sampled_from([None, "two"]))])
        opened_at = len(steps)
        steps += draw(st.lists(sends | together | st.just(["receive"]) | WORK, max_size=6))
        closes = close.map(lambda step: [step]) | close.map(lambda step: [step, ["receive"]])
        ending = draw(closes | st.just([]) | fails)
    how = draw(st.sampled_from(["sleep", "child"]))
    _insert(draw, steps, ["pause", how], draw(st.sampled_from([opened_at or 0] * 3 + [0])))
    at = steps.index(["pause", how])
    is_open = opened_at is not None and at >= opened_at
    act = draw(st.sampled_from(["waits", "waits", "stalls", "leaves", "resets", "times out"]))
    # A client that leaves sends only what the handler reads before that.
    read = steps[:at] if act in ("leaves", "resets") else steps
    count = read.count(["receive"])
    return {
        "path": "/interpreter/socket",
        "messages": draw(st.lists(st.tuples(SIZES, st.booleans()), min_size=count, max_size=count)),
        "close": draw(CLOSES),
        "act": act,
        "pause": ["open" if is_open else "handshake", how],
        "script": {"steps": steps + ending, "on_cancel": draw(ON_CANCEL)},
    }


def generate(count):
    """The same cases on every run. They are only drawn here, so that many can run at once."""
    cases = []

    @settings(max_examples=count, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 2).flatmap(lambda kind: requests() if kind else sockets()))
    def collect(case):
        cases.append(case)

    collect()
    return cases
