"""The bridge's process. A Ray driver cannot outlive its node, so it runs as a child."""

import logging

from gateway.base.errors import UserError
from gateway.control.messages import BridgeBootstrap
from gateway.control.parent import read_parent
from gateway.ray_compat import version

logger = logging.getLogger(__name__)

_OLDEST, _NEWEST = (f"{major}.{minor}" for major, minor in (version.OLDEST, version.NEWEST))


def check_version(ray_version: str) -> None:
    release = version.release_of(ray_version)
    if release < version.OLDEST:
        raise UserError(
            f"Ray {ray_version} is too old; upgrade the cluster to Ray {_OLDEST} or later."
        )
    if version.protobuf_is_too_new():
        raise UserError(
            f"Serve in Ray {ray_version} does not work with the installed protobuf; run "
            "pip install 'protobuf<7'."
        )
    if release > version.NEWEST:
        logger.warning(
            "Ray %s is newer than this gateway was tested with. The status names each feature "
            "that it costs.",
            ray_version,
        )


def main() -> None:
    parent = read_parent("bridge", BridgeBootstrap)
    try:
        check_version(version.installed())
        try:
            # Imported late, so that a private name that Ray has moved gets a clear message.
            from gateway.bridge import process
        except (ImportError, AttributeError) as error:
            raise UserError(
                f"The bridge cannot work with this Ray {version.installed()} ({error}); install "
                f"ray[serve] in a version from {_OLDEST} to {_NEWEST}, or upgrade the gateway."
            ) from None
        process.run(parent)
    except UserError as error:
        parent.give_up(error)
