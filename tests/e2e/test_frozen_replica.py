"""One of two replicas is frozen with requests in its socket, and is then killed."""

import asyncio
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from ray import serve

from tests.apps.composed import Front, tally
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.apps.probe import deployment
from tests.support.grpc_client import connect
from tests.support.process import eventually, settled
from tests.support.programs import FIRST_RAY, run

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

# Enough that both replicas get some. Handle calls come last, and find the live one busy.
CALLS = {"http": 8, "grpc": 8, "handle": 24}


class Ledger:
    """Writes down each run of a named request, and holds it until the file `go` exists."""

    def __init__(self, folder):
        self.folder = folder

    async def note(self, name):
        if name:
            with (self.folder / "runs").open("a") as runs:
                runs.write(f"{name}\n")
            while not (self.folder / "go").exists():
                await asyncio.sleep(0.02)
        return str(os.getpid())

    async def __call__(self, request):
        return await self.note((await request.body()).decode())

    async def Unary(self, note):
        return Note(text=await self.note(note.text))


async def call_ledger(front, name):
    """The callee's process id, or None if the call did not take the link."""
    if "ledger" not in vars(front):
        front.ledger = serve.get_app_handle("other")
    before = tally()["carried"]
    pid = await front.ledger.note.remote(name)
    return pid if tally()["carried"] > before else None


def test_what_a_killed_replica_never_started_runs_once_elsewhere(
    cluster, deploy, gateway, http, tmp_path, ray_version
):
    if ray_version < FIRST_RAY:
        pytest.skip("this Ray's handle calls stay with Serve")
    deploy(
        linked=lambda: deployment(Front).bind(None, None),
        other=lambda: deployment(Ledger, num_replicas=2).bind(tmp_path),
    )
    frozen, survivor = (replica["pid"] for replica in cluster.replicas("other"))
    (ledger := tmp_path / "runs").touch()
    with connect(gateway.grpc) as channel, ThreadPoolExecutor(40) as pool:
        unary, metadata = EchoStub(channel).Unary, [("application", "other")]
        ways = {
            "http": lambda name: http.post(f"{gateway.url}/other", content=name).text,
            "grpc": lambda name: unary(Note(text=name), metadata=metadata, timeout=60).text,
            "handle": lambda name: run(f"{gateway.url}/linked", call_ledger, name),
        }
        for send in ways.values():
            unseen = {str(frozen), str(survivor)}
            eventually(lambda send=send, unseen=unseen: unseen.discard(send("")) or not unseen)

        answers = {}
        os.kill(frozen, signal.SIGSTOP)
        try:
            for way, send in ways.items():
                for number in range(CALLS[way]):
                    answers[f"{way}{number}"] = pool.submit(send, f"{way}{number}")
                eventually(lambda way=way: ledger.read_text().count(way) >= 3)
            started = settled(ledger.read_text)
        finally:
            os.kill(frozen, signal.SIGKILL)
            (tmp_path / "go").touch()
        assert all(started.count(way) < CALLS[way] for way in ways)
        assert {answer.result() for answer in answers.values()} == {str(survivor)}
    assert sorted(ledger.read_text().split()) == sorted(answers)
