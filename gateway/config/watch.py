"""Notices when the configuration file, or a certificate that it names, has changed."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from gateway.base.errors import UserError
from gateway.config.load import load
from gateway.config.schema import Config

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# A refused file may only lack a certificate that is still on its way.
_POLLS_PER_RETRY = 10


class ConfigWatch:
    """Compares contents, so editors' renames and Kubernetes' symlink swap need no special case."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._loaded = _read([path])
        self.config = load(path) if path else Config()
        self.problem: str | None = None  # why the file on disk is not the one in force
        self.cluster_certificates: Sequence[str] = ()  # Serve's own HTTPS files
        self._loaded += _read(self._certificates())
        self._asked = False
        self._wake = asyncio.Event()

    def reload(self) -> None:
        self._asked = True
        self._wake.set()

    async def run(self, on_change: Callable[[], None]) -> None:
        previous = self._loaded
        for poll in itertools.count():
            timer = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._wake.set)
            await self._wake.wait()
            timer.cancel()
            self._wake.clear()
            was_asked, self._asked = self._asked, False
            paths = [self._path, *self._certificates()]
            if not any(paths):
                continue
            current = await asyncio.to_thread(_read, paths)
            # Seen twice, so that a file is not taken while it is being written.
            settled, previous = current == previous, current
            changed = was_asked or (settled and current != self._loaded)
            if changed or (settled and self.problem and poll % _POLLS_PER_RETRY == 0):
                renewed, self._loaded = current[1:] != self._loaded[1:], current
                # A mistake in the file must not keep a renewed certificate out.
                if await self._load(changed) or renewed:
                    on_change()

    async def _load(self, changed: bool) -> bool:
        if self._path is None:
            return True
        try:
            config = await asyncio.to_thread(load, self._path)
            _check_reloadable(self.config, config, self._path)
        # No file may end a running gateway, not even one that finds a bug in the reader.
        except Exception as error:
            is_bug = not isinstance(error, UserError)
            cause = ascii(error) if is_bug else error
            self.problem = f"The configuration was refused, and the old one stays: {cause}"
            if changed:
                logger.error("%s", self.problem, exc_info=is_bug)
            return False
        self.config, self.problem = config, None
        logger.info("Reloaded %s.", self._path)
        return True

    def _certificates(self) -> Sequence[str | None]:
        tls = self.config.tls
        if tls is None:
            return self.cluster_certificates
        return [tls.cert, tls.key, tls.client_ca] if tls else []


def _read(paths: Sequence[str | None]) -> list[bytes | None]:
    contents: list[bytes | None] = []
    for path in paths:
        try:
            contents.append(Path(path).read_bytes() if path else None)
        except OSError:
            contents.append(None)  # Loading says what is wrong.
    return contents


def _check_reloadable(old: Config, new: Config, path: str) -> None:
    credential = "key" if old.keys else "issuer"

    def fixed_at_start(config: Config) -> dict[str, object]:
        return {
            "turning tls on or off": bool(config.tls),
            "turning tls.client_ca on or off": bool(config.tls and config.tls.client_ca),
            "changing limits.max_grpc_message": config.limits.max_grpc_message,
            "changing limits.grpc_connection_age": config.limits.grpc_connection_age,
            # An emptied or cut-off file must not open a guarded gateway.
            f"removing the last {credential}": old.has_callers and config.has_callers,
        }

    for change, value in fixed_at_start(old).items():
        if fixed_at_start(new)[change] != value:
            raise UserError(f"{path}: {change} needs a restart.")
