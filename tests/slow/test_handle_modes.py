"""Handle calls on the link match Serve's under each of its threading modes, and with tracing."""

import json
import re
import secrets

import httpx
import pytest
import ray

from gateway.ray_compat.version import release_of
from tests.apps.call_patterns import (
    CARRIED,
    is_cancelled_unawaited,
    needs_a_router_thread,
    observe,
    streamed,
)
from tests.apps.composed import composed
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway
from tests.support.process import eventually
from tests.support.programs import FIRST_RAY, compare, run, wait_until_carried

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(release_of(ray.__version__) < FIRST_RAY, reason="not carried there"),
]

MODES = {
    "threads and tracing": {
        "RAY_SERVE_RUN_SYNC_IN_THREADPOOL": "1",
        "RAY_SERVE_TRACING_EXPORTER_IMPORT_PATH": (
            "ray.serve._private.tracing_utils:default_tracing_exporter"
        ),
    },
    "one loop": {
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    },
}
SYNC = [(streamed, "count_sync", [1, 2], error, "async") for error in (None, "own")]


def span_names(cluster, trace):
    """From the leaf's span up to the first of the trace."""
    files = cluster.home.glob("ray/session_latest/logs/serve/spans/*")
    texts = re.findall(r"^\{.*?^\}", "".join(f.read_text() for f in files), re.M | re.S)
    spans = [s for s in map(json.loads, texts) if s["context"]["trace_id"] == f"0x{trace}"]
    by_id = {span["context"]["span_id"]: span for span in spans}
    line = [s for s in spans if s["name"].startswith("replica_handle_request Leaf")]
    while line and line[-1]["parent_id"] in by_id:
        line.append(by_id[line[-1]["parent_id"]])
    assert len(line) == 5, [span["name"] for span in spans]
    return [span["name"] for span in line]


@pytest.mark.parametrize("mode", MODES)
def test_calls_match(mode):
    with Cluster(MODES[mode], fork_workers=True) as cluster:
        cluster.start_serve("Disabled").deploy(linked=composed(), routed=composed())
        with (
            Bridge(cluster, "--link-handles", "linked") as bridge,
            Gateway(cluster.home, bridges=[bridge]) as gateway,
        ):
            urls = [f"{gateway.wait_until_ready().url}/{app}" for app in ("linked", "routed")]
            wait_until_carried(urls[0])
            for patterns in (*CARRIED.values(), SYNC):
                chosen = [p for p in patterns if mode != "one loop" or not needs_a_router_thread(p)]
                if mode == "one loop":
                    for pattern in filter(is_cancelled_unawaited, chosen):
                        [(_, effects)], _ = run(urls[0], observe, secrets.token_hex(4), [pattern])
                        assert effects[1] == ["cancelled", "held"]
                    chosen = [p for p in chosen if not is_cancelled_unawaited(p)]
                assert compare(urls, chosen).keys() == {"carried"}
            if "tracing" in mode:
                traces = {url: secrets.token_hex(16) for url in urls}
                for url, trace in traces.items():
                    headers = {"traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
                    httpx.post(url, headers=headers, trust_env=False, timeout=60).raise_for_status()
                on, off = eventually(lambda: [span_names(cluster, t) for t in traces.values()])
                assert on == off
