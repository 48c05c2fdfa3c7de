"""Tokens in the shapes that real providers issue, with the entry that the manual gives for each."""

import json
import time

import jwt
import pytest
from click.testing import CliRunner

from gateway import cli
from tests.unit.agent.replica import on_a_loop
from tests.unit.filters.auth.issuer import SIGNER, issuer, plane_with_tokens
from tests.unit.rig import ADMITTED, ask

KEYCLOAK = "https://sso.example.com/realms/ml"
DEX = "https://dex.example.com/dex"
ENTRA_1 = "https://sts.windows.net/7e4a/"
ENTRA_2 = "https://login.microsoftonline.com/7e4a/v2.0"
AUTH0 = "https://example.eu.auth0.com/"
OKTA = "https://example.okta.com/oauth2/default"
GOOGLE = "https://accounts.google.com"
COGNITO = "https://cognito-idp.eu-west-1.amazonaws.com/eu-west-1_Ab1"
KUBERNETES = "https://kubernetes.default.svc.cluster.local"

# By issuer: its audience, and what it requires.
ENTRIES = {
    KEYCLOAK: ("serve", {"realm_access.roles": "ml", "resource_access.api.example.roles": "use"}),
    DEX: ("serve", {"groups": "ml", "email_verified": "true"}),
    ENTRA_1: ("api://serve", {"scp": "predict"}),
    ENTRA_2: ("6e74", {"roles": "Predict"}),
    AUTH0: ("https://serve.example.com", {"https://example.com/org.tier": "gold"}),
    OKTA: ("api://default", {"scp": "predict"}),
    GOOGLE: ("https://serve.example.com", {"email": "job@p.iam.gserviceaccount.com"}),
    COGNITO: ("1client", {"cognito:groups": "ml"}),
    KUBERNETES: (
        "serve",
        {"kubernetes.io.namespace": "ml", "kubernetes.io.serviceaccount.name": "job"},
    ),
}
keycloak = {
    "iss": KEYCLOAK,
    "aud": ["serve", "account"],
    "typ": "Bearer",
    "azp": "web",
    "realm_access": {"roles": ["ml"]},
    "resource_access": {"api.example": {"roles": ["use"]}},
}
dex = {"iss": DEX, "aud": "serve", "groups": ["ml"], "email_verified": True}
entra_1 = {"iss": ENTRA_1, "aud": "api://serve", "ver": "1.0", "tid": "7e4a", "scp": "read predict"}
entra_2 = {"iss": ENTRA_2, "aud": "6e74", "ver": "2.0", "tid": "7e4a", "roles": ["Predict"]}
auth0 = {
    "iss": AUTH0,
    "sub": "auth0|123",
    "aud": ["https://serve.example.com", f"{AUTH0}userinfo"],
    "https://example.com/org": {"tier": "gold"},
}
okta = {"iss": OKTA, "aud": "api://default", "ver": 1, "scp": ["openid", "predict"]}
google = {
    "iss": GOOGLE,
    "aud": "https://serve.example.com",
    "azp": "1123",
    "email": "job@p.iam.gserviceaccount.com",
}
cognito = {"iss": COGNITO, "token_use": "access", "client_id": "1client", "cognito:groups": ["ml"]}
kubernetes = {
    "iss": KUBERNETES,
    "sub": "system:serviceaccount:ml:job",
    "aud": ["serve"],
    "kubernetes.io": {"namespace": "ml", "serviceaccount": {"name": "job", "uid": "a087"}},
}
LOGOUT = {"events": {"http://schemas.openid.net/event/backchannel-logout": {}}}

# Each is the header's `typ`, and the claims.
ACCESS_TOKENS = {
    "Keycloak": ("JWT", keycloak),
    "Keycloak, RFC 9068": ("at+jwt", keycloak),
    "Dex, whose access tokens look like ID tokens": (None, dex | {"at_hash": "x", "nonce": "n"}),
    "Entra v1": ("JWT", entra_1 | {"appid": "c1"}),
    "Entra v2": ("JWT", entra_2 | {"azp": "c1"}),
    "Auth0": ("JWT", auth0 | {"azp": "web", "gty": "password"}),
    "Auth0, RFC 9068": ("application/at+jwt", auth0 | {"client_id": "web", "jti": "73Wa"}),
    "Okta": (None, okta | {"jti": "AT.xtjh", "cid": "0oa1"}),
    "Google": ("JWT", google),
    "Google, without the scheme": ("JWT", google | {"iss": "accounts.google.com"}),
    "Cognito": (None, cognito),
    "Kubernetes": (None, kubernetes),
}
ID_TOKENS = {
    "Keycloak": ("JWT", keycloak | {"typ": "ID"}),
    "Entra v1": ("JWT", entra_1 | {"nonce": "n"}),
    "Entra v2": ("JWT", entra_2 | {"nonce": "n"}),
    "Okta": (None, okta | {"jti": "ID.T-ng"}),
    "Cognito": (None, cognito | {"token_use": "id", "aud": "1client"}),
}
OTHER_TOKENS = {
    "Keycloak, refresh": ("JWT", keycloak | {"typ": "Refresh"}, "not an access token"),
    "Keycloak, offline": ("JWT", keycloak | {"typ": "Offline"}, "not an access token"),
    "Keycloak, logout": ("JWT", keycloak | {"typ": "Logout"}, "not an access token"),
    "Keycloak, DPoP": ("JWT", keycloak | {"typ": "DPoP", "cnf": {"jkt": "0Z"}}, "no bearer token"),
    "bound to a certificate": ("at+jwt", auth0 | {"cnf": {"x5t#S256": "bw"}}, "no bearer token"),
    "logout, by its type": ("logout+jwt", auth0, "not an access token"),
    "logout, by its event": ("JWT", auth0 | LOGOUT, "not an access token"),
    "a security event": ("application/secevent+JWT", okta, "not an access token"),
    "Auth0, ID": ("JWT", auth0 | {"aud": "web"}, "another audience"),
    "Cognito, another client": (None, cognito | {"client_id": "2client"}, "no aud claim"),
    "Cognito, another resource": (None, cognito | {"aud": "https://other"}, "another audience"),
    "a client's id without Cognito": (None, cognito | {"token_use": "other"}, "no aud claim"),
    "Kubernetes, for its API": (None, kubernetes | {"aud": [KUBERNETES]}, "another audience"),
}


def send(media_type, claims, **options):
    entries = [
        issuer(issuer=name, audience=audience, require=require, **options)
        for name, (audience, require) in ENTRIES.items()
    ]
    now = int(time.time())
    claims = {"sub": "ada", "iat": now, "exp": now + 300} | claims
    token = jwt.encode(claims, SIGNER.key, "ES256", {"kid": SIGNER.id, "typ": media_type})
    return ask(plane_with_tokens(*entries), {"authorization": f"Bearer {token}"})


@pytest.mark.parametrize("shape", ACCESS_TOKENS)
@on_a_loop
async def test_each_providers_access_token_gets_in(shape):
    client = send(*ACCESS_TOKENS[shape])
    assert (client.status or ADMITTED, client.body) == (ADMITTED, b"")


@pytest.mark.parametrize("shape", ID_TOKENS)
@on_a_loop
async def test_an_id_token_gets_in_only_where_it_is_allowed(shape):
    client = send(*ID_TOKENS[shape])
    assert (client.status, b"it is an ID token" in client.body) == (401, True)
    assert send(*ID_TOKENS[shape], allow_id_tokens=True).status is None


@pytest.mark.parametrize("shape", OTHER_TOKENS)
@on_a_loop
async def test_no_other_kind_of_token_gets_in(shape):
    media_type, claims, why = OTHER_TOKENS[shape]
    client = send(media_type, claims, allow_id_tokens=True)
    assert client.status == 401
    assert why in client.body.decode()


@on_a_loop
async def test_a_claim_with_dots_can_also_refuse():
    account = {"namespace": "web", "serviceaccount": {"name": "job"}}
    assert send(None, kubernetes | {"kubernetes.io": account}).status == 403


@pytest.mark.parametrize(
    "name", [GOOGLE, "https://token.actions.githubusercontent.com", "https://gitlab.com"]
)
@on_a_loop
async def test_an_issuer_that_serves_the_public_admits_only_whom_the_file_requires(name, tmp_path):
    ours = issuer(issuer=name, audience="serve", require={"sub": "ada"})
    everyone = issuer(issuer=name, audience="serve")

    def status(caller):
        claims = {"iss": name, "aud": "serve", "sub": caller, "exp": time.time() + 300}
        token = jwt.encode(claims, SIGNER.key, "ES256", {"kid": SIGNER.id})
        return ask(plane_with_tokens(ours, everyone), {"authorization": f"Bearer {token}"}).status

    assert (status("ada"), status("stranger")) == (None, 403)
    file = tmp_path / "gateway.yaml"
    file.write_text(json.dumps({"jwt": [{"issuer": name, "audience": "serve"}]}))
    result = CliRunner().invoke(cli.check, [str(file)])
    assert result.exit_code == 0
    assert "admits nobody without `require`" in result.stderr
