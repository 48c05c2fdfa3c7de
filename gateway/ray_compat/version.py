"""Which releases of Ray this package knows. It loads on any release."""

import ray

OLDEST = (2, 44)
NEWEST = (2, 61)


def installed() -> str:
    return str(ray.__version__)


def release_of(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)
