"""The queue limit that a deployment sets. tests/unit/worker has the gateway's own limits."""

import contextlib
import select

import grpc
from ray.serve import config as serve_config

from tests.apps.echo_pb2 import Note
from tests.apps.probe import probe
from tests.support.grpc_client import outcome
from tests.support.raw import Connection


def test_the_deployments_own_queue_limit_answers_as_serves_proxy(deploy, cluster, gateway):
    backpressure = getattr(serve_config, "BackpressureConfig", None)
    options = (
        {"backpressure_config": backpressure(status_code=429, retry_after_s=7)}
        if backpressure
        else {}
    )
    deploy(short=probe(max_ongoing_requests=1, max_queued_requests=1, **options))
    refusals = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(Connection(gateway.port)).get("/short/stream?pause=600").begin()
        for port in (gateway.port, cluster.proxy_port):
            # One at a time, because Serve 2.55 admits all that arrive together.
            for _ in range(5):
                client = stack.enter_context(Connection(port)).get("/short")
                if select.select([client.sock], [], [], 1)[0]:
                    break
            answer = client.answer()
            refusals.append((answer.status, answer.body, answer.header("retry-after") or "1"))
        code = outcome(gateway.grpc, "Unary", Note(), [("application", "short")])[1]
    assert refusals[0] == refusals[1]
    assert (refusals[0][0], refusals[0][2]) == ((429, "7") if backpressure else (503, "1"))
    assert code == grpc.StatusCode.RESOURCE_EXHAUSTED.name
