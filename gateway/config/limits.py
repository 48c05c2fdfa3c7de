"""The `limits` section: what clients may cost a worker."""

from typing import Annotated

from pydantic import (
    Field,
)

from gateway.config.section import Count, Section
from gateway.config.units import GIB, KIB, MIB, Duration, Size


class Limits(Section):
    # A request's head must fit in one link frame.
    max_header_bytes: Annotated[Size, Field(le=MIB)] = 64 * KIB
    max_header_fields: Annotated[int, Field(gt=0, le=10_000)] = 200
    header_timeout: Duration = 30
    keep_alive: Duration | None = None
    stall_timeout: Duration = 60
    min_bytes_per_second: Size = 256
    max_connections: Count | None = None
    max_queued: Count = 2048
    max_queued_bytes: Size = 256 * MIB
    queue_timeout: Duration | None = None
    response_buffer: Size = 4 * MIB
    total_response_buffer: Size = 256 * MIB
    max_websocket_message: Size = 16 * MIB
    max_grpc_message: Annotated[Size, Field(lt=2 * GIB)] = 256 * MIB
    max_grpc_calls: Count = 4096
    grpc_connection_age: Annotated[Duration, Field(le=20 * 86400)] = 300
