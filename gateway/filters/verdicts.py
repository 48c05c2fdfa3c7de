"""Why a request has no caller. No message repeats any part of a credential."""

from dataclasses import dataclass, replace
from typing import final

from gateway.base.errors import Failure, Reason

# The error codes of RFC 6750. A request without a credential gets none.
INVALID_TOKEN = "invalid_token"
INSUFFICIENT_SCOPE = "insufficient_scope"


@final
@dataclass(frozen=True, slots=True)
class UnknownKey:
    """A token names a signing key that its issuer may have published since the last fetch."""

    source: str  # where that issuer's keys come from


def invalid_token(why: str) -> Failure:
    return Failure(Reason.NO_KEY, f"The token is not valid: {why}.", bearer_error=INVALID_TOKEN)


def lacks_rights(message: str) -> Failure:
    return Failure(Reason.FORBIDDEN, message, bearer_error=INSUFFICIENT_SCOPE)


def throttled(wait: float) -> Failure:
    return Failure(Reason.RATE_LIMITED, "This address has sent too many wrong credentials.", wait)


NO_KEY = Failure(
    Reason.NO_KEY, "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
)
NO_TOKEN = Failure(Reason.NO_KEY, "Send a valid token or API key, as `Authorization: Bearer ...`.")
WRONG_KEY = replace(NO_KEY, bearer_error=INVALID_TOKEN)
WRONG_TOKEN = replace(NO_TOKEN, bearer_error=INVALID_TOKEN)
KEY_EXPIRED = Failure(Reason.NO_KEY, "The key has expired.", bearer_error=INVALID_TOKEN)
TOKEN_EXPIRED = Failure(Reason.NO_KEY, "The token has expired.", bearer_error=INVALID_TOKEN)
TOKEN_IS_EARLY = invalid_token("its time has not come")
NOT_SIGNED = invalid_token("none of its issuer's keys signed it")
WITHDRAWN = Failure(Reason.NO_KEY, "The credential is no longer accepted.")
CROSS_SITE = Failure(Reason.FORBIDDEN, "A request from another site cannot use the token's cookie.")
KEYS_UNAVAILABLE = Failure(
    Reason.UNAVAILABLE, "The keys of the token's issuer are not known yet.", 1
)
# These credentials are real, so they are no guesses. Their clients need the 401 to renew them.
OUT_OF_TIME = (KEY_EXPIRED, TOKEN_EXPIRED, TOKEN_IS_EARLY)
