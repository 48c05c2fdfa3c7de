"""The bridge's process. A Ray driver cannot outlive its node, so this is always someone's child."""

import logging

import ray

from gateway.base.errors import UserError
from gateway.control.child_messages import BridgeBootstrap
from gateway.control.parent import read_parent

logger = logging.getLogger(__name__)

OLDEST_RAY = (2, 55)
NEWEST_RAY = (2, 61)


def check_version(version: str) -> None:
    major, minor = (int(part) for part in version.split(".")[:2])
    if (major, minor) < OLDEST_RAY:
        raise UserError(f"Ray {version} is too old; upgrade the cluster to Ray 2.55 or later.")
    if (major, minor) > NEWEST_RAY:
        logger.warning(
            "Ray %s is newer than this gateway was tested with. Where the agent's own check "
            "fails, requests go through Serve's proxy.",
            version,
        )


def main() -> None:
    parent = read_parent("bridge", BridgeBootstrap)
    try:
        check_version(ray.__version__)
        try:
            # Only now, because this needs Ray's private names.
            from gateway.bridge import session
        except (ImportError, AttributeError) as error:
            raise UserError(
                f"The bridge cannot work with this Ray {ray.__version__} ({error}); install "
                "ray[serve] in a version from 2.55 to 2.61, or upgrade the gateway."
            ) from None
        session.run(parent)
    except UserError as error:
        parent.give_up(error)
