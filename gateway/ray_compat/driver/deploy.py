"""The two ways to deploy, as `serve run` has them: an application, and a configuration file."""

import copy
import functools
import inspect
import logging
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import pydantic
import pydantic.v1
import ray
from pydantic_core import InitErrorDetails, PydanticCustomError
from ray import serve
from ray.runtime_context import RuntimeContext
from ray.serve.config import ProxyLocation, gRPCOptions
from ray.serve.schema import ServeDeploySchema

from .. import names

logger = logging.getLogger(__name__)

Options = dict[str, Any]  # those that were given, of Serve's HTTP or gRPC options
Choice = tuple[Options, Options] | None  # HTTP and gRPC options to use instead, if any

_job_runtime_env = RuntimeContext.runtime_env.fget

# Arguments of `serve_start`, and the fields that hold them. Older releases lack some fields.
_OPTIONAL_FIELDS = {
    "global_logging_config": "logging_config",
    "global_tracing_config": "tracing_config",
    "controller_options": "controller_options",
}


def build_application(application_or_builder: object, arguments: Mapping[str, str]) -> Any:
    """Raises `TypeError` or `ValueError` if it is neither."""
    from ray.serve._private.api import call_user_app_builder_with_args_if_necessary

    return call_user_app_builder_with_args_if_necessary(application_or_builder, dict(arguments))


class ServeConfig:
    def __init__(self, document: object) -> None:
        """`document` is a parsed Serve configuration file. Raises `pydantic.ValidationError`."""
        self._schema: Any = _validate(document)
        self.app_names: list[str] = [app.name for app in self._schema.applications]

    def submit(self) -> None:
        """Start Serve and hand it the applications, without waiting for them."""
        from ray.serve._private import api as serve_api

        schema = self._schema
        http = {"port": schema.http_options.port} | _given(schema.http_options)
        optional = {
            argument: value
            for argument, name in _OPTIONAL_FIELDS.items()
            if (value := getattr(schema, name, None)) is not None
        }
        if "proxy_location" in inspect.signature(serve_api.serve_start).parameters:
            optional["proxy_location"] = schema.proxy_location
        else:  # An older `serve_start` accepts `proxy_location`, but ignores it.
            http["location"] = ProxyLocation._to_deployment_mode(schema.proxy_location)
        client = serve_api.serve_start(
            http_options=http, grpc_options=gRPCOptions(**_given(schema.grpc_options)), **optional
        )
        client.deploy_apps(schema)


def intercept_serve_start(choose: Callable[[Options, Options], Choice]) -> None:
    """However this process starts Serve, `choose` gets the HTTP and gRPC options first.

    If it returns others, they apply, and Serve's gRPC ports open on loopback only.
    """
    from ray.serve._private import api as serve_api

    start = serve_api.serve_start

    @functools.wraps(start)
    def serve_start(http_options: Any = None, grpc_options: Any = None, **others: Any) -> Any:
        if chosen := choose(_given(http_options), _given(grpc_options)):
            http_options, grpc_options = chosen[0], _on_loopback(chosen[1])
        return start(http_options=http_options, grpc_options=grpc_options, **others)

    serve_api.serve_start = serve_start


def serve_is_on_loopback() -> bool:
    """Whether a gateway started the running Serve."""
    controller = serve.context._get_global_client()._controller
    return hasattr(ray.get(controller.get_grpc_config.remote()), "host")


def _on_loopback(grpc: Options) -> Any:
    """Serve opens its gRPC ports on every interface, and has no option for a host.

    Each proxy, and each replica with direct ingress, unpickles the options before it listens. So
    the options bring the change with them: to every node, and to every actor that starts later.
    """
    if names.GRPC_ON_LOOPBACK.lost:
        logger.warning("This Ray cannot keep gRPC on loopback, so gRPC has no fallback.")
        return gRPCOptions(**grpc | {"port": 0})

    # This is nested so that it is pickled by value, since the gateway is not installed there.
    def unpickle(fields: Any) -> Any:
        from ray.serve._private import default_impl

        add = getattr(default_impl.add_grpc_address, "original", default_impl.add_grpc_address)

        def add_on_loopback(server: Any, address: str) -> None:
            add(server, f"127.0.0.1:{address.rpartition(':')[2]}")

        vars(add_on_loopback)["original"] = add
        default_impl.add_grpc_address = add_on_loopback

        class LoopbackOptions(gRPCOptions):  # type: ignore[misc]
            @property
            def host(self) -> str:
                return "127.0.0.1"

            def __reduce__(self) -> Any:
                return unpickle, (dict(self),)

        return LoopbackOptions(**fields)

    return unpickle(grpc)


def upload_folders(runtime_env: Mapping[str, Any]) -> Options:
    """Upload `working_dir` and `py_modules` as they are now. Returns those two, as URIs."""
    from ray._private.runtime_env.py_modules import upload_py_modules_if_needed
    from ray._private.runtime_env.working_dir import upload_working_dir_if_needed

    uploaded = copy.deepcopy(dict(runtime_env))
    for upload in (upload_py_modules_if_needed, upload_working_dir_if_needed):
        options = {}
        if "include_gitignore" in inspect.signature(upload).parameters:
            options["include_gitignore"] = os.environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") != "1"
        with tempfile.TemporaryDirectory() as scratch:
            uploaded = upload(uploaded, scratch_dir=scratch, **options)
    return {name: uploaded[name] for name in ("working_dir", "py_modules") if uploaded.get(name)}


def use_folders(folders: Options) -> None:
    """What is built and deployed from now on gets these in place of the job's own."""

    def runtime_env(context: Any) -> Any:
        merged = _job_runtime_env(context)
        merged.update(folders)
        return merged

    RuntimeContext.runtime_env = property(runtime_env)


def keep_folders(folders: Options) -> None:
    """Keep the uploads for ten more minutes. Ray then deletes any that no job or replica uses."""
    from ray._private.runtime_env.packaging import pin_runtime_env_uri

    for uri in (folders.get("working_dir", ""), *folders.get("py_modules", ())):
        if uri.startswith("gcs://"):
            pin_runtime_env_uri(uri)


def _validate(document: object) -> Any:
    """Older releases use pydantic 1, whose error is raised here as one of pydantic 2."""
    if issubclass(ServeDeploySchema, pydantic.BaseModel):
        return ServeDeploySchema.model_validate(document)
    try:
        return ServeDeploySchema.parse_obj(document)
    except pydantic.v1.ValidationError as error:
        problems = [
            InitErrorDetails(
                type=PydanticCustomError("invalid", "{text}", {"text": problem["msg"]}),
                loc=problem["loc"],
                input=document,
            )
            for problem in error.errors()
        ]
        raise pydantic.ValidationError.from_exception_data("ServeDeploySchema", problems) from None


def _given(options: Any) -> Options:
    """The options that the user set. `options` is a dict, a pydantic model or None."""
    if options is None or isinstance(options, Mapping):
        return dict(options or {})
    is_new = isinstance(options, pydantic.BaseModel)
    given = options.model_fields_set if is_new else options.__fields_set__
    return {name: getattr(options, name) for name in given}
