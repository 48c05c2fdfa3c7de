"""An issuer of tokens, and a `Plane` that has its keys."""

from gateway.control.messages import ProviderKeys
from tests.support.provider import AUDIENCE, Signer, key_set
from tests.unit.rig import Plane

ISSUER = "https://login.example.com"
SOURCE = f"{ISSUER}/keys"
SIGNER = Signer(ISSUER)


def issuer(**options):
    return {"issuer": ISSUER, "audience": AUDIENCE, "jwks": SOURCE, **options}


def plane_with_tokens(*entries, signers=(SIGNER,), **config):
    plane = Plane({"jwt": list(entries) or [issuer()], **config})
    plane.tell(ProviderKeys({SOURCE: key_set(*signers)}))
    return plane
