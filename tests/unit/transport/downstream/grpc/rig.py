"""A real gRPC listener, data plane, link and agent on one loop, with no cluster."""

import asyncio
import contextlib
from types import SimpleNamespace

import grpc

from gateway.control.records import GrpcMethod, GrpcServices, ReplicaRecord
from gateway.control.snapshot import Snapshot
from gateway.transport.downstream.grpc import server
from gateway.transport.downstream.grpc.aio import AioListener
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.support.cluster import free_port
from tests.unit.agent.replica import ECHO_METHODS, replica_of
from tests.unit.plane import Plane

ECHO = GrpcServices({path: GrpcMethod(*shape) for path, shape in ECHO_METHODS.items()})


class Echo:
    async def Unary(self, note):
        if note.text == "wait":
            await asyncio.Event().wait()
        return Note(data=bytes(note.count)) if note.count else note

    async def ServerStream(self, note):
        for _ in range(note.count):
            yield Note(data=note.data)

    async def ClientStream(self, notes):
        return Note(count=sum([1 async for _ in notes]))

    async def Bidi(self, notes):
        async for note in notes:
            yield note


async def _make_aio_listener(find, options):
    return AioListener(find, options)


@contextlib.asynccontextmanager
async def listening(plane, listener="core", services=ECHO):
    """A `GrpcServer` for the plane. Its port is `clients.port`."""
    grpc_server = server.GrpcServer(plane.handle, plane.directory, plane.buffers)
    grpc_server.set_services(services, True)
    if listener == "aio":
        grpc_server._make_listener = _make_aio_listener
    await grpc_server.start(f"127.0.0.1:{free_port()}")
    try:
        yield grpc_server
    finally:
        await grpc_server.stop(0)


@contextlib.asynccontextmanager
async def echo_gateway(listener="core", slots=100, services=ECHO, **limits):
    plane = Plane({"limits": limits})
    async with (
        replica_of(None, slots, instance=Echo()) as replica,
        listening(plane, listener, services) as ours,
    ):
        record = ReplicaRecord(("app", "Model"), "127.0.0.1", replica.agent.port, slots)
        plane.change([("replica", replica.name, _encoded(record))])
        port, clients, buffers = ours.clients.port, ours.clients, plane.buffers

        def is_idle():
            held = buffers.request_bytes + buffers.response_bytes
            return not (held or replica.slots.load or clients.relayed or clients.builtin)

        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
            yield SimpleNamespace(
                port=port,
                server=ours,
                clients=clients,
                buffers=buffers,
                slots=replica.slots,
                channel=channel,
                stub=EchoStub(channel),
                is_idle=is_idle,
            )
    await plane.close()


def _encoded(record):
    changes = Snapshot(replicas={"": record}).changes_since()
    return next(fields for kind, _, fields in changes if kind == "replica")
