import asyncio
import contextlib
import json
import re

import httpx
import pytest
from click.testing import CliRunner

from gateway import cli
from gateway.config.schema import Jwt
from gateway.supervisor import providers
from tests.support import watch
from tests.support.gateways import Gateway
from tests.support.provider import Provider, Signer, key_set
from tests.unit.agent.replica import on_a_loop, until
from tests.unit.stand_in import App, StandInCluster


@pytest.fixture
def provider(monkeypatch):
    for name in ("REFRESH_SECONDS", "_FILE_SECONDS", "_FIRST_RETRY_SECONDS"):
        monkeypatch.setattr(providers, name, 0.02)
    with Provider() as provider:
        yield provider


@contextlib.asynccontextmanager
async def following(entry):
    followed = providers.Providers(lambda: None, lambda _: None)
    followed.configure([Jwt(**entry)])
    task = asyncio.create_task(followed.run())
    await until(lambda: followed.has_tried_all)
    yield followed
    task.cancel()


def has_only(followed, signer):
    return list(followed.key_sets.values()) == [key_set(signer)]


@pytest.mark.parametrize("by_url", [False, True])
@on_a_loop
async def test_keys_are_followed_and_stay_while_the_provider_is_away(provider, by_url):
    entry = provider.entry(jwks=f"{provider.url}/keys" if by_url else None)
    async with following(entry) as followed:
        assert has_only(followed, provider.signer)
        provider.is_away = True
        await until(lambda: "answers 503. The last ones stay" in str(followed.problems))
        assert has_only(followed, provider.signer)
        provider.signer, provider.is_away = Signer(provider.url), False
        await until(lambda: has_only(followed, provider.signer) and not followed.problems)


@on_a_loop
async def test_a_file_is_followed_and_a_cut_one_changes_nothing(provider, tmp_path):
    (file := tmp_path / "keys.json").write_text(key_set(provider.signer), "utf-8-sig")
    async with following(provider.entry(jwks=str(file))) as followed:
        file.write_text('{"keys": [')
        await until(lambda: followed.problems)
        assert has_only(followed, provider.signer)
        file.write_text(key_set(new := Signer(provider.url)))
        await until(lambda: has_only(followed, new))


@on_a_loop
async def test_an_issuer_that_differs_by_a_slash_is_explained(provider):
    async with following(provider.entry(issuer=provider.url + "/")) as followed:
        assert followed.key_sets == {}
        assert f"it calls itself '{provider.url}'" in str(*followed.problems.values())


def test_the_warning_about_a_slash_names_the_status_that_clients_get(provider, tmp_path):
    config = {"jwt": [provider.entry(issuer=provider.url + "/")]}
    with (
        StandInCluster([App("a", "/", None)]) as cluster,
        Gateway(tmp_path, bridges=[cluster], config=config) as gateway,
    ):
        answer = httpx.get(gateway.wait_until_ready().url, headers=provider.signer.bearer())
        (warning,) = watch.status(gateway)["warnings"]
    assert answer.status_code == 401
    assert warning.endswith("Tokens with that name get 401.")


@on_a_loop
async def test_an_emptied_file_withdraws_its_keys_and_the_status_says_so(provider, tmp_path):
    (file := tmp_path / "keys.json").write_text(key_set(provider.signer))
    async with following(provider.entry(jwks=str(file))) as followed:
        file.write_text(key_set())
        await until(lambda: "publishes no usable signing key" in str(followed.problems))
        assert list(followed.key_sets.values()) == [key_set()]


@pytest.mark.parametrize(
    ("entry", "is_refused"),
    [
        ({"issuer": "http://sso.example.com"}, True),
        ({"issuer": "https://sso.example.com", "jwks": "HTTP://10.0.0.1/keys"}, True),
        ({"issuer": "http://localhost.example.com"}, True),
        ({"issuer": "http://sso.example.com", "allow_http": True}, False),
        ({"issuer": "http://sso.example.com", "jwks": "https://sso.example.com/keys"}, False),
        ({"issuer": "http://localhost:5556"}, False),
        ({"issuer": "http://[::1]:5556"}, False),
    ],
)
def test_a_file_with_keys_over_plain_http_opens_with_a_warning(tmp_path, entry, is_refused):
    (file := tmp_path / "gateway.yaml").write_text(json.dumps({"jwt": [entry | {"audience": "a"}]}))
    result = CliRunner().invoke(cli.check, [str(file)])
    assert (result.exit_code, result.stdout) == (0, f"{file} is valid.\n")
    assert bool(re.search("plain HTTP.*allow_http", result.stderr)) == is_refused


@on_a_loop
async def test_no_file_discovery_or_redirect_fetches_keys_over_plain_http(provider, monkeypatch):
    async with following(provider.entry(jwks=f"{provider.url}/moved")) as followed:
        assert "it answers 302" in str(followed.problems)
    # The provider's other name plays a remote host, so that nothing can leave this machine.
    monkeypatch.setattr("gateway.config.schema.is_loopback", lambda host: host == "127.0.0.1")
    provider.jwks_uri = provider.jwks_uri.replace("127.0.0.1", "localhost")
    for entry in (provider.entry(), provider.entry(jwks=provider.jwks_uri)):
        async with following(entry) as followed:
            assert "plain HTTP" in str(followed.problems)
            assert followed.key_sets == {}
    assert provider.hits["/keys"] == 0
    async with following(provider.entry(allow_http=True)) as followed:
        assert has_only(followed, provider.signer)
