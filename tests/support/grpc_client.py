"""Calls the Echo service with the real gRPC client."""

import grpc

from tests.apps.echo_pb2_grpc import EchoStub


def connect(address, *options):
    return grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1), *options])


def outcome(address, method, request, metadata):
    """The messages, code, details and trailers of one call."""
    messages = []
    with connect(address) as channel:
        rpc = getattr(EchoStub(channel), method)
        request = iter(request) if isinstance(request, list) else request
        streams = method in ("ServerStream", "Bidi")
        options = {"metadata": [("request_id", "same"), *metadata], "timeout": 60}
        call = rpc(request, **options) if streams else rpc.future(request, **options)
        try:
            messages.extend(call if streams else [call.result()])
        except grpc.RpcError as error:
            call = error
        return messages, call.code().name, call.details() or "", dict(call.trailing_metadata())
