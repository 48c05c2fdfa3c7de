"""Runs methods straight on grpcio's core. No other code of a worker uses its private names.

`grpc.aio` spends three tasks on a call, and a round trip to another thread on each of its steps.
"""
