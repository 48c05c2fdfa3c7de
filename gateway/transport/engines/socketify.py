"""socketify's native socket layer, uSockets, driven from the asyncio loop.

Its HTTP parser is not used: it hangs on valid requests. uSockets has a libuv loop of its own, which
runs one turn whenever its epoll descriptor is readable, so it never spins.
"""

import asyncio
import importlib.util
import os
import platform
import socket
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gateway.transport.sockets import PeerState, peer_state

_DECLARATIONS = """
    typedef struct { const char *files[6]; int flags; } us_options;
    void *uv_loop_new(void);
    int uv_run(void *loop, int mode);
    int uv_backend_fd(void *loop);
    void *us_create_loop(void *uv_loop, void (*wakeup)(void *), void (*pre)(void *),
                         void (*post)(void *), unsigned int ext_size);
    void us_loop_ext(void *loop);
    void *us_create_socket_context(int ssl, void *loop, int ext_size, us_options options);
    void us_socket_context_on_data(int ssl, void *context, void *(*)(void *, char *, int));
    void us_socket_context_on_writable(int ssl, void *context, void *(*)(void *));
    void us_socket_context_on_end(int ssl, void *context, void *(*)(void *));
    void us_socket_context_on_close(int ssl, void *context, void *(*)(void *, int, void *));
    void *us_create_poll(void *loop, int fallthrough, unsigned int ext_size);
    void us_poll_init(void *poll, int fd, int type);
    void us_poll_start(void *poll, void *loop, int events);
    void us_poll_change(void *poll, void *loop, int events);
    void us_internal_socket_context_link_socket(void *context, void *socket);
    void us_socket_timeout(int ssl, void *socket, unsigned int seconds);
    void us_socket_long_timeout(int ssl, void *socket, unsigned int minutes);
    int us_socket_write(int ssl, void *socket, const char *data, int length, int more);
    void us_socket_shutdown(int ssl, void *socket);
    void *us_socket_close(int ssl, void *socket, int code, void *reason);
"""
_READABLE, _WRITABLE = 1, 2
_RUN_NOWAIT = 2
_POLL_TYPE_SOCKET = 0
# A us_socket_t is a poll, which starts with a libuv pointer, and a few fields that may be zero.
_POINTER_SIZE, _SOCKET_FIELDS_SIZE = 8, 64
_HIGH_WATER = 64 * 1024
_SMALL_WRITE = 16 * 1024


def _load() -> tuple[Any, Any]:
    spec = importlib.util.find_spec("socketify")
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise OSError("its library is used on x86-64 Linux only")
    if spec is None or spec.origin is None:
        raise OSError("it is not installed")
    import cffi

    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    try:
        return ffi, ffi.dlopen(str(Path(spec.origin).with_name("libsocketify_linux_amd64.so")))
    except OSError as error:
        raise OSError("it needs the libuv1 package" if "libuv" in str(error) else error) from None


class SocketifyEngine:
    def __init__(self) -> None:
        self.ffi, self.lib = ffi, lib = _load()
        self.loop = asyncio.get_running_loop()
        self._unpack = ffi.unpack
        self._transports: dict[Any, _Transport] = {}
        self._turn_due = False
        # Held here, because C keeps only their addresses.
        self._callbacks = on_data, on_writable, on_end, on_close = (
            ffi.callback("void *(void *, char *, int)", self._on_data),
            ffi.callback("void *(void *)", self._on_writable),
            ffi.callback("void *(void *)", self._on_end),
            ffi.callback("void *(void *, int, void *)", self._on_close),
        )
        self._uv_loop = lib.uv_loop_new()
        # uSockets insists on hooks around each turn. This getter does nothing, and needs no Python.
        idle = lib.us_loop_ext
        self.us_loop = lib.us_create_loop(self._uv_loop, idle, idle, idle, 0)
        self._context = lib.us_create_socket_context(0, self.us_loop, 0, ffi.new("us_options *")[0])
        lib.us_socket_context_on_data(0, self._context, on_data)
        lib.us_socket_context_on_writable(0, self._context, on_writable)
        lib.us_socket_context_on_end(0, self._context, on_end)
        lib.us_socket_context_on_close(0, self._context, on_close)
        self.loop.add_reader(lib.uv_backend_fd(self._uv_loop), self._turn)

    def attach(self, sock: socket.socket, protocol: asyncio.Protocol) -> None:
        # uSockets cannot adopt a descriptor, so this does what its own accept would.
        ffi, lib = self.ffi, self.lib
        handle = lib.us_create_poll(self.us_loop, 0, _SOCKET_FIELDS_SIZE + _POINTER_SIZE)
        fields = ffi.cast("char *", handle) + _POINTER_SIZE
        ffi.memmove(fields, bytes(_SOCKET_FIELDS_SIZE), _SOCKET_FIELDS_SIZE)
        descriptor = sock.detach()
        lib.us_poll_init(handle, descriptor, _POLL_TYPE_SOCKET)
        lib.us_poll_start(handle, self.us_loop, _READABLE)
        lib.us_internal_socket_context_link_socket(self._context, handle)
        lib.us_socket_timeout(0, handle, 0)
        lib.us_socket_long_timeout(0, handle, 0)
        transport = self._transports[handle] = _Transport(self, handle, descriptor, protocol)
        protocol.connection_made(transport)
        self.turn_soon()

    def turn_soon(self) -> None:
        """libuv passes changes of interest to the kernel only during a turn."""
        if not self._turn_due:
            self._turn_due = True
            self.loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._turn_due = False
        self.lib.uv_run(self._uv_loop, _RUN_NOWAIT)

    def _on_data(self, handle: Any, data: Any, length: int) -> Any:
        transport = self._transports[handle]
        try:
            transport.protocol.data_received(self._unpack(data, length))
        except Exception as error:
            transport.crash(error)
        return handle

    def _on_writable(self, handle: Any) -> Any:
        transport = self._transports[handle]
        try:
            transport.send_backlog()
        except Exception as error:
            transport.crash(error)
        return handle

    def _on_end(self, handle: Any) -> Any:
        self._transports[handle].close()
        return handle

    def _on_close(self, handle: Any, _code: int, _reason: Any) -> Any:
        transport = self._transports.pop(handle)
        transport.forget_socket()
        self.loop.call_soon(transport.protocol.connection_lost, None)
        self.turn_soon()
        return handle


@dataclass(slots=True, eq=False, repr=False)
class _Transport(asyncio.Transport):
    _engine: SocketifyEngine
    _handle: Any  # None once closed: uSockets frees it, and may reuse the address
    _descriptor: int
    protocol: asyncio.Protocol
    _backlog: deque[memoryview] | None = None
    _backlog_size: int = 0
    _reading: bool = True
    _writing_paused: bool = False
    _closing: bool = False
    _eof_due: bool = False

    def write(self, data: Any) -> None:
        if self._closing:
            return
        written = 0
        if not self._backlog:
            if len(data) <= _SMALL_WRITE:
                # A call through cffi costs several times as much. But uSockets must see a short
                # write for itself, or it may stop watching for writability.
                try:
                    written = os.write(self._descriptor, data)
                except OSError:
                    written = 0
                if written == len(data):
                    return
                data = data[written:]
            written = self._engine.lib.us_socket_write(0, self._handle, data, len(data), 0)
            if written == len(data) or (not written and self._abort_if_reset()):
                return
            self._backlog = deque()
        self._backlog.append(memoryview(data)[written:])
        self._backlog_size += len(data) - written
        self._watch()
        if self._backlog_size > _HIGH_WATER and not self._writing_paused:
            self._writing_paused = True
            self.protocol.pause_writing()

    def send_backlog(self) -> None:
        engine = self._engine
        while self._backlog:
            piece = self._backlog[0]
            buffer = engine.ffi.from_buffer(piece)
            written = engine.lib.us_socket_write(0, self._handle, buffer, len(piece), 0)
            if not written and self._abort_if_reset():
                return
            self._backlog_size -= written
            if written < len(piece):
                self._backlog[0] = piece[written:]
                self._watch()
                return
            self._backlog.popleft()
        if self._closing:
            self.abort()
            return
        if self._eof_due:
            self.write_eof()
        # uSockets stops watching for writability once this returns.
        engine.turn_soon()
        if self._writing_paused:
            self._writing_paused = False
            self.protocol.resume_writing()

    def set_protocol(self, protocol: Any) -> None:
        self.protocol = protocol

    def get_write_buffer_size(self) -> int:
        return self._backlog_size

    def pause_reading(self) -> None:
        self._reading = False
        self._watch()

    def resume_reading(self) -> None:
        self._reading = not self._closing
        self._watch()

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        self._eof_due = bool(self._backlog)
        if self._handle is not None and not self._backlog:
            self._engine.lib.us_socket_shutdown(0, self._handle)

    def is_closing(self) -> bool:
        return self._closing

    def close(self) -> None:
        if self._backlog:
            self._closing = True
            self.pause_reading()
        else:
            self.abort()

    def abort(self) -> None:
        if self._handle is not None:
            self._engine.lib.us_socket_close(0, self._handle, 0, self._engine.ffi.NULL)

    def crash(self, error: Exception) -> None:
        context = {"message": "A connection's protocol raised.", "exception": error}
        self._engine.loop.call_exception_handler(context)
        self.abort()

    def forget_socket(self) -> None:
        self._handle, self._closing = None, True
        self._backlog, self._backlog_size = None, 0

    def _abort_if_reset(self) -> bool:
        """uSockets answers 0 for a full buffer and a broken socket alike."""
        if peer_state(self._descriptor) is PeerState.GONE:
            self.abort()
        return self._handle is None

    def _watch(self) -> None:
        # Also needed after a short write, which makes uSockets resume reading by itself.
        if self._handle is not None:
            events = (_READABLE if self._reading else 0) | (_WRITABLE if self._backlog else 0)
            self._engine.lib.us_poll_change(self._handle, self._engine.us_loop, events)
            self._engine.turn_soon()
