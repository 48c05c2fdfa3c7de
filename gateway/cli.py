"""The command line. The gateway's own options are also `GATEWAY_*` variables.

docs/generate.py copies each option's default and help into docs/options.md.
"""

import asyncio
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from gateway import __version__
from gateway.base import addresses, logs
from gateway.base.errors import UserError
from gateway.config.load import load
from gateway.config.schema import Config, seconds
from gateway.config.settings import (
    SERVE_HOST_VARIABLE,
    ClusterSettings,
    DeploySettings,
    Settings,
    default_workers,
    deploy_settings,
    is_service_link,
)
from gateway.supervisor import main as supervisor
from gateway.supervisor.admin import status_command
from gateway.supervisor.config_warnings import credential_warnings

_PORT = click.IntRange(0, 65535)


class _Option(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        if value is not None and is_service_link(value):
            click.echo(
                f"Ignoring {self.envvar}={value}, which Kubernetes sets for a Service.", err=True
            )
            return None
        return value


def _option(flag: str, text: str, *aliases: str, **details: Any) -> Callable[[Any], Any]:
    variable = "GATEWAY_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(
        flag,
        *aliases,
        cls=_Option,
        envvar=variable,
        help=text,
        show_default=True,
        show_envvar=True,
        **details,
    )


def _duration(text: Any) -> float:
    return float(seconds(text))


def _bridges(text: str) -> tuple[tuple[str, int], ...]:
    return tuple(addresses.split(part) for part in text.split(",") if part.strip())


def _port_range(text: str) -> tuple[int, int]:
    first, _, last = text.partition("-")
    if not (first.isdecimal() and last.isdecimal() and 0 < int(first) <= int(last) < 65536):
        raise ValueError(f"{text!r} is not a range such as 20000-20099")
    return int(first), int(last)


def _applications(text: str) -> tuple[str, ...]:
    names = tuple(name for part in text.split(",") if (name := part.strip()))
    if len(names) > 1 and {"auto", "off"} & set(names):
        raise ValueError("auto and off stand alone, and not in a list of applications")
    return names


def _seconds_option(flag: str, text: str, default: float) -> Callable[[Any], Any]:
    return _option(flag, text, type=_duration, default=default, metavar="SECONDS")


def _cluster_options(command: Any) -> Any:
    for option in (
        _option("--encrypt", "Use TLS between gateways, bridges and replicas.", is_flag=True),
        _option(
            "--link-ports",
            "Ports for agents to use; by default any free ones.",
            type=_port_range,
            metavar="FROM-TO",
        ),
        _option(
            "--link-handles",
            "Which handle calls take the link; auto means those of requests through a gateway.",
            type=_applications,
            default="auto",
            metavar="auto|off|all|APP,...",
        ),
        _option("--meter/--no-meter", "Measure composed applications in replicas.", default=True),
        _seconds_option("--cluster-timeout", "Wait this long for Ray; 0 means for ever.", 30),
        _option(
            "--address",
            "The Ray cluster: HOST:PORT, auto, or local for a private one.",
            "-a",
            default="auto",
        ),
    ):
        command = option(command)
    return command


def _deploy_options(command: Any) -> Any:
    """Those of `serve run`. They describe one command's application, so they have no variables."""
    folder = click.Path(exists=True, file_okay=False)
    for option in (
        click.option("--runtime-env-json", help="Ray's runtime environment.", metavar="JSON"),
        click.option(
            "--runtime-env", help="Ray's runtime environment, in a YAML file.", metavar="FILE"
        ),
        click.option("--working-dir", help="The runtime environment's folder.", metavar="DIR|URI"),
        click.option("--route-prefix", help="The application's route.", default="/"),
        click.option("--name", help="The application's name.", default="default"),
        click.option("--app-dir", "-d", help="Where MODULE is.", type=folder, default="."),
        click.option("--reload", "-r", help="Deploy again when the code changes.", is_flag=True),
        click.option(
            "--metrics-export-port", help="The port for a local Ray's metrics.", type=_PORT
        ),
        click.option("--blocking", is_flag=True, hidden=True, expose_value=False),  # always so
        click.argument("arguments", metavar="[KEY=VALUE]...", nargs=-1),
        click.argument("target", metavar="[MODULE:APP | serve.yaml]", required=False),
    ):
        command = option(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gateway")
def commands() -> None:
    """A fast, standalone ingress for Ray Serve."""


@commands.command()
@_deploy_options
@_cluster_options
@_option(
    "--bridge",
    "Use these bridges, in order of preference; needs no Ray.",
    type=_bridges,
    metavar="HOST:PORT,...",
)
@_option("--host", "Where clients connect.", default="127.0.0.1")
@_option("--port", "The port for HTTP and WebSockets.", type=_PORT, default=8000)
@_option("--grpc-port", "The port for gRPC.", type=_PORT, default=9000)
@_option("--admin-host", "Where probes and scrapers connect.", default="127.0.0.1")
@_option("--admin-port", "The port for probes, metrics and status.", type=_PORT, default=9901)
@_option(
    "--workers",
    "Processes that serve traffic; by default one per two CPUs, at most 8.",
    type=click.IntRange(1),
)
@_option("--engine", "The HTTP engine: auto, socketify, uvloop or a plug-in.", default="auto")
@_option("--config", "The gateway's configuration file.", metavar="FILE")
@_seconds_option("--drain-delay", "Keep serving this long after SIGTERM.", 5)
@_seconds_option("--drain-timeout", "After the drain delay, give open requests this long.", 30)
@_option("--zone", "Prefer replicas in this availability zone.")
@_option(
    "--access-log",
    "One line a request, on standard output.",
    type=click.Choice(["off", "text", "json"]),
    default="off",
)
@_option("--server-timing", "Add a Server-Timing header to responses.", is_flag=True)
@_option("--trace", "Export OpenTelemetry spans; needs the otel extra.", is_flag=True)
def run(**options: Any) -> None:
    """Serve traffic. With an argument, deploy it first, on a local Ray if none is running."""
    source = click.get_current_context().get_parameter_source("host")
    if options["target"] and source is ParameterSource.DEFAULT:
        options["host"] = os.environ.get(SERVE_HOST_VARIABLE) or options["host"]
    settings = _settings(options)
    logs.configure("gateway")
    asyncio.run(supervisor.run_gateway(settings))


@commands.command()
@_cluster_options
@_option("--host", "Where gateways connect.", default="127.0.0.1")
@_option("--port", "The port for gateways.", type=_PORT, default=8266)
def bridge(host: str, port: int, **options: Any) -> None:
    """Run on a Ray node, for gateways that have no Ray."""
    logs.configure("bridge")
    asyncio.run(supervisor.run_bridge(host, port, ClusterSettings(**options)))


@commands.command()
@_option("--admin-host", "The gateway's admin address.", default="127.0.0.1")
@_option("--admin-port", "The gateway's admin port.", type=_PORT, default=9901)
@_option("--json", "Print JSON.", is_flag=True)
def status(admin_host: str, admin_port: int, json: bool) -> None:
    """Show a running gateway's applications, replicas and load."""
    status_command.show(admin_host, admin_port, json)


@commands.command()
@click.argument("file", required=False, envvar="GATEWAY_CONFIG")
@_option("--schema", "Print the file's JSON Schema instead.", is_flag=True)
def check(file: str | None, schema: bool) -> None:
    """Check a configuration file, exactly as a running gateway would."""
    if schema:
        click.echo(json.dumps(Config.model_json_schema(), indent=2))
    elif file is None:
        raise click.UsageError("Name the file to check.")
    else:
        config = load(file)
        for warning in credential_warnings(config):
            click.echo(f"Warning: {warning}", err=True)
        for entry in config.jwt:
            try:
                entry.check_source(entry.key_source)
            except ValueError as error:
                click.echo(f"Warning: the keys of {entry.issuer} are refused: {error}.", err=True)
        click.echo(f"{file} is valid.")


def _take_deploy_settings(options: dict[str, Any]) -> DeploySettings | None:
    names = ("arguments", "runtime_env", "runtime_env_json", "working_dir", "metrics_export_port")
    given = {n: options.pop(n) for n in (*names, "app_dir", "name", "route_prefix", "reload")}
    target = options.pop("target")
    deploy = deploy_settings(target or "", **given)
    if target is None and deploy != DeploySettings(""):
        raise UserError("These options are for deploying; name the application as MODULE:APP.")
    return deploy if target else None


def _settings(options: dict[str, Any]) -> Settings:
    deploy = _take_deploy_settings(options)
    names = ("address", "cluster_timeout", "link_ports", "link_handles", "meter", "encrypt")
    cluster = ClusterSettings(deploy=deploy, **{name: options.pop(name) for name in names})
    bridges = options.pop("bridge") or ()
    if bridges and (cluster.deploy or cluster.address != "auto" or cluster.link_ports):
        raise UserError(
            "With --bridge the gateway has no Ray; leave out --address, --link-ports and the "
            "application, or leave out --bridge."
        )
    if bridges and cluster.link_handles != ClusterSettings.link_handles:
        raise UserError("With --bridge, give --link-handles to `gateway bridge` instead.")
    if bridges and not cluster.meter:
        raise UserError("With --bridge, give --no-meter to `gateway bridge` instead.")
    options["workers"] = options["workers"] or default_workers()
    return Settings(bridges=bridges, cluster=cluster, **options)


def settings_from_environment() -> Settings:
    """What `gateway run` would use, given no arguments."""
    try:
        return _settings(dict(run.make_context("gateway", []).params))
    except click.ClickException as error:
        raise UserError(error.format_message()) from None


def main() -> None:
    try:
        commands.main(prog_name="gateway", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "gateway"
        click.echo(f"{error.format_message()} See `{command} --help`.", err=True)
        sys.exit(2)
    except UserError as error:
        logs.flush()
        click.echo(error, err=True)
        sys.exit(1)
    except click.Abort:
        sys.exit(130)
