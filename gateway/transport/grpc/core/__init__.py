"""Runs methods straight on grpcio's core. The only code that uses grpcio's private names.

`grpc.aio` spends three tasks on a call, and a round trip to another thread on each of its steps.
"""
