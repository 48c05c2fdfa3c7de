"""A request whose link or application goes away ends once, and is recorded."""

import asyncio
import json

import pytest

from gateway.control.records import ClusterOptions, Snapshot
from tests.unit.agent.replica import read_body, until
from tests.unit.rig import all_is_released, on_uvloop, stack

BODY = json.dumps({"model": "m", "prompt": "x" * 200_000, "stream": True}).encode()
EVENT = b'data: {"choices": []}\n\n'


def with_model(openai):
    return {
        "models": [{"id": "m", "app": "app", "server": "Model"}],
        "apps": {"app": {"openai": openai}},
    }


def watch_records(plane):
    outcomes, finished = [], plane.recorder.finished

    def note(request, *rest):
        outcomes.append(request.info.outcome)
        finished(request, *rest)

    plane.recorder.finished = note
    return outcomes


async def post(served, body):
    reader, writer = await asyncio.open_connection("127.0.0.1", served.target.port)
    head = b"POST /app/v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    writer.write(head + b"Connection: close\r\nContent-Length: %d\r\n\r\n" % len(BODY) + body)
    return reader, writer


@pytest.mark.parametrize("engine", ["socketify", "uvloop"])
@on_uvloop
async def test_a_link_breaks_under_an_event_stream_with_a_length(engine):
    async def app(scope, receive, send):
        await read_body(receive)
        length = b"%d" % (len(EVENT) + 1)  # no room for an error event
        headers = [(b"content-type", b"text/event-stream"), (b"content-length", length)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": EVENT, "more_body": True})
        await asyncio.Event().wait()

    async with stack(engine, with_model("ingress"), app=app) as served:
        outcomes = watch_records(served.plane)
        reader, writer = await post(served, BODY)
        await reader.readuntil(EVENT)
        served.replica.drop_links()
        await all_is_released(served)
        writer.close()
        assert outcomes == ["500"]


@pytest.mark.parametrize("engine", ["socketify", "uvloop"])
@pytest.mark.parametrize("openai", ["gateway", "ingress"])
@on_uvloop
async def test_an_application_is_deleted_during_an_upload(engine, openai, caplog):
    async with stack(engine, with_model(openai)) as served:
        plane, outcomes = served.plane, watch_records(served.plane)
        reader, writer = await post(served, BODY[:100_000])
        await until(plane.recorder.open_requests)
        known = Snapshot(
            ClusterOptions(),
            apps=dict.fromkeys(plane.table.apps),
            deployments=dict.fromkeys(plane.table.pools),
            replicas=dict.fromkeys([served.replica.name]),
        )
        plane.change(Snapshot(ClusterOptions()).changes_since(known))
        writer.write(BODY[100_000:])
        status = (await reader.readline()).split()[1].decode()
        writer.close()
        await all_is_released(served)
        assert status in ("404", "503")
        assert outcomes == [status]
        assert "Traceback" not in caplog.text
