"""What a cached token and a limit by address cost in throughput.

Two gateways, one with both guards and one with none, serve the same replica in alternating rounds.
Both get the same requests, token included, so the ratio shows the guards' work and not the longer
head. A third measurement, without the token, shows both costs together.
"""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

import click

from loadtest import apps, clients, report
from loadtest.clients import MeasurementError, Sample
from loadtest.contenders import Arena, Contender
from loadtest.ratios import median_interval
from loadtest.rows import ROWS
from tests.support.gateways import status_of
from tests.support.provider import AUDIENCE, Signer, key_set

_TARGET = 0.9
_GUARDED = "Token and limit by address"
_SAME_REQUEST, _NO_TOKEN = "No guards, the same request", "No guards, no token sent"


def _contenders(stack: ExitStack) -> dict[str, Contender]:
    signer = Signer("https://login.example.com", "RS256")
    keys = Path(stack.enter_context(tempfile.TemporaryDirectory()), "keys.json")
    keys.write_text(key_set(signer))
    config = {
        "jwt": [{"issuer": signer.issuer, "audience": AUDIENCE, "jwks": str(keys)}],
        # Counted for every request, but never reached.
        "apps": {"*": {"per_address": {"requests_per_second": 1_000_000}}},
    }
    arena = Arena(stack, {"plain": apps.plain}, stock_proxy=False)
    plain, guarded = arena.gateway(), arena.gateway(config=config)
    if status_of(guarded.address.urls["plain"]) != 401:
        raise MeasurementError("The guarded gateway does not ask for a token.")
    headers = (f"authorization: Bearer {signer.token(exp=2**32)}",)
    return {
        _GUARDED: replace(guarded, address=replace(guarded.address, headers=headers)),
        _SAME_REQUEST: replace(plain, address=replace(plain.address, headers=headers)),
        _NO_TOKEN: plain,
    }


def measure(rounds: int, seconds: int) -> dict[str, list[Sample]]:
    load = ROWS["noop"].load
    with ExitStack() as stack:
        contenders = _contenders(stack)
        samples: dict[str, list[Sample]] = {name: [] for name in contenders}
        for contender in contenders.values():
            contender.warm_up(load)
        for number in range(rounds):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                sample = contenders[name].measure(load, seconds)
                if sample.failed:
                    raise MeasurementError(f"{name}: {sample.failed} requests failed.")
                samples[name].append(sample)
    return samples


def tabulate(samples: dict[str, list[Sample]]) -> str:
    lines = []
    for name, own in samples.items():
        rate = median(sample.rate for sample in own)
        worker = median(sample.cpu_us["front"] for sample in own)
        comparison = ["", "", ""]
        if name != _GUARDED:
            ratios = [a.rate / b.rate for a, b in zip(samples[_GUARDED], own, strict=True)]
            interval = median_interval(ratios)
            comparison = [
                f"{median(ratios):.3f}",
                "{:.3f} to {:.3f}".format(*interval) if interval else "too few rounds",
                "met" if median(ratios) >= _TARGET else "missed",
            ]
        lines.append([name, report.number(rate), report.number(worker), *comparison])
    head = ["Gateway", "req/s", "Worker, µs", "Guarded over this", "95% interval", f"{_TARGET}"]
    return report.table(head, lines)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rounds", type=click.IntRange(1), default=16)
@click.option("--seconds", type=click.IntRange(1), default=3, help="Of each measurement.")
def main(rounds: int, seconds: int) -> None:
    clients.require("wrk")
    samples = measure(rounds, seconds)
    method = f"{ROWS['noop'].title}: medians of {rounds} rounds of {seconds} s."
    text = f"{report.machine()}. {method}\n\n{tabulate(samples)}"
    click.echo(f"\n{text}")
    rates = {name: [sample.rate for sample in own] for name, own in samples.items()}
    report.save("guards", {"method": method, "rates": rates}).with_suffix(".md").write_text(text)


if __name__ == "__main__":
    main()
