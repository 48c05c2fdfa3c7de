"""What an operator should know about this configuration on this cluster."""

import difflib
from collections.abc import Mapping

from gateway.config.schema import Config
from gateway.control.snapshot import Snapshot
from gateway.llm.problems import problems
from gateway.supervisor import guard_warnings


def warnings(config: Config, table: Snapshot, fallbacks: Mapping[str, str]) -> list[str]:
    options = table.options
    if options is None:
        return []
    apps = table.apps
    found = [
        f"{name} goes through Serve's proxy, because {why}." for name, why in fallbacks.items()
    ]
    for name in sorted(config.named_apps() - apps.keys() - table.states.keys()):
        nearest = difflib.get_close_matches(name, apps, n=1)
        hint = f"; did you mean {nearest[0]}?" if nearest else "."
        found.append(
            f"The configuration names {name}, but the cluster has no such application{hint}"
        )
    if error := options.grpc.error:
        subject = "Part of gRPC" if options.grpc.methods else "gRPC"
        found.append(f"{subject} is unavailable, because {error}.")
    found += guard_warnings.warnings(config, options)
    return found + problems(config, table)
