"""gRPC on grpcio. Messages stay bytes, so none of the application's generated code is needed."""
