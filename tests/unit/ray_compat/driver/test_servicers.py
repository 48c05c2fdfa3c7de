from google.protobuf.descriptor_pb2 import FileDescriptorProto

from gateway.ray_compat.driver.in_actors import load_servicers

LAYOUTS = "tests.apps.layouts"
INTEROP = f"{LAYOUTS}.interop_pb2_grpc.add_InteropServicer_to_server"


def parsers(found):
    return {path: method["request_class"] for path, method in found["methods"].items()}


def test_a_service_whose_file_imports_all_its_messages():
    found = load_servicers(None, [INTEROP])
    assert found["problems"] == ()
    assert parsers(found)["/layouts.Interop/Single"] == (f"{LAYOUTS}.messages_pb2", "Ask")
    assert parsers(found)["/layouts.Interop/Nothing"] == ("google.protobuf.empty_pb2", "Empty")
    names = [FileDescriptorProto.FromString(file).name.split("/")[-1] for file in found["files"]]
    assert names == ["empty.proto", "messages.proto", "interop.proto"]


def test_a_nested_request_in_a_file_with_no_package():
    found = load_servicers(None, [f"{LAYOUTS}.bare_pb2_grpc:add_FirstServicer_to_server"])
    assert parsers(found) == {"/First/Nested": (f"{LAYOUTS}.bare_pb2", "Outer.Inner")}


def test_each_function_and_method_fails_alone():
    names = ("add_and_fail", "absent", "add_with_a_lambda", "add_without_protobuf")
    found = load_servicers(None, [f"{LAYOUTS}.by_hand.{name}" for name in names])
    assert parsers(found) == {
        "/layouts.Partly/Raw": ("builtins", "bytes"),
        "/layouts.ByHand/Raw": ("builtins", "bytes"),
        "/layouts.ByHand/Json": ("json", "loads"),
    }
    failed, absent, local = found["problems"]
    assert "add_and_fail: ValueError: asked to fail" in failed
    assert "absent: AttributeError" in absent
    assert local.startswith("/layouts.Partly/Lambda: TypeError")
