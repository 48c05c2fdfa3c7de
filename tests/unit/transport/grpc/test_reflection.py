"""Our health and reflection, compared with those of grpcio's own packages."""

import pytest
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.reflection import ReflectionServicer

from gateway.transport.grpc.builtin import Reflection, ReflectionRequest
from tests.apps.layouts import interop_pb2

EXTENDED = FileDescriptorProto(
    name="extended.proto",
    message_type=[{"name": "Base", "extension_range": [{"start": 10, "end": 20}]}],
    extension=[{"name": "more", "number": 11, "type": "TYPE_BOOL", "extendee": ".Base"}],
)


def with_imports(file):
    return [*(each for d in file.dependencies for each in with_imports(d)), file.serialized_pb]


FILES = [*with_imports(interop_pb2.DESCRIPTOR), EXTENDED.SerializeToString()]


def ask(request):
    question = ReflectionRequest.FromString(request.SerializeToString())
    answer = Reflection(["layouts.Interop"], FILES).answer(question)
    return reflection_pb2.ServerReflectionResponse.FromString(answer.SerializeToString())


def take_files(response):
    """The one that was asked for must come first, and its imports in any order."""
    files = list(response.file_descriptor_response.file_descriptor_proto)
    if files:
        response.ClearField("file_descriptor_response")
    return files[:1], sorted(files[1:])


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"file_by_filename": "extended.proto"},
        {"file_by_filename": "absent.proto"},
        {"file_containing_symbol": "layouts.Interop"},
        {"file_containing_symbol": "absent"},
        {"file_containing_extension": {"containing_type": "Base", "extension_number": 11}},
        {"file_containing_extension": {"containing_type": "Base", "extension_number": 12}},
        {"all_extension_numbers_of_type": "Base"},
        {"all_extension_numbers_of_type": "absent"},
    ],
    ids=str,
)
def test_the_answers_are_grpcios(fields):
    pool = descriptor_pool.DescriptorPool()
    for file in FILES:
        pool.AddSerializedFile(file)
    request = reflection_pb2.ServerReflectionRequest(**fields)
    (theirs,) = ReflectionServicer([], pool).ServerReflectionInfo([request], None)
    ours = ask(request)
    assert take_files(ours) == take_files(theirs)
    assert ours == theirs


@pytest.mark.parametrize("module", [health_pb2, reflection_pb2])
def test_the_definitions_are_the_standard_ones(module):
    request = reflection_pb2.ServerReflectionRequest(file_by_filename=module.DESCRIPTOR.name)
    ours = FileDescriptorProto.FromString(take_files(ask(request))[0][0])
    theirs = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    assert ours.message_type and ours.service[0].method
    assert all(message in theirs.message_type for message in ours.message_type)
    assert all(method in theirs.service[0].method for method in ours.service[0].method)
