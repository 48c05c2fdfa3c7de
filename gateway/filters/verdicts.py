"""Why a request has no caller. No message repeats any part of a credential."""

from gateway.base.errors import Failure, Reason

NO_KEY = Failure(
    Reason.NO_KEY, "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
)
NO_TOKEN = Failure(Reason.NO_KEY, "Send a valid token or API key, as `Authorization: Bearer ...`.")
KEY_EXPIRED = Failure(Reason.NO_KEY, "The key has expired.")
TOKEN_EXPIRED = Failure(Reason.NO_KEY, "The token has expired.")
EXPIRED = (KEY_EXPIRED, TOKEN_EXPIRED)
CROSS_SITE = Failure(Reason.FORBIDDEN, "A request from another site cannot use the token's cookie.")


def invalid_token(why: str) -> Failure:
    return Failure(Reason.NO_KEY, f"The token is not valid: {why}.")


def throttled(wait: float) -> Failure:
    return Failure(Reason.RATE_LIMITED, "This address has sent too many wrong credentials.", wait)
