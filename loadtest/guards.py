"""What a cached token and a limit by address cost in throughput.

Two gateways, one with both guards and one with none, serve the same replica in turns of 50 ms.
Both get the same requests, token included, so the ratio shows the guards' work and not the longer
head. A second comparison, without the token, shows both costs together.
"""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import click

from loadtest import apps, clients, report
from loadtest.clients import MeasurementError
from loadtest.contenders import Arena, Contender
from loadtest.interleaving import interleave
from loadtest.ratios import median_interval
from loadtest.rows import ROWS
from tests.support.gateways import status_of
from tests.support.provider import AUDIENCE, Signer, key_set

_GUARDED = "Token and limit by address"
_SAME_REQUEST, _NO_TOKEN = "No guards, the same request", "No guards, no token sent"

# By what is compared: each round's answers with guards, and without.
Pairs = dict[str, list[tuple[int, int]]]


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


def measure(rounds: int, seconds: int) -> Pairs:
    load = ROWS["noop"].load
    with ExitStack() as stack:
        contenders = _contenders(stack)
        for contender in contenders.values():
            contender.warm_up(load)
        runs = {name: partial(load.run, each.address, seconds) for name, each in contenders.items()}
        pairs: Pairs = {_SAME_REQUEST: [], _NO_TOKEN: []}
        for number in range(rounds):
            for name, own in pairs.items():
                pair = interleave(runs[_GUARDED], runs[name], swapped=number % 2 == 1)
                if failed := sum(sample.failed for sample in pair):
                    raise MeasurementError(f"{failed} requests failed.")
                own.append((pair[0].answers, pair[1].answers))
    return pairs


def tabulate(pairs: Pairs) -> str:
    lines = []
    for name, own in pairs.items():
        ratios = [guarded / plain for guarded, plain in own]
        interval = median_interval(ratios)
        spread = "{:.3f} to {:.3f}".format(*interval) if interval else "too few rounds"
        lines.append([name, f"{median(ratios):.3f}", spread])
    return report.table(["Compared with", "Throughput with guards", "95% interval"], lines)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rounds", type=click.IntRange(1), default=20)
@click.option("--seconds", type=click.IntRange(1), default=3, help="Of each measurement.")
def main(rounds: int, seconds: int) -> None:
    clients.require("wrk")
    pairs = measure(rounds, seconds)
    method = f"{ROWS['noop'].title}: medians of {rounds} rounds of {seconds} s."
    text = f"{report.machine()}. {method}\n\n{tabulate(pairs)}"
    click.echo(f"\n{text}")
    report.save("guards", {"method": method, "answers": pairs}).with_suffix(".md").write_text(text)


if __name__ == "__main__":
    main()
