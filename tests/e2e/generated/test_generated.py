"""Generated handlers and clients have the same outcomes through Serve's proxy and the gateway."""

import asyncio
import json

import pytest

from tests.e2e.generated.cases import generate
from tests.e2e.generated.clients import play
from tests.e2e.generated.differences import comparable

_AT_ONCE = 24
# Serve's own outcome can depend on a race between its threads. The gateway gets one attempt.
_SERVE_ATTEMPTS = 4


async def compare(case, proxy, engines):
    """None, or a description of the difference."""
    control = engines["uvloop"]
    ours = await asyncio.gather(*(play(case, port, port) for port in engines.values()))
    unmatched = {name: comparable(case, one, True) for name, one in zip(engines, ours, strict=True)}
    theirs = []
    for attempt in range(_SERVE_ATTEMPTS):
        theirs.append(comparable(case, await play(case, proxy, control, 2**attempt), False))
        unmatched = {name: one for name, one in unmatched.items() if one != theirs[-1]}
        if not unmatched:
            return None
    return json.dumps({"case": case, "serve": theirs, **unmatched})


async def compare_all(cases, *ports):
    differences, remaining = [], iter(cases)

    async def work():
        for case in remaining:
            if difference := await compare(case, *ports):
                differences.append(difference)
                print(difference, flush=True)

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
    return differences


@pytest.mark.parametrize(
    "count",
    [
        pytest.param(250, marks=pytest.mark.ci),
        pytest.param(2000, marks=[pytest.mark.slow, pytest.mark.timeout(3600)]),
    ],
)
@pytest.mark.usefixtures("interpreters")
def test_outcomes_match(cluster, gateway, uvloop_gateway, count):
    engines = {"socketify": gateway.port, "uvloop": uvloop_gateway.port}
    cases = generate(count)
    assert len(cases) == count
    differences = asyncio.run(compare_all(cases, cluster.proxy_port, engines))
    assert not differences, f"{len(differences)} differ; the shortest: {min(differences, key=len)}"
