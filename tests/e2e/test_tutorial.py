"""Runs the commands of docs/tutorial.md, and compares what they print with the page."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import free_port, scratch_environment, scratch_home
from tests.support.process import ROOT, Process, eventually

pytestmark = [pytest.mark.ci, pytest.mark.needs("curl", "openssl"), pytest.mark.timeout(600)]

PAGE = (ROOT / "docs/tutorial.md").read_text()
# A block of commands, and the output that the page shows right after it.
STEPS = re.findall(r"```sh\n([^`]*)```\n(?:\n```text\n([^`]*)```)?", PAGE)


def shows(output, shown):
    """Whether `output` has each line of `shown`. Spacing, `...` and measured times may differ."""
    for line in shown.splitlines():
        pattern = r"\s+".join(map(re.escape, line.removesuffix("...").split()))
        pattern = re.sub(r"\d+(?=%|\\s\+ms)", r"[\\d,]+", pattern)
        assert re.search(pattern, output), f"{line!r} is not in:\n{output}"
    return True


class Reader:
    """Has one terminal for a server, and one for everything else."""

    def __init__(self, home, stack):
        self.home, self.stack = home, stack
        self.server = None
        self.ports = {}
        # `local`, because Ray and the gateway would otherwise find the other tests' cluster.
        self.env = scratch_environment(home, RAY_ADDRESS="local", GATEWAY_ADDRESS="local")
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self.env['PATH']}"
        self.env["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "60"

    def follow(self, commands, shown):
        if commands.startswith("gateway run"):
            self._move_ports()
        for usual, free in self.ports.items():
            commands, shown = (text.replace(f":{usual}", f":{free}") for text in (commands, shown))
        if commands.startswith(("serve run", "gateway run")):
            self.stop_server()
            self.server = self._start(commands)
            self.server.wait_for(lambda: shows(self.server.log, shown or "is ready at"), 240)
        elif commands.endswith("&\n"):
            self._start(commands.removesuffix("&\n"))
        else:
            eventually(lambda: self._run(commands, shown), 60, 1)

    def stop_server(self):
        if self.server:
            self.server.stop(signal.SIGINT, 60)

    def _move_ports(self):
        self.ports = {usual: str(free_port()) for usual in (8000, 9000, 9901)}
        names = ("GATEWAY_PORT", "GATEWAY_GRPC_PORT", "GATEWAY_ADMIN_PORT")
        self.env.update(zip(names, self.ports.values(), strict=True))

    def _start(self, command):
        log = self.home / f"{command.split()[0]}.log"
        process = Process(["bash", "-c", f"exec {command}"], log, self.env, cwd=self.home)
        return self.stack.enter_context(process)

    def _run(self, commands, shown):
        """What the commands export stays set for the later ones."""
        script = f"{commands}env -0 > variables"
        done = subprocess.run(
            ["bash", "-ec", script], env=self.env, cwd=self.home, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        variables = (self.home / "variables").read_text().split("\0")[:-1]
        self.env = dict(variable.split("=", 1) for variable in variables)
        return shows(done.stdout, shown)


def port_8000_is_free():
    """`serve run` has no option for its port."""
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", 8000)):
        return True


def test_the_tutorial_works_as_written():
    assert len(STEPS) == PAGE.count("```sh")
    assert sum(bool(shown) for _, shown in STEPS) == PAGE.count("```text")
    eventually(port_8000_is_free)
    with scratch_home() as home, contextlib.ExitStack() as stack:
        (home / "shop.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.S)[1])
        reader = Reader(home, stack)
        for commands, shown in STEPS:
            reader.follow(commands, shown)
        reader.stop_server()
        assert reader.server.wait() == 0
