"""The gateway's benchmarks. Each starts the clusters that it needs, and keeps to loopback.

docs/benchmarks.md has their methods and figures.
"""

import importlib
import pkgutil

import click

from loadtest import benchmarks


class Benchmarks(click.Group):
    """Imports only the benchmark that runs, since the others' libraries would take its memory."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in self.list_commands(ctx):
            return None
        return importlib.import_module(f"{benchmarks.__name__}.{name}").main


main = Benchmarks(help=__doc__, context_settings={"show_default": True, "max_content_width": 120})

if __name__ == "__main__":
    main()
