"""Puts changes to the configuration file in force, and knows what is not in force yet.

A half-written file can be valid YAML that lacks a guard. So a change applies only once two polls
have seen it and no program has the file open. If it loosens a guard or adds a caller, it must also
show no sign of being cut off, and a file that was rewritten in place must first stay unchanged for
a few seconds. A refused file changes nothing, except that the keys it no longer names are revoked.
"""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from gateway.base.errors import UserError
from gateway.config import changes, files
from gateway.config.load import load, read_bytes, read_document
from gateway.config.schema import Config

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# A refused file may only lack a certificate or a plug-in that is still on its way.
_RETRY_SECONDS = 5.0
# A writer that keeps the file open for this long without writing has stalled.
_STALL_SECONDS = 1.0
# A script can write a file in several steps, and close it in between.
_QUIET_SECONDS = 5.0
_START_SECONDS = 20.0


class ConfigWatch:
    """Compares contents, so editors' renames and Kubernetes' symlink swap need no special case."""

    def __init__(self, path: str | None) -> None:
        self._path = path or ""
        self._seen = _read_at_start(path) if path else None  # None while it cannot be read
        self._applied = self._seen.data if self._seen else None
        self.config = self._first = load(path, self._applied) if path else Config()
        self.loosened: list[str] = []  # by the last reload that changed something
        self.cluster_certificates: Sequence[str] = ()  # Serve's own HTTPS files
        self.serves_grpc = False
        self._problem: dict[str, str] = {}  # why the file on disk is not applied, by reason
        self._needs_restart: list[str] = []
        self._changed_at = time.monotonic()
        self._try_at = math.inf  # when to load the file next
        self._was_in_place = False  # whether the last change rewrote the file, and was no rename
        self._has_stalled = False  # whether its writer has paused with the file open
        self._asked = False  # whether `reload` has been called since the last poll
        self._wake = asyncio.Event()
        for certificate in self._certificates():
            _read_at_start(certificate)

    def pending(self) -> dict[str, str]:
        """A sentence for each reason why the file on disk is not all in force."""
        waiting = self._needs_restart
        if self.serves_grpc:
            waiting = waiting + changes.waiting_for_grpc(self._first, self.config)
        restart = f"Part of {self._path} waits for a restart: {changes.listed(waiting)}."
        return self._problem | ({"restart": restart} if waiting else {})

    def reload(self) -> None:
        self._asked = True
        self._wake.set()

    async def run(self, on_config: Callable[[], None], on_certificate: Callable[[], None]) -> None:
        previous = loaded = None  # the certificates' files at the last poll, and those in force
        while True:
            timer = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._wake.set)
            await self._wake.wait()
            timer.cancel()
            self._wake.clear()
            asked, self._asked = self._asked, False
            if self._path and await self.poll(asked):
                on_config()
            if paths := self._certificates():
                current = [await asyncio.to_thread(_read, path) for path in paths]
                # Two polls must agree, because a certificate and its key are replaced separately.
                if asked or previous == current != loaded:
                    loaded = current
                    on_certificate()
                previous = current

    async def poll(self, asked: bool = False) -> bool:
        """Looks at the file once. Returns whether `config` may have changed."""
        old_config, old_pending = self.config, self.pending()
        file, seen = await asyncio.to_thread(_read, self._path), self._seen
        self._seen, now = file, time.monotonic()
        if _version(file) != _version(seen):
            self._was_in_place = seen is None or file is None or file.inode == seen.inode
            self._changed_at, self._try_at, self._has_stalled = now, now, False
            if not asked:
                return False  # The kernel cannot report every writer, so wait for a second look.
        if file and file.has_writer:
            self._has_stalled |= now - self._changed_at >= _STALL_SECONDS
            if (asked or self._has_stalled) and file.data != self._applied:
                self._try_at = now
                self._hold("a program still has it open for writing.")
        elif asked or now >= self._try_at:
            self._try_at = math.inf
            await self._load(file, asked)
        for reason, sentence in self.pending().items():
            if asked or old_pending.get(reason) != sentence:
                level = logging.ERROR if reason == "refused" else logging.WARNING
                logger.log(level, "%s", sentence)
        return self.config is not old_config

    async def _load(self, file: files.File | None, asked: bool) -> None:
        if file and file.data == self._applied and not (asked or self._problem):
            return
        old, data = self.config, file.data if file else b""
        try:
            if file is None:
                await asyncio.to_thread(read_bytes, self._path)  # raises with the cause
            new = await asyncio.to_thread(load, self._path, data, old)
            loosened = changes.loosened(old, new)
            if loosened and _has_client_ca(new) and not _has_client_ca(old):
                raise UserError(
                    f"{self._path}: tls.client_ca needs a restart, and may be meant to replace "
                    f"{changes.listed(loosened)}."
                )
        # No file may end a running gateway, not even one that finds a bug in the reader.
        except Exception as error:
            await self._refuse(data, error)
            return
        if loosened or changes.adds_callers(old, new):
            if sign := self._sign_of_cut_off(data):
                self._hold(f"it opens more, and may be cut off: {sign}.")
                return
            quiet_at = self._changed_at + _QUIET_SECONDS
            if self._was_in_place and not asked and time.monotonic() < quiet_at:
                self._hold(f"it opens more, so it must stay unchanged for {_QUIET_SECONDS:g} s.")
                self._try_at = quiet_at
                return
        self.config, self._needs_restart = changes.without_restart(old, new)
        self._applied, self._problem = data, {}
        logger.info("Reloaded %s.", self._path)
        if self.config != old:
            self.loosened = changes.loosened(old, self.config)
            if self.loosened:
                logger.warning("The reload loosened %s.", changes.listed(self.loosened))

    async def _refuse(self, data: bytes, error: Exception) -> None:
        is_bug = not isinstance(error, UserError)
        if is_bug and "refused" not in self._problem:
            logger.error("Reading %s failed.", self._path, exc_info=error)
        self._try_at = time.monotonic() + _RETRY_SECONDS
        cause = ascii(error) if is_bug else error
        sentence = f"The configuration was refused, and the old one stays: {cause}"
        self._problem = {"refused": sentence}
        # A mistake elsewhere in the file must not keep a revoked key alive.
        if is_bug or self._sign_of_cut_off(data):
            return
        old = self.config
        document = await asyncio.to_thread(read_document, self._path, data)
        new = await asyncio.to_thread(changes.without_revoked, old, document)
        if changes.adds_callers(new, old):
            self.config = new
            logger.warning("The keys and issuers that %s no longer names have ended.", self._path)

    def _hold(self, cause: str) -> None:
        self._problem = {"unfinished": f"{self._path} is not in force, because {cause}"}

    def _sign_of_cut_off(self, data: bytes) -> str | None:
        """Why the writer may have died midway. This is a guess, because the kernel cannot tell."""
        if self._has_stalled:
            return "its writer stalled and then closed it; if it is complete, save it again"
        old = self._applied or b""
        around_end = old[len(data) - 1 : len(data) + 1]
        if old.startswith(data) and old != data and not {*around_end} & {*b"\r\n"}:
            return "it is the old file up to the middle of a line; if it is complete, end that line"
        return None

    def _certificates(self) -> Sequence[str]:
        tls = self.config.tls
        if tls is None:
            return self.cluster_certificates
        return [*filter(None, (tls.cert, tls.key, tls.client_ca))] if tls else []


def _read_at_start(path: str) -> files.File | None:
    started_at, has_said = time.monotonic(), False
    while (file := _read(path)) is not None:
        # Kubernetes links to a folder named `..DATE` only once its files are complete.
        may_be_open = file.has_writer is None and "/.." not in os.path.realpath(path)
        is_fresh = 0 <= time.time() - file.modified_at < _QUIET_SECONDS
        if not (file.has_writer or (may_be_open and is_fresh)):
            return file
        if time.monotonic() - started_at > _START_SECONDS:
            raise UserError(f"{path}: a program is still writing it; let that one close it first.")
        if not has_said:
            has_said = True
            logger.info("Waiting for %s, which a program may still be writing.", path)
        time.sleep(_POLL_SECONDS / 5)
    return None  # Loading says what is wrong.


def _read(path: str) -> files.File | None:
    with suppress(OSError):
        return files.read(path)
    return None


def _version(file: files.File | None) -> object:
    return file and (file.data, file.inode, file.modified_at)


def _has_client_ca(config: Config) -> bool:
    return bool(config.tls and config.tls.client_ca)
