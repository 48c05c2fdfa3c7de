"""For tests that run `gateway run` against a stand-in cluster, which is their fixture `bridge`."""

import contextlib

import httpx
import pytest

from tests.support.gateways import Gateway


def _gateway_starter(bridge, folder):
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            gateway = Gateway(folder, *arguments, bridges=[bridge], **options)
            return stack.enter_context(gateway).wait_until_ready()

        yield start


@pytest.fixture
def start_gateway(bridge, tmp_path):
    """Takes the arguments of `Gateway`, and returns one that is ready."""
    yield from _gateway_starter(bridge, tmp_path)


@pytest.fixture(scope="module")
def start_module_gateway(bridge, tmp_path_factory):
    yield from _gateway_starter(bridge, tmp_path_factory.mktemp("gateways"))


@pytest.fixture(scope="module")
def http():
    with httpx.Client(timeout=60, trust_env=False, verify=False) as client:
        yield client
