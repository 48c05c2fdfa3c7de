"""Asks a `Plane` about requests. It has no replica, so one that is admitted waits in its queue."""

import asyncio
import hashlib

from gateway.base.request import HTTP, Request
from gateway.control.child_messages import ProviderKeys
from tests.support.provider import AUDIENCE, Signer, key_set
from tests.unit.plane import Client, Plane

ISSUER = "https://login.example.com"
SOURCE = f"{ISSUER}/keys"
SIGNER = Signer(ISSUER)
ADMITTED = "admitted"
TRICKLE = 0.001  # too slow to refill during a test


def key(name, **options):
    """Its secret is its name."""
    return {"name": name, "sha256": hashlib.sha256(name.encode()).hexdigest(), **options}


def issuer(**options):
    return {"issuer": ISSUER, "audience": AUDIENCE, "jwks": SOURCE, **options}


def plane_with_tokens(*entries, signers=(SIGNER,), **config):
    plane = Plane({"jwt": list(entries) or [issuer()], **config})
    plane.tell(ProviderKeys({SOURCE: key_set(*signers)}))
    return plane


def ask(plane, headers=None, path="/app", address="127.0.0.1", method="GET", protocol=HTTP):
    pairs = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
    client = Client()
    client.request = Request(
        protocol, method, path.encode(), b"", pairs, "1.1", "http", (address, 1), None
    )
    client.stream = plane.handle(client.request, client)
    return client


def verdict(*arguments, **options):
    """Of the guards that can tell at once."""
    client = ask(*arguments, **options)
    client.stream.on_client_gone()
    return client.status or ADMITTED


async def decided(client):
    while not client.status and client.stream.upstream is None:
        await asyncio.sleep(0.005)
    return client.status or ADMITTED
