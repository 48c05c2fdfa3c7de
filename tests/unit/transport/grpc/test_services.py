"""Whatever the table says about services, the listener keeps serving."""

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.wrappers_pb2 import StringValue
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from gateway.control.records import GrpcServices
from tests.apps import echo_pb2
from tests.unit.agent.replica import on_a_loop
from tests.unit.rig import ECHO, echo_gateway

UNARY = ECHO.methods["/gatewaytest.Echo/Unary"]


def renamed(module, name):
    file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    file.name = name
    return file.SerializeToString()


async def listed(channel):
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter([request]))
    return {service.name for service in (await call.read()).list_services_response.service}


@pytest.mark.parametrize(
    "file",
    [
        renamed(health_pb2, "health.proto"),
        renamed(reflection_pb2, "reflection.proto"),
        renamed(echo_pb2, "twice.proto"),
        FileDescriptorProto(name="a.proto", dependency=["absent.proto"]).SerializeToString(),
        b"\xff\xff",
    ],
    ids=["own health", "own reflection", "twice", "absent import", "garbage"],
)
@on_a_loop
async def test_no_descriptor_harms_another_service(file):
    methods = ECHO.methods | {"no slash": UNARY, "/undescribed.Service/Method": UNARY}
    services = GrpcServices(methods, (echo_pb2.DESCRIPTOR.serialized_pb, file))
    async with echo_gateway(services=services) as gateway:
        assert (await gateway.stub.Unary(echo_pb2.Note(text="a"))).text == "a"
        assert await listed(gateway.channel) == {
            "gatewaytest.Echo",
            "grpc.health.v1.Health",
            "grpc.reflection.v1alpha.ServerReflection",
        }


@on_a_loop
async def test_a_servicer_that_did_not_load_fails_alone_and_says_why():
    async with echo_gateway(services=GrpcServices(ECHO.methods, error="no module")) as gateway:
        assert (await gateway.stub.Unary(echo_pb2.Note(text="a"))).text == "a"
        call = gateway.channel.unary_unary("/other.Service/Method")(b"")
        assert (await call.code(), await call.details()) == (
            grpc.StatusCode.UNAVAILABLE,
            "no module",
        )


@on_a_loop
async def test_the_applications_health_service_wins_but_not_its_healthz():
    check, healthz = "/grpc.health.v1.Health/Check", "/ray.serve.RayServeAPIService/Healthz"
    async with echo_gateway(services=GrpcServices({check: UNARY, healthz: UNARY})) as gateway:
        # This replica has neither method, so its refusal shows that a call has reached it.
        call = health_pb2_grpc.HealthStub(gateway.channel).Check(health_pb2.HealthCheckRequest())
        assert await call.code() == grpc.StatusCode.UNIMPLEMENTED
        answer = await gateway.channel.unary_unary(healthz)(b"")
        assert StringValue.FromString(answer).value == "success"
