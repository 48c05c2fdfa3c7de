"""A provider changes its signing keys, while a real control plane follows it for one worker."""

import asyncio
import contextlib
import json
import time

import pytest

from gateway.config.settings import Settings
from gateway.control.messages import KeysFetched, ProviderKeys, WantKeys
from gateway.filters.auth import authentication
from gateway.supervisor import providers
from gateway.supervisor.control_plane import ControlPlane
from tests.support.provider import Provider, Signer, key_set
from tests.unit.agent.replica import on_a_loop, until
from tests.unit.filters.auth.issuer import ISSUER, SOURCE, plane_with_tokens
from tests.unit.rig import ADMITTED, Plane, ask, decided, verdict


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setattr(providers, "REFRESH_SECONDS", 3600)
    monkeypatch.setattr(providers, "LEAST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(authentication, "WAIT_SECONDS", 3600)
    monkeypatch.setenv("GATEWAY_TOKEN", "secret")
    with Provider() as provider:
        yield provider


@contextlib.asynccontextmanager
async def following(provider, folder):
    """The two planes are joined as under ASGI, where messages are passed without encoding."""
    config = {"jwt": [provider.entry()], "apps": {"open": {"auth": "none"}}}
    (file := folder / "gateway.yaml").write_text(json.dumps(config))
    control = ControlPlane(Settings(config=str(file), bridges=(("127.0.0.1", 1),)))
    plane = Plane(apps=("app", "open"), send=lambda message: control.on_message(0, message))
    control.attach(0, plane.on_message)
    plane.directory.all_lost = False  # The rig stands in for the cluster that has no bridge here.
    task = asyncio.create_task(control._providers.run())
    await until(lambda: control._providers.has_tried_all)
    yield plane
    task.cancel()


@pytest.mark.parametrize("path", ["/app", "/open", "/-/routes"])
@on_a_loop
async def test_the_first_token_of_a_new_signing_key_gets_in(provider, tmp_path, path):
    async with following(provider, tmp_path) as plane:
        for rotations in (1, 2):
            old, provider.signer = provider.signer, Signer(provider.url)
            clients = [ask(plane, provider.signer.bearer(f"user-{n}"), path) for n in range(30)]
            assert {await decided(client) for client in clients} <= {ADMITTED, 200}
            assert [c.request.caller.name for c in clients] == [f"user-{n}" for n in range(30)]
            assert provider.hits["/keys"] == 1 + rotations
        assert await decided(ask(plane, old.bearer())) == 401


@on_a_loop
async def test_unknown_key_ids_cannot_shorten_the_pause(provider, tmp_path, monkeypatch):
    monkeypatch.setattr(providers, "LEAST_PAUSE_SECONDS", 3600)
    monkeypatch.setattr(authentication, "WAIT_SECONDS", 0.02)
    async with following(provider, tmp_path) as plane:
        for _ in range(5):
            assert await decided(ask(plane, Signer(provider.url).bearer())) == 503
        assert provider.hits["/keys"] == 1


@on_a_loop
async def test_a_token_that_comes_before_its_key_is_no_guess(provider, tmp_path):
    async with following(provider, tmp_path) as plane:
        early = Signer(provider.url)
        clients = [ask(plane, early.bearer()) for _ in range(2 * authentication.BURST)]
        assert {await decided(client) for client in clients} == {401}
        too_soon = provider.signer.bearer(nbf=time.time() + 600)
        assert {verdict(plane, too_soon) for _ in range(2 * authentication.BURST)} == {401}
        provider.signer = early
        assert await decided(ask(plane, early.bearer())) == ADMITTED


@on_a_loop
async def test_an_outage_does_not_tell_a_client_that_its_token_is_wrong(provider, tmp_path):
    async with following(provider, tmp_path) as plane:
        provider.is_away, new = True, Signer(provider.url).bearer()
        assert await decided(ask(plane, new)) == 503
        assert await decided(ask(plane, new, "/open")) == ADMITTED
        assert verdict(plane, provider.signer.bearer()) == ADMITTED


@pytest.mark.parametrize("keys", [[], None, [{"kty": "oct", "k": "AA"}]])
@on_a_loop
async def test_a_set_without_a_signing_key_ends_every_token(provider, tmp_path, keys):
    async with following(provider, tmp_path) as plane:
        headers = provider.signer.bearer()
        assert verdict(plane, headers) == ADMITTED
        provider.published = json.dumps({"keys": keys})
        assert await decided(ask(plane, Signer(provider.url).bearer())) == 401  # prompts a fetch
        assert await decided(ask(plane, headers)) == 401


@on_a_loop
async def test_a_fetch_that_began_before_the_request_does_not_refuse_it():
    plane, new, before = plane_with_tokens(), Signer(ISSUER), time.monotonic()
    client = ask(plane, new.bearer())
    plane.tell(KeysFetched(SOURCE, before, True))
    assert (client.status, plane.reports.count(WantKeys(SOURCE))) == (None, 2)
    plane.tell(ProviderKeys({SOURCE: key_set(new)}))
    plane.tell(KeysFetched(SOURCE, time.monotonic(), True))
    assert await decided(client) == ADMITTED


@on_a_loop
async def test_few_requests_wait_for_a_key_and_an_expired_token_never_does(monkeypatch):
    monkeypatch.setattr(authentication, "MAX_WAITING", 2)
    plane, new = plane_with_tokens(), Signer(ISSUER)
    assert verdict(plane, new.bearer(exp=1)) == 401
    clients = [ask(plane, new.bearer()) for _ in range(3)]
    assert [client.status for client in clients] == [None, None, 503]
    clients[0].stream.on_client_gone()
    assert ask(plane, new.bearer()).status is None
