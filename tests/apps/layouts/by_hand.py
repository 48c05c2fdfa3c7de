"""Servicer functions that protoc did not write."""

import json

import grpc


def _add(server, service, **deserializers):
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(None, request_deserializer=deserializer)
        for name, deserializer in deserializers.items()
    }
    server.add_generic_rpc_handlers((grpc.method_handlers_generic_handler(service, handlers),))


def add_without_protobuf(_servicer, server):
    _add(server, "layouts.ByHand", Raw=None, Json=json.loads)


def add_with_a_lambda(_servicer, server):
    _add(server, "layouts.Partly", Raw=None, Lambda=lambda data: data)


def add_and_fail(_servicer, _server):
    raise ValueError("asked to fail")
