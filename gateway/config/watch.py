"""Notices when the configuration file, or a certificate that it names, has changed."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from gateway.config.load import load
from gateway.config.schema import Config
from gateway.errors import UserError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


class ConfigWatch:
    """Compares contents, so editors' renames and Kubernetes' symlink swap need no special case."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._loaded = _read([path])
        self.config = load(path) if path else Config()
        self.problem: str | None = None  # why the file on disk is not the one in force
        self._loaded += _read(self._certificates())
        self._asked = False

    def reload(self) -> None:
        self._asked = True

    async def run(self, on_change: Callable[[], None]) -> None:
        previous = self._loaded
        while self._path:
            await asyncio.sleep(_POLL_SECONDS)
            was_asked, self._asked = self._asked, False
            current = await asyncio.to_thread(_read, [self._path, *self._certificates()])
            # Seen twice, so that a file is not taken while it is being written.
            if was_asked or (current != self._loaded and current == previous):
                self._loaded = current
                if await self._load(self._path):
                    on_change()
            previous = current

    async def _load(self, path: str) -> bool:
        try:
            config = await asyncio.to_thread(load, path)
            _check_reloadable(self.config, config, path)
        except UserError as error:
            self.problem = f"The configuration was refused, and the old one stays: {error}"
            logger.error("%s", self.problem)
            return False
        self.config, self.problem = config, None
        logger.info("Reloaded %s.", path)
        return True

    def _certificates(self) -> list[str | None]:
        tls = self.config.tls
        return [tls.cert, tls.key, tls.client_ca] if tls else []


def _read(paths: list[str | None]) -> list[bytes | None]:
    contents: list[bytes | None] = []
    for path in paths:
        try:
            contents.append(Path(path).read_bytes() if path else None)
        except OSError:
            contents.append(None)  # Loading says what is wrong.
    return contents


def _check_reloadable(old: Config, new: Config, path: str) -> None:
    def fixed_at_start(config: Config) -> dict[str, object]:
        return {
            "turning tls on or off": bool(config.tls),
            "turning tls.client_ca on or off": bool(config.tls and config.tls.client_ca),
            "changing limits.max_grpc_message": config.limits.max_grpc_message,
            "changing limits.grpc_connection_age": config.limits.grpc_connection_age,
            # An emptied or cut-off file must not open a guarded gateway.
            "removing the last key": bool(old.keys) and bool(config.keys),
        }

    for change, value in fixed_at_start(old).items():
        if fixed_at_start(new)[change] != value:
            raise UserError(f"{path}: {change} needs a restart.")
