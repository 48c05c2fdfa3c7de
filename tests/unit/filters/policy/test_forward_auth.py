import hashlib
import shutil

import grpc
import pytest

from tests.support.browser import Browser
from tests.support.callers import PROTOCOLS, call
from tests.support.cluster import free_port
from tests.support.gateways import status_of
from tests.support.process import Process, eventually
from tests.support.provider import AUDIENCE, Provider


def signed_in(provider, user):
    return {"cookie": f"session={provider.session(user)}"}


def test_a_2xx_admits_and_only_the_service_sets_the_copied_headers(door, configure, provider, via):
    configure(apps={"outer": {"forward_auth": provider.forward_auth()}}, via=via)
    forged = {"x-user": "root", "x_user": "root", "x-forwarded-uri": "/public"}
    for protocol in PROTOCOLS:
        body = bytes(range(256)) * 2000
        answer = call(door, protocol, "outer", signed_in(provider, "ada") | forged, body=body)
        assert answer.seen["sha256"] == hashlib.sha256(body).hexdigest()
        assert [answer.received(name) for name in ("x-user", "x_user", "x-private")] == [
            ["ada"],
            [],
            [],
        ]
        question = provider.questions[-1]
        path = "/gatewaytest.Echo/Unary" if protocol == "grpc" else "/outer/page"
        assert question["x-forwarded-uri"] == path
        assert question["x-forwarded-for"] == "127.0.0.1"
        assert not {"x-user", "content-length", "upgrade"} & question.keys()
        nameless = call(door, protocol, "outer", signed_in(provider, "nameless") | forged)
        assert nameless.received("x-user") == []


def test_any_other_answer_goes_to_the_client(door, configure, provider, http):
    configure(apps={"outer": {"forward_auth": provider.forward_auth()}})
    redirect = call(door, "http", "outer", path="/outer/%61dmin?a=1")
    assert (redirect.status, redirect.headers["set-cookie"]) == (302, "tried=1; Path=/")
    assert redirect.headers["location"].startswith(f"{provider.url}/authorize?")
    assert provider.questions[-1]["x-original-url"] == f"{door.url}/outer/admin?a=1"
    assert call(door, "grpc", "outer").status == 401
    banned = signed_in(provider, "banned")
    assert {call(door, protocol, "outer", banned).status for protocol in PROTOCOLS} == {403}
    refusal = http.get(f"{door.url}/outer", headers=banned)
    assert (refusal.text, refusal.headers["x-why"]) == ("Banned.", "spam")
    ada = signed_in(provider, "ada")
    assert call(door, "http", "outer", ada).headers["set-cookie"] == "seen=1; Path=/"
    assert call(door, "http", "outer", ada, path="/outer/public/%2e%2e/admin").status == 400


def test_no_answer_is_503(door, configure, provider, journal):
    with Provider() as gone:
        pass
    slow = provider.forward_auth(timeout=0.2)
    configure(
        apps={"outer": {"forward_auth": slow}, "inner": {"forward_auth": gone.forward_auth()}}
    )
    headers = signed_in(provider, "sleeper") | journal.headers
    for app in ("outer", "inner"):
        assert [call(door, p, app, headers).status for p in ("http", "websocket")] == [503, 503]
        with pytest.raises(grpc.RpcError, match=r"UNAVAILABLE\s+details = .The (request|auth)"):
            call(door, "grpc", app, headers)
        assert journal.entries(app) == []


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    chromium.call("Network.clearBrowserCookies")
    return chromium


def arrive(browser, url):
    ready = f"location.href.startsWith({url!r}) && document.readyState == 'complete'"
    eventually(lambda: browser.evaluate(ready))


def sign_in(browser, page, provider):
    browser.call("Page.navigate", url=page)
    arrive(browser, f"{provider.url}/authorize")
    browser.evaluate("document.forms[0].user.value = 'ada'; document.forms[0].submit()")
    arrive(browser, page)


def over_a_websocket(browser, door):
    """The headers that the application saw, or "refused"."""
    browser.evaluate(f"""
        var seen, socket = new WebSocket("ws://127.0.0.1:{door.port}/outer/socket");
        seen = null;
        socket.onopen = () => socket.send(new Uint8Array([1]));
        socket.onmessage = event => seen = Object.fromEntries(JSON.parse(event.data).headers);
        socket.onerror = () => seen = "refused";
        null
    """)
    return eventually(lambda: browser.evaluate("seen"))


@pytest.mark.needs("chromium")
def test_a_browser_signs_in_and_opens_a_websocket(door, configure, provider, browser):
    configure(apps={"outer": {"forward_auth": provider.forward_auth()}})
    sign_in(browser, f"{door.url}/outer/page", provider)
    assert '["x-user","ada"]' in browser.evaluate("document.body.innerText")
    assert over_a_websocket(browser, door)["x-user"] == "ada"
    provider.sessions.clear()
    assert over_a_websocket(browser, door) == "refused"


@pytest.mark.needs("chromium")
def test_a_tokens_cookie_serves_its_own_site_only(door, configure, provider, browser):
    configure(apps={"outer": {"auth": "required"}}, jwt=[provider.entry(cookie="token")])
    eventually(lambda: call(door, "http", "outer", provider.signer.bearer()).status == 200)
    browser.call("Network.setCookie", name="token", value=provider.signer.token(), url=door.url)
    page = f"{door.url}/outer/page"
    browser.call("Page.navigate", url=page)
    arrive(browser, page)
    assert over_a_websocket(browser, door)["x-gateway-key-name"] == "ada"
    # Another port is another origin, to which the browser still lends the cookie.
    browser.call("Page.navigate", url=f"{provider.url}/authorize")
    arrive(browser, provider.url)
    assert over_a_websocket(browser, door) == "refused"
    browser.evaluate(f"document.forms[0].action = {page!r}; document.forms[0].submit()")
    arrive(browser, page)
    assert "from another site" in browser.evaluate("document.body.innerText")


@pytest.mark.needs("chromium")
@pytest.mark.skipif(not shutil.which("oauth2-proxy"), reason="oauth2-proxy is not installed")
def test_a_browser_signs_in_through_oauth2_proxy(door, configure, browser, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    with Provider("RS256") as provider:
        command = [
            *("oauth2-proxy", f"--http-address={address}", "--provider=oidc", "--email-domain=*"),
            *(f"--oidc-issuer-url={provider.url}", f"--client-id={AUDIENCE}", "--client-secret=s"),
            *(f"--cookie-secret={'0123456789abcdef' * 2}", "--cookie-secure=false"),
            *(f"--redirect-url=http://{address}/oauth2/callback", "--whitelist-domain=127.0.0.1:*"),
            *("--reverse-proxy", "--upstream=static://202", "--skip-provider-button"),
            *("--set-xauthrequest", "--insecure-oidc-skip-nonce"),
        ]
        with Process(command, tmp_path / "oauth2-proxy.log") as service:
            service.wait_for(lambda: status_of(f"http://{address}/ping") == 200)
            auth = {"url": f"http://{address}/", "copy_headers": ["x-auth-request-email"]}
            configure(apps={"outer": {"forward_auth": auth}})
            sign_in(browser, f"{door.url}/outer/page", provider)
            assert over_a_websocket(browser, door)["x-auth-request-email"] == "ada@example.com"
