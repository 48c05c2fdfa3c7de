"""Hosts in network namespaces, joined by a switch that has a namespace of its own.

Nothing is added to the machine's own network, and no route leads out of this one.
"""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

# `ip netns exec NAME` lays the files in NAME's folder over those in /etc.
_ETC = Path("/etc/netns")
_CLONE_NEWNET = 0x40000000

# Scratch clusters keep to loopback unless they are given this.
MULTI_NODE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
# A raylet gives up if its agents take 15 s to choose ports, as they do on a busy machine.
AGENT_PORTS = [
    "--dashboard-agent-listen-port=52365",
    "--dashboard-agent-grpc-port=8081",
    "--metrics-export-port=8080",
    "--runtime-env-agent-port=8082",
]


class Host(NamedTuple):
    netns: str
    ip: str

    @property
    def place(self):
        """Arguments that put a `Cluster`, node, `Bridge` or `Gateway` on this host."""
        return {"host": self.ip, "netns": self.netns}

    def firewall(self, *rules):
        """Replace the nftables rules for incoming packets. With none, all are accepted."""
        chain = "\n".join(["type filter hook input priority 0;", *rules])
        script = f"flush ruleset\ntable inet test {{\nchain input {{\n{chain}\n}}\n}}\n"
        _run("ip", "netns", "exec", self.netns, "nft", "-f", "-", input=script)

    @contextlib.contextmanager
    def entered(self):
        """The sockets that this thread opens meanwhile are this host's."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.netns}") as there:
            _setns(there.fileno())
            try:
                yield
            finally:
                _setns(home.fileno())


class Network:
    """Inside `with`, this thread, and what it starts, are on the host `client`."""

    def __init__(self):
        self._prefix = f"gateway-test-{secrets.token_hex(4)}"
        self._hosts = []
        self._names = {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        if os.geteuid() != 0:
            pytest.skip("network namespaces need root")
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._cleanup.close)
            self._switch = self._add_namespace("switch")
            _ip(self._switch, "link add name switch up type bridge")
            self.client = self.add_host()
            self._cleanup.enter_context(self.client.entered())
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def add_host(self):
        number = len(self._hosts) + 1
        # From the range that is set aside for tests of networks.
        host = Host(self._add_namespace(number), f"198.18.0.{number}")
        _ip(
            self._switch,
            f"link add name port{number} type veth peer name eth0 netns {host.netns}",
            f"link set port{number} master switch up",
        )
        _ip(host.netns, f"address add {host.ip}/24 dev eth0", "link set eth0 up", "link set lo up")
        etc = _ETC / host.netns
        etc.mkdir(parents=True)
        self._cleanup.callback(shutil.rmtree, etc)
        (etc / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self._hosts.append(host)
        self._write_names(host)
        return host

    def name(self, name, *hosts):
        """Point a name at these hosts, for every process that was started on a host."""
        self._names[name] = hosts
        for host in self._hosts:
            self._write_names(host)

    def _write_names(self, host):
        lines = ["127.0.0.1 localhost", f"{host.ip} {os.uname().nodename}"]
        lines += [f"{each.ip} {name}" for name, hosts in self._names.items() for each in hosts]
        # In place, because running processes have this very file mounted.
        (_ETC / host.netns / "hosts").write_text("\n".join(lines) + "\n")

    def _add_namespace(self, suffix):
        name = f"{self._prefix}-{suffix}"
        _run("ip", "netns", "add", name)
        self._cleanup.callback(_run, "ip", "netns", "delete", name)
        return name


def _setns(descriptor):
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot change network namespace")


def _ip(netns, *commands):
    _run("ip", "-netns", netns, "-batch", "-", input="\n".join(commands))


def _run(*command, input=None):
    result = subprocess.run(command, input=input, text=True, capture_output=True)
    assert result.returncode == 0, f"{' '.join(command)}: {result.stderr}"
