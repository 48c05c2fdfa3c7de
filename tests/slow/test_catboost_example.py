"""The CatBoost example, run with the commands of its docstring."""

import re
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from examples import catboost_grpc
from tests.support.cluster import free_port, scratch_environment
from tests.support.process import ROOT, Process

pytestmark = pytest.mark.slow


def test_the_client_gets_estimates_and_prints_percentiles():
    server, client = map(shlex.split, re.findall(r"^ {4}(\S.*)", catboost_grpc.__doc__, re.M))
    # Short, because Ray keeps Unix sockets under it.
    with tempfile.TemporaryDirectory(prefix="gw", dir="/tmp") as home:
        port = free_port()
        env = scratch_environment(
            Path(home),
            GATEWAY_ADDRESS="local",  # or it would join the cluster of another test
            GATEWAY_PORT=str(free_port()),
            GATEWAY_GRPC_PORT=str(port),
            GATEWAY_ADMIN_PORT=str(free_port()),
        )
        del env["PYTHONPATH"]
        with Process([sys.executable, "-m", *server], Path(home, "gateway.log"), env) as gateway:
            gateway.wait_for(lambda: "curl" in gateway.log, timeout=200)
            command = [sys.executable, *client[1:], f"--address=127.0.0.1:{port}", "--seconds=1"]
            done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
            gateway.stop(signal.SIGINT)

    assert done.returncode == 0, done.stderr
    assert float(re.search(r"takes (\S+) minutes", done.stdout)[1]) == pytest.approx(34.2, abs=2)
    ranks, latencies = zip(*re.findall(r"^p(\d+) +(\S+) ms$", done.stdout, re.M), strict=True)
    assert ranks == ("50", "90", "99")
    assert 0 < float(latencies[0]) <= float(latencies[1]) <= float(latencies[2])
