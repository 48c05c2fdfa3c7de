import asyncio

import pytest

from gateway.base import addresses
from gateway.base.certificates import server_context
from gateway.config.schema import Limits
from gateway.transport.engines import UvloopEngine
from gateway.transport.memory import BufferAccount
from gateway.transport.server import HttpServer
from tests.support.authority import Authority
from tests.unit.transport.http1.test_connection import Echo


def test_a_plaintext_connection_does_not_outlive_the_start_of_tls(tmp_path):
    async def run():
        sock = addresses.listen("127.0.0.1", 0, "--port")
        server = HttpServer(
            sock, UvloopEngine(), Echo, BufferAccount(Limits()), lambda failure: None, lambda: 2
        )
        server.start()
        reader, writer = await asyncio.open_connection(*sock.getsockname())
        writer.write(b"GET /a HTTP/1.1\r\n\r\n")
        await reader.readuntil(b"/a=")
        server.use_tls(server_context(*Authority(tmp_path).issue("server"), None))
        with pytest.raises(ConnectionResetError):
            await asyncio.wait_for(reader.read(), 30)
        await server.stop(0)

    asyncio.run(run())
