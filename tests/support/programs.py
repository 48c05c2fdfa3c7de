"""Runs programs in the ingress of `tests.apps.composed`, and reads what its agent has counted."""

import secrets
import sys
from collections import Counter

import httpx
from ray import cloudpickle

from gateway.ray_compat import version
from tests.apps.call_patterns import interrupted, observe, stream_interrupted
from tests.apps.composed import tally
from tests.support.process import eventually

FIRST_RAY = version.OLDEST_FOR_HANDLES  # whose handle calls take the link

cloudpickle.register_pickle_by_value(sys.modules[__name__])
_http = httpx.Client(timeout=120, trust_env=False)


def run(url, program, *arguments, headers=None):
    response = _http.put(url, content=cloudpickle.dumps((program, arguments)), headers=headers)
    assert response.status_code == 200, f"{url}: {response.text}"
    return cloudpickle.loads(response.content)


async def tally_of(front):
    return tally()


async def _warm(front):
    before = tally()["carried"]
    await front.leaf.echo.remote("", 0)
    await front.middle.echo.remote("", 0)
    return await front.middle.carries.remote() and tally()["carried"] - before >= 3


def wait_until_carried(url):
    """Until calls on all three edges take the link."""

    def carried():
        assert run(url, _warm), run(url, tally_of)
        return True

    eventually(carried)


def compare(urls, drawn):
    """Runs call patterns on the link and through Serve. Returns how the first one's calls went.

    In Serve, a cancelled call can cancel other calls that its replica makes for the same request.
    So each pattern that interrupts a call gets a request of its own.
    """
    interrupting = (interrupted, stream_interrupted)
    others = [pattern for pattern in drawn if pattern[0] not in interrupting]
    alone = [[pattern] for pattern in drawn if pattern[0] in interrupting]
    return sum(
        (_compare_in_one_request(urls, some) for some in (others, *alone) if some), Counter()
    )


def _compare_in_one_request(urls, drawn):
    tag = secrets.token_hex(4)
    (on, counts), (off, counts_off) = (run(url, observe, tag, drawn) for url in urls)
    differences = [case for case in zip(drawn, on, off, strict=True) if case[1] != case[2]]
    assert not differences, "\n\n".join("\n".join(map(repr, case)) for case in differences)
    assert counts["carried"] > 0
    assert counts_off.keys() <= {"other_traffic"}
    assert not counts.keys() & {"no_agent", "no_replica", "unreachable", "unsupported"}
    assert not counts["other_traffic"]
    return counts
