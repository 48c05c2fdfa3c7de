"""Cases that once went wrong, with their right outcomes spelled out."""

import asyncio
import json
from urllib.parse import urlencode

import pytest

from tests.apps.interpreter import digest, payload
from tests.e2e.generated.clients import play
from tests.e2e.test_websocket import open_socket

pytestmark = pytest.mark.usefixtures("interpreters")


def request(act="waits", before=(), answer=("value", ""), on_cancel="raises"):
    script = {"before": before, "answer": answer, "on_cancel": on_cancel}
    script |= {"after": [], "status": 200, "headers": {}}
    case = {"path": "/plain", "method": "GET", "body": 0, "chunked": False, "act": act}
    return case | {"pause": ["before", "sleep"], "script": script}


def outcomes(gateway, *cases):
    async def together():
        return await asyncio.gather(*(play(case, gateway.port, gateway.port) for case in cases))

    return asyncio.run(together())


def test_a_child_is_cancelled_though_its_parent_catches_the_cancel(each_engine):
    cases = [
        request(act, [["pause", "child"]], on_cancel="returns") for act in ("leaves", "times out")
    ]
    for outcome in outcomes(each_engine, *cases):
        assert outcome["children"] == {"1 hold": "cancelled"}


def test_calls_made_after_the_cancel_are_spared(each_engine):
    case = request("leaves", [["forget"], ["pause", "sleep"]], on_cancel="notes and raises")
    for outcome in outcomes(each_engine, *[case] * 6):
        assert outcome["children"] == {"1 hold": "cancelled", "2 note": "written"}


def test_ten_pieces_are_ten_chunks(each_engine):
    [outcome] = outcomes(each_engine, request(answer=["stream", [["piece", 3]] * 10]))
    assert outcome["answer"]["chunks"] == list(range(3, 33, 3))


def test_a_paused_client_gets_whole_messages(each_engine, http, tag):
    sizes = [700_000, 5, 900_000]
    steps = [["accept", None], ["hurry", 200, 100_000], ["pause", "sleep"], ["together", sizes]]
    query = urlencode({"run": tag, "script": json.dumps({"steps": steps})})
    control = f"{each_engine.url}/interpreter/async?run={tag}&patience=40&notice=0&until="
    with open_socket(each_engine.url, f"/interpreter/socket?{query}", max_queue=1) as socket:
        assert http.get(control + "paused").json()["paused"]

        async def release_and_read():
            return await asyncio.gather(
                asyncio.to_thread(http.get, control + "ended"), asyncio.to_thread(list, socket)
            )

        report, messages = asyncio.run(release_and_read())
    hurried = dict(report.json()["journal"])["hurry"]
    assert 0 < len(hurried) < 200
    together = [digest(payload(size, number)) for number, size in enumerate(sizes, 1)]
    assert list(map(digest, messages)) == hurried + together
