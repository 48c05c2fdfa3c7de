"""Calls the regressor from one thread, one call at a time, and prints latency percentiles."""

import statistics
import time
from collections.abc import Iterator

import click
import grpc

from examples.catboost_grpc.regressor_pb2 import Trip
from examples.catboost_grpc.regressor_pb2_grpc import RegressorStub

TRIP = Trip(distance_km=12, hour=8, rain_mm=2)
_METADATA = (("application", "catboost"),)
_WARM_UP_CALLS = 20


def timed_calls(address: str, seconds: float) -> Iterator[tuple[float, float]]:
    """Yields each call's estimate in minutes, and its latency in milliseconds."""
    with grpc.insecure_channel(address) as channel:
        predict = RegressorStub(channel).Predict
        for _ in range(_WARM_UP_CALLS):
            predict(TRIP, metadata=_METADATA, timeout=60)
        deadline = time.perf_counter() + seconds
        while (start := time.perf_counter()) < deadline:
            estimate = predict(TRIP, metadata=_METADATA, timeout=60)
            yield estimate.minutes, 1000 * (time.perf_counter() - start)


@click.command(help=__doc__)
@click.option("--address", default="127.0.0.1:9000", show_default=True)
@click.option("--seconds", type=click.FloatRange(1), default=5, show_default=True)
def main(address: str, seconds: float) -> None:
    try:
        estimates, latencies = zip(*timed_calls(address, seconds), strict=True)
    except grpc.RpcError as error:
        raise click.ClickException(f"{address}: {error.code().name}: {error.details()}") from None
    click.echo(f"12 km at 08:00 in light rain takes {estimates[-1]:.1f} minutes.")
    click.echo(f"{len(latencies)} calls")
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    for rank in (50, 90, 99):
        click.echo(f"p{rank}  {percentiles[rank - 1]:.2f} ms")


if __name__ == "__main__":
    main()
