"""Reads a file together with what Linux can tell about programs that are still writing it."""

import ctypes
import errno
import fcntl
import functools
import os
import signal
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# From <sys/inotify.h>.
_MODIFY, _CLOSE_WRITE, _MOVED_TO, _DELETE, _OVERFLOW = 0x2, 0x8, 0x80, 0x200, 0x4000
_EVENT = struct.Struct("iIII")


class File(NamedTuple):
    data: bytes
    inode: int
    modified_at: float
    has_writer: bool | None  # None if no writer is known, but one cannot be ruled out


def read(path: str) -> File:
    with open(path, "rb") as file:
        before = os.fstat(file.fileno())
        data = file.read()
        has_writer = _has_writer(file.fileno(), path) if sys.platform == "linux" else None
        after = os.fstat(file.fileno())
    if (before.st_mtime_ns, before.st_size) != (after.st_mtime_ns, after.st_size):
        has_writer = True
    return File(data, after.st_ino, after.st_mtime, has_writer)


def read_whole(path: str) -> bytes:
    file = read(path)
    if file.has_writer:
        raise OSError(errno.EBUSY, "a program is still writing it", path)
    return file.data


def _has_writer(descriptor: int, path: str) -> bool | None:
    """The kernel grants a read lease only on a file that nobody has open for writing."""
    try:
        # A writer that arrives during the lease sends us a signal. The default, SIGIO, is fatal.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        if error.errno == errno.EAGAIN and not _is_remote(os.fstat(descriptor).st_dev):
            return True
        # Only a file's owner may take a lease, but any reader may ask for its events.
        return _write_events().is_open(path) or None
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _is_remote(device: int) -> bool:
    """NFS and SMB also refuse a lease when their server has not delegated the file."""
    number = f" {os.major(device)}:{os.minor(device)} ".encode()
    with suppress(OSError):
        for mount in Path("/proc/self/mountinfo").read_bytes().splitlines():
            if number in mount:
                return mount.partition(b" - ")[2].startswith((b"nfs", b"cifs", b"smb"))
    return False


class _WriteEvents:
    """Uses inotify to follow which files were written and not closed since they were first read."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        # If this fails, so does each watch, and no file is known to be open.
        self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._is_open: dict[tuple[int, bytes], bool] = {}  # by watch and name
        self._lock = threading.Lock()

    def is_open(self, path: str) -> bool:
        real = os.fsencode(os.path.realpath(path))
        folder, name = os.path.split(real)
        with self._lock:
            # The folder reports a file that is made anew, and the file one that is bind-mounted.
            watched = [(self._watch(folder), name), (self._watch(real), b"")]
            for key in watched:
                self._is_open.setdefault(key, False)
            with suppress(OSError):  # raised when no event is left
                while True:
                    self._note(os.read(self._descriptor, 65536))
            return any(self._is_open[key] for key in watched)

    def _watch(self, path: bytes) -> int:
        events = _MODIFY | _CLOSE_WRITE | _MOVED_TO | _DELETE
        return int(self._libc.inotify_add_watch(self._descriptor, path, events))

    def _note(self, events: bytes) -> None:
        offset = 0
        while offset < len(events):
            watch, kind, _, size = _EVENT.unpack_from(events, offset)
            offset += _EVENT.size + size
            key = (watch, events[offset - size : offset].rstrip(b"\0"))
            if kind & _OVERFLOW:
                self._is_open = dict.fromkeys(self._is_open, False)
            elif key in self._is_open:
                self._is_open[key] = bool(kind & _MODIFY)


_write_events = functools.cache(_WriteEvents)
