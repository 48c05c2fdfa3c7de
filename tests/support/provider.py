"""An OIDC provider and a forward-authentication service, on a port of loopback.

/.well-known/openid-configuration, /keys, /authorize, /token    OIDC, with a sign-in form
/check                                                          forward authentication
"""

import html
import json
import secrets
import threading
import time
from collections import Counter
from http.cookies import SimpleCookie
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

AUDIENCE = "serve"
_MAKERS = {
    "RS256": lambda: rsa.generate_private_key(65537, 2048),
    "ES256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate,
}


class Signer:
    """One signing key."""

    def __init__(self, issuer, algorithm="ES256"):
        self.issuer, self.algorithm, self.id = issuer, algorithm, secrets.token_hex(4)
        self.key = _MAKERS[algorithm]()
        public = jwt.get_algorithm_by_name(algorithm).to_jwk(self.key.public_key(), as_dict=True)
        self.public = {**public, "kid": self.id, "use": "sig"}

    def token(self, sub="ada", **claims):
        """A claim of None is left out."""
        usual = {"iss": self.issuer, "aud": AUDIENCE, "sub": sub, "exp": time.time() // 1 + 3600}
        given = {name: value for name, value in (usual | claims).items() if value is not None}
        return jwt.encode(given, self.key, self.algorithm, {"kid": self.id})

    def bearer(self, sub="ada", **claims):
        return {"authorization": f"Bearer {self.token(sub, **claims)}"}


def key_set(*signers):
    return json.dumps({"keys": [signer.public for signer in signers]})


class Provider(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, algorithm="ES256"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.signer = Signer(self.url, algorithm)
        self.is_away = False
        self.published = None  # in place of the signer's key set
        self.jwks_uri = f"{self.url}/keys"
        self.hits = Counter()  # by path
        self.questions = []  # the headers of each request to /check
        self.sessions = {}  # a user's name, by cookie or by authorization code
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def entry(self, **options):
        """For the configuration's `jwt`."""
        return {"issuer": self.url, "audience": AUDIENCE, **options}

    def forward_auth(self, **options):
        return {"url": f"{self.url}/check", "copy_headers": ["X-User"], **options}

    def session(self, user):
        self.sessions[session := secrets.token_hex(8)] = user
        return session


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, provider = urlsplit(self.path), self.server
        provider.hits[url.path] += 1
        form = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        fields = dict(parse_qsl(url.query) + parse_qsl(form))
        if provider.is_away:
            self._send(503)
        else:
            getattr(self, "_" + url.path.rpartition("/")[2].replace("-", "_"))(provider, fields)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _openid_configuration(self, provider, _):
        paths = {"authorization_endpoint": "authorize", "token_endpoint": "token"}
        document = {name: f"{provider.url}/{path}" for name, path in paths.items()}
        self._send(
            200, json.dumps({"issuer": provider.url, "jwks_uri": provider.jwks_uri, **document})
        )

    def _keys(self, provider, _):
        self._send(200, provider.published or key_set(provider.signer))

    def _moved(self, provider, _):
        self._send(302, "", {"location": f"{provider.url}/keys"})

    def _authorize(self, provider, fields):
        if "user" not in fields:
            page = f'<form method=post action="{html.escape(self.path)}"><input name=user></form>'
            self._send(200, page, {"content-type": "text/html"})
            return
        session, back = provider.session(fields["user"]), fields["redirect_uri"]
        if "state" in fields:
            back += "?" + urlencode({"code": session, "state": fields["state"]})
        self._send(303, "", {"location": back, "set-cookie": f"session={session}; HttpOnly"})

    def _token(self, provider, fields):
        user = provider.sessions[fields["code"]]
        token = provider.signer.token(user, email=f"{user}@example.com")
        answer = {"access_token": token, "id_token": token, "token_type": "Bearer"}
        self._send(200, json.dumps(answer), {"content-type": "application/json"})

    def _check(self, provider, _):
        provider.questions.append({name.lower(): value for name, value in self.headers.items()})
        cookie = SimpleCookie(self.headers.get("cookie", "")).get("session")
        user = cookie and provider.sessions.get(cookie.value)
        if user == "sleeper":
            provider.closing.wait()
        elif user == "banned":
            self._send(403, "Banned.", {"x-why": "spam"})
        elif user == "nameless":
            self._send(200)
        elif user:
            self._send(202, "", {"x-user": user, "x-private": "1", "set-cookie": "seen=1; Path=/"})
        else:
            back = urlencode({"redirect_uri": self.headers["x-original-url"]})
            place = f"{provider.url}/authorize?{back}"
            self._send(302, "Sign in.", {"location": place, "set-cookie": "tried=1; Path=/"})

    def _send(self, status, text="", headers=None):
        self.send_response(status)
        for name, value in {"content-length": len(text), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())
