"""Reads a gateway's admin port. Both readings include every request that has ended."""

import subprocess

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.gateways import COMMAND
from tests.support.process import environment

_client = httpx.Client(verify=False, trust_env=False, timeout=30, headers={"connection": "close"})


def samples(gateway):
    text = _client.get(f"{gateway.admin_url}/metrics").raise_for_status().text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def metric(gateway, name, **labels):
    """The sum of the samples that have this exact name and these labels; 0 if there is none."""
    return sum(
        sample.value
        for sample in samples(gateway)
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def status(gateway):
    return _client.get(f"{gateway.admin_url}/status").raise_for_status().json()


def application(gateway, name):
    """Its entry in the status, or None."""
    return next((app for app in status(gateway)["applications"] if app["name"] == name), None)


def status_command(gateway, *arguments):
    """What `gateway status` prints."""
    command = [*COMMAND, "status", "--admin-port", str(gateway.admin_port), *arguments]
    return subprocess.check_output(command, env=environment(), text=True, timeout=60)
