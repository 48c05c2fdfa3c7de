import os
from concurrent.futures import ThreadPoolExecutor

from tests.support.callers import PROTOCOLS, bearer, call, key
from tests.support.process import eventually
from tests.support.provider import Signer, key_set

GUARDED = {"outer": {"auth": "required"}, "inner": {"auth": "required"}}


def status(door, headers):
    return call(door, "http", "outer", headers).status


def test_a_token_from_a_discovered_provider_gets_in(door, configure, provider, via, http):
    entry = provider.entry(apps=["outer"], require={"groups": "ml"})
    configure([key("a")], jwt=[entry], via=via)
    signer, stranger = provider.signer, Signer(provider.url)
    stranger.id = signer.id
    right, wrong = signer.bearer(groups=["ml"]), stranger.bearer(groups=["ml"])
    eventually(lambda: status(door, right) == 200)
    for protocol in PROTOCOLS:
        answer = call(door, protocol, "outer", right | {"x-gateway-issuer": "forged"})
        assert answer.received("x-gateway-key-name") == ["ada"]
        assert answer.received("x-gateway-issuer") == [provider.url]
        assert answer.received("authorization") == []
        assert call(door, protocol, "outer", bearer("a")).received("x-gateway-issuer") == []
        assert call(door, protocol, "inner", right).status == 403
        assert call(door, protocol, "outer", signer.bearer(groups=["web"])).status == 403
        assert call(door, protocol, "outer", wrong).status == 401
        assert call(door, protocol, "outer").status == 401
    assert list(http.get(f"{door.url}/-/routes", headers=right).json().values()) == ["outer"]
    eventually(lambda: '"ada"' in door.log)
    shown = door.log + "".join(
        http.get(f"{door.admin_url}/{p}").text for p in ("metrics", "status")
    )
    for headers in (right, wrong):
        assert not any(part in shown for part in headers["authorization"].split(".")[1:])


def test_an_open_application_gets_the_token_of_a_new_signing_key(door, configure, provider, via):
    configure(apps={"inner": {"auth": "required"}}, jwt=[provider.entry()], via=via)
    eventually(lambda: call(door, "http", "inner", provider.signer.bearer()).status == 200)
    provider.signer = Signer(provider.url)
    headers = provider.signer.bearer()
    for protocol in reversed(PROTOCOLS) if via == "link" else PROTOCOLS:
        answer = call(door, protocol, "outer", headers)
        assert answer.received("x-gateway-key-name") == ["ada"]
        assert answer.received("authorization") == [headers["authorization"]]
        assert call(door, protocol, "inner", headers).received("authorization") == []


def test_unknown_keys_do_not_flood_the_provider_and_the_last_keys_outlive_it(
    door, configure, provider, http
):
    configure(apps=GUARDED, jwt=[provider.entry()])
    eventually(lambda: status(door, provider.signer.bearer()) == 200)
    strangers = [Signer(provider.url).bearer() for _ in range(60)]
    with ThreadPoolExecutor(len(strangers)) as pool:
        assert set(pool.map(lambda headers: status(door, headers), strangers)) == {401}
    assert provider.hits["/keys"] < 10
    provider.is_away = True
    configure(apps=GUARDED, jwt=[provider.entry()])
    eventually(lambda: "The last ones stay" in http.get(f"{door.admin_url}/status").text)
    assert status(door, provider.signer.bearer("never-seen")) == 200
    old, provider.signer, provider.is_away = provider.signer, Signer(provider.url), False
    assert status(door, provider.signer.bearer()) == 200
    assert status(door, old.bearer("never-seen")) == 401


def test_a_new_gateway_is_ready_with_its_keys_and_so_is_a_new_worker(start_gateway, tmp_path):
    old, new, file = Signer("ours"), Signer("ours"), tmp_path / "keys.json"
    file.write_text(key_set(old))
    gateway = start_gateway(
        config={"jwt": [{"issuer": "ours", "audience": "serve", "jwks": str(file)}]}
    )
    assert status(gateway, old.bearer()) == 200
    (tmp_path / "new").write_text(key_set(new))
    os.replace(tmp_path / "new", file)
    eventually(lambda: status(gateway, new.bearer()) == 200)
    (worker,) = gateway.workers()
    worker.kill()
    gateway.wait_for(lambda: set(gateway.workers()) - {worker})
    assert (status(gateway, new.bearer()), status(gateway, old.bearer())) == (200, 401)


def test_an_expired_key_is_refused_and_named_in_the_status(door, configure, http):
    configure([key("old", expires="2020-01-31")])
    assert {call(door, protocol, "outer", bearer("old")).status for protocol in PROTOCOLS} == {401}
    assert "The key old expired on 2020-01-31" in http.get(f"{door.admin_url}/status").text
