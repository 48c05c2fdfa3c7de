"""gRPC services whose .proto files are laid out in the ways that real projects use."""
