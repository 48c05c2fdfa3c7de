"""The addresses at which workers take clients."""

import logging
import os
import socket

from gateway.base import addresses
from gateway.base.errors import UserError
from gateway.base.request import Address
from gateway.config.settings import SERVE_HOST_VARIABLE, Settings
from gateway.control.child_messages import ServeAddresses

logger = logging.getLogger(__name__)

_EVERY_INTERFACE = ("0.0.0.0", "::")


class Listeners:
    """Workers inherit the HTTP sockets. They bind the gRPC addresses themselves, and share them."""

    def __init__(self, settings: Settings) -> None:
        self.http = [addresses.listen(settings.host, settings.port, "--port")]
        self.grpc = [_probe(settings.host, settings.grpc_port, "--grpc-port")]
        # Serve's variable counts unless --host has overruled it.
        is_serves = settings.host == os.environ.get(SERVE_HOST_VARIABLE)
        self._default_host = settings.host if is_serves else "127.0.0.1"

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach the HTTP ports."""
        return all(addresses.is_loopback(sock.getsockname()[0]) for sock in self.http)

    def describe_grpc(self) -> str:
        """For the banner. A Serve file can open gRPC to other machines while HTTP stays local."""
        return ", ".join(addresses.join(*address) for address in self.grpc)

    def add(self, wanted: ServeAddresses) -> None:
        """Also listen where a Serve file or `serve.start` says. Call this before workers start."""
        for protocol, address, add in (
            ("HTTP", wanted.http, self._add_http),
            ("gRPC", wanted.grpc, self._add_grpc),
        ):
            if address is None:
                continue
            address = (address[0] or self._default_host, address[1])
            try:
                if add(address):
                    place = addresses.join(*address)
                    logger.info("Also serving %s at %s, as Serve would.", protocol, place)
            except UserError as error:
                logger.warning("Not serving %s where Serve would: %s", protocol, error)

    def close(self) -> None:
        for sock in self.http:
            sock.close()

    def _add_http(self, address: Address) -> bool:
        ours = self.http[0].getsockname()[:2]
        if _covers(ours, address):
            return False
        if not _covers(address, ours):
            self.http.append(addresses.listen(*address, "http_options"))
            return True
        self.http[0].close()
        try:
            self.http[0] = addresses.listen(*address, "http_options")
        except UserError:
            self.http[0] = addresses.listen(ours[0], ours[1], "--port")
            raise
        return True

    def _add_grpc(self, address: Address) -> bool:
        if _covers(self.grpc[0], address):
            return False
        address = _probe(*address, "grpc_options")
        self.grpc = [address] if _covers(address, self.grpc[0]) else [*self.grpc, address]
        return True


def _probe(host: str, port: int, option: str) -> Address:
    """Workers share a gRPC port, which would hide that another program has it."""
    with addresses.listen(host, port, option) as sock:
        return sock.getsockname()[:2]  # type: ignore[no-any-return]


def _covers(wide: Address, narrow: Address) -> bool:
    host = socket.gethostbyname(narrow[0]) if narrow[0] == "localhost" else narrow[0]
    return wide[1] == narrow[1] and wide[0] in (host, *_EVERY_INTERFACE)
