"""Engines give a masked token the log probability minus infinity, which JSON cannot say."""

import json
import math

import httpx
import pytest

from tests.unit.agent.replica import replica_of
from tests.unit.rig import Plane, add_replica, listening, on_uvloop


class Model:
    async def completions(self, _body):
        yield {"choices": [{"text": "a", "logprobs": {"token_logprobs": [-math.inf, -0.5]}}]}


@pytest.mark.parametrize("engine", ["socketify", "uvloop"])
@pytest.mark.parametrize("stream", [False, True])
@on_uvloop
async def test_minus_infinity_reaches_the_client_as_valid_json(engine, stream):
    plane = Plane({"models": [{"id": "m", "app": "app", "server": "Model"}]})
    async with (
        replica_of(None, instance=Model()) as replica,
        listening(plane, engine) as (front, _),
        httpx.AsyncClient(trust_env=False, timeout=60) as http,
    ):
        add_replica(plane, replica)
        url = f"http://127.0.0.1:{front.port}/app/v1/completions"
        response = await http.post(url, json={"model": "m", "prompt": "", "stream": stream})
    await plane.close()
    assert response.status_code == 200
    answer = json.loads(response.text.splitlines()[0].removeprefix("data:"))
    assert answer["choices"][0]["logprobs"]["token_logprobs"] == [-9999.0, -0.5]
