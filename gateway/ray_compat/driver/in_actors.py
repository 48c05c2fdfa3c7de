"""Functions that run inside Serve's actors, through `__ray_call__`.

The gateway is not installed there. So these are pickled by value, use nothing else of ours, and
return plain data.
"""

# Pickling leaves out names that only a class body uses, as annotations would.
from __future__ import annotations

import contextlib
import importlib
import logging
import os
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

# In a replica


def install_agent(
    actor: Any, package: str, sources: Mapping[str, str], bootstrap: Mapping[str, Any]
) -> dict[str, Any]:
    """Import the agent from `sources`, by module name, and start it. A renewal needs none."""
    try:
        return dict(import_shipped(package, sources, "agent.install").install(actor, bootstrap))
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def import_shipped(package: str, sources: Mapping[str, str], module: str) -> Any:
    # Imported here, because a pickle brings along only the submodules that it sees being used.
    import importlib.abc
    import importlib.util

    class SourceFinder(importlib.abc.MetaPathFinder, importlib.abc.InspectLoader):
        serves = package

        def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
            return importlib.util.spec_from_loader(fullname, self) if fullname in sources else None

        def is_package(self, fullname: str) -> bool:
            return any(name.startswith(fullname + ".") for name in sources)

        def get_source(self, fullname: str) -> str:
            return sources[fullname]

        def get_code(self, fullname: str) -> Any:
            return compile(sources[fullname], fullname.replace(".", "/") + ".py", "exec")

    if not any(getattr(finder, "serves", None) == package for finder in sys.meta_path):
        sys.meta_path.append(SourceFinder())
    return importlib.import_module(f"{package}.{module}")


def call_shipped(actor: Any, package: str, sources: Mapping[str, str], function: str) -> Any:
    """Call `module:name` with the actor. Raises `LookupError` if it needs `sources`."""
    module, name = function.split(":")
    if not sources and package not in sys.modules:
        raise LookupError(package)
    return getattr(import_shipped(package, sources, module), name)(actor)


# In the controller: the cluster and its deployments


def describe_cluster(controller: Any, has_zones: bool = True) -> dict[str, Any]:
    """What the controller does not push: its options, its proxies and the zones."""
    proxies, starting = {}, False
    for node, actor in list(controller.get_proxies().items()):
        details = controller.get_proxy_details(node)
        if details and details.status == "HEALTHY":
            proxies[details.node_ip] = actor
        starting |= details is not None and details.status == "STARTING"
    is_recovering = not controller.done_recovering_event.is_set()
    can_move = _setting("RAY_SERVE_WORKER_PROXY_HTTP_PORT", ...) is not ...
    return {
        **describe_options(controller.get_http_config(), controller.get_grpc_config(), proxies),
        "movable_proxies": proxies if can_move else {},
        "zones": _zones(controller.cluster_node_info_cache) if has_zones else {},
        "is_recovering": is_recovering,
        # A restarted controller lists no proxy at first, and then calls the running ones starting.
        "knows_proxies": bool(proxies) or not (is_recovering or starting),
    }


def describe_options(
    http_options: Any, grpc_options: Any, nodes: Collection[str]
) -> dict[str, Any]:
    """`nodes` are the addresses of the healthy proxies."""

    def timeout(options: Any) -> float | None:
        own = getattr(options, "request_timeout_s", None)
        seconds = own or _setting("RAY_SERVE_REQUEST_PROCESSING_TIMEOUT_S", None) or 0
        return seconds if seconds > 0 else None  # A negative timeout means none.

    # A host of None turns the proxies off.
    host = "127.0.0.1" if http_options.host is None else http_options.host
    certificate = getattr(http_options, "ssl_certfile", None)
    keep_alive = _setting("RAY_SERVE_HTTP_KEEP_ALIVE_TIMEOUT_S", 0)
    options = {
        "root_path": http_options.root_path,
        "http_timeout": timeout(http_options),
        "grpc_timeout": timeout(grpc_options),
        "keep_alive": keep_alive if keep_alive > 0 else http_options.keep_alive_timeout_s,
        "session_header": _setting("SERVE_SESSION_ID", "x-session-id"),
        "forwarded_allow_ips": os.environ.get("FORWARDED_ALLOW_IPS"),
        "tls_files": (certificate, http_options.ssl_keyfile) if certificate else None,
        # Without this constant `names.TABLE` is lost, and no request bypasses the proxy.
        "has_middleware": bool(
            _setting("RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH", None)
            or getattr(http_options, "middlewares", ())
        ),
        "reflection": getattr(grpc_options, "enable_reflection", True),
        "prefer_node": _setting("RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING", True),
        "prefer_zone": _setting("RAY_SERVE_PROXY_PREFER_LOCAL_AZ_ROUTING", True),
        "router_timeout": _setting("RAY_SERVE_HAPROXY_INGRESS_REQUEST_ROUTER_TIMEOUT_S", 5),
        "router_body": bool(_setting("RAY_SERVE_INGRESS_REQUEST_ROUTER_FORWARD_BODY", False)),
        "router_max_body": _setting("RAY_SERVE_HAPROXY_INGRESS_REQUEST_ROUTER_BUFSIZE", 2**23),
    }
    return {
        "options": options,
        "proxies": {
            "nodes": tuple(sorted(nodes)),
            "host": host,
            "http_port": http_options.port,
            "grpc_port": grpc_options.port,
            "open_ports": _open_ports(host, http_options.port, grpc_options, bool(nodes)),
        },
        "grpc_servicers": tuple(grpc_options.grpc_servicer_functions),
    }


def _open_ports(
    host: str, http_port: int, grpc_options: Any, has_proxies: bool
) -> tuple[tuple[str, str], ...]:
    """Each host and port, or range of ports, on which Serve itself takes requests."""
    has_grpc = grpc_options.port > 0 and bool(grpc_options.grpc_servicer_functions)
    # Only a Serve that the gateway started has a host for gRPC.
    hosts = {"HTTP": host} | ({"GRPC": getattr(grpc_options, "host", "::")} if has_grpc else {})
    open_ports = []
    for protocol, address in hosts.items():
        port = http_port if protocol == "HTTP" else grpc_options.port
        if has_proxies and _setting("RAY_SERVE_ENABLE_HA_PROXY", False):
            open_ports.append((host, str(port)))
            port = _setting(f"RAY_SERVE_FALLBACK_PROXY_{protocol}_PORT", None)
        if has_proxies and port:
            open_ports.append((address, str(port)))
        # With direct ingress, replicas listen too. Turning the proxies off stops only their HTTP.
        if _setting("RAY_SERVE_ENABLE_DIRECT_INGRESS", False) and (
            has_proxies or protocol == "GRPC"
        ):
            ends = (f"RAY_SERVE_DIRECT_INGRESS_{end}_{protocol}_PORT" for end in ("MIN", "MAX"))
            open_ports.append((address, "-".join(str(_setting(n, "?")) for n in ends)))
    return tuple(open_ports)


def _setting(name: str, default: Any) -> Any:
    """One of Serve's constants. Older releases keep some beside the proxy."""
    for module in ("constants", "proxy"):
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(f"ray.serve._private.{module}"), name)
    return default


def _zones(node_cache: Any) -> dict[str, str]:
    zones = {
        id: node_cache._cached_node_labels.get(id, {}).get("ray.io/availability-zone")
        for id in node_cache.get_alive_node_ids()
    }
    return {id: zone for id, zone in zones.items() if zone}


def proxy_ports(proxy_actor: Any, usual: tuple[int, int]) -> tuple[int, int]:
    """Runs in a proxy, and returns its HTTP and gRPC ports. HAProxy's manager has no options."""
    if not hasattr(proxy_actor, "_http_options") or not hasattr(proxy_actor, "_grpc_options"):
        return usual
    return proxy_actor._http_options.port, proxy_actor._grpc_options.port


def list_deployments(controller: Any) -> dict[tuple[str, str], Any]:
    return {
        (id.app_name, id.name): {
            "version": info.version,
            "routes_ingress": getattr(info, "ingress_request_router", False)
            or getattr(info, "router_application", False),
            "llm_timeout": _llm_timeout(info.replica_config),
        }
        for id, (info, _) in controller.list_deployments_internal().items()
    }


def _llm_timeout(replica_config: Any) -> float | None:
    """The timeout that ray.serve.llm's ingress would read from this deployment's environment."""
    name = "RAY_SERVE_LLM_ROUTER_HTTP_TIMEOUT"
    runtime_env = getattr(replica_config, "ray_actor_options", {}).get("runtime_env") or {}
    text = (runtime_env.get("env_vars") or {}).get(name, os.environ.get(name))
    try:
        # Ray's ingress gives up at once on a negative one, and never on `inf`.
        return None if text is None else max(0.0, min(1e9, float(text)))
    except ValueError:
        return None  # Ray's ingress cannot start with it, and says so itself.


def fetch_llm_pickles(controller: Any, ingresses: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """For each application that has models, the arguments of `llm_apps.describe`."""
    configs: dict[str, dict[str, Any]] = {}
    for id, (info, _) in controller.list_deployments_internal().items():
        configs.setdefault(id.app_name, {})[id.name] = info.replica_config
    found = {}
    for app, ingress in ingresses:
        keywords = {n: c.serialized_init_kwargs or b"" for n, c in configs.get(app, {}).items()}
        arguments = keywords.get(ingress, b"")
        # With direct streaming, the ingress is a server, or a router to applications that are.
        is_direct = b"model_applications" in arguments or "LLMRouter" in keywords
        if b"llm_deployments" in arguments or (is_direct and b"llm_config" in arguments):
            classes = {n: c.serialized_deployment_def for n, c in configs[app].items()}
            found[app] = (ingress, classes[ingress], keywords, classes)
    return found


# In the controller: the states of applications


# A replica takes its resources some time before it has a process.
_PLACEMENT_SECONDS = 5.0
_STARTING_EXAMINED = 16


def read_states(controller: Any) -> dict[str, Any]:
    """Reads the state managers, because the controller's own summary describes every replica."""
    manager = controller.application_state_manager
    apps = {
        name: {
            "status": info.status.value,
            "message": info.message,
            "route": manager.get_route_prefix(name),
            "ingress": manager.get_ingress_deployment_name(name),
            "deployments": {},
        }
        for name, info in manager.list_app_statuses().items()
    }
    nodes = controller.cluster_node_info_cache
    free = list(nodes.get_available_resources_per_node().values())
    for id, state in controller.deployment_state_manager._deployment_states.items():
        if id.app_name in apps and state.target_info is not None:
            apps[id.app_name]["deployments"][id.name] = _deployment(controller, state, free)
    # Serve never drains the proxy on its controller's node.
    draining = set(nodes.get_draining_nodes()) - {controller._controller_node_id}
    return {"apps": apps, "draining_nodes": draining}


def _deployment(controller: Any, state: Any, free: list[dict[str, float]]) -> dict[str, Any]:
    from ray.serve._private.common import ReplicaState

    replicas = state._replicas
    not_started = [ReplicaState.STARTING, ReplicaState.STOPPING]
    starting = replicas.get([ReplicaState.STARTING])[:_STARTING_EXAMINED]
    # Older releases do not know which handles a replica holds.
    callees = [
        (callee.app_name, callee.name)
        for replica in replicas.get([ReplicaState.RUNNING])[-1:]
        for callee in getattr(replica, "get_outbound_deployments", list)() or ()
    ]
    return {
        "status": state.curr_status_info.status.value,
        "message": state.curr_status_info.message,
        "running": replicas.count() - replicas.count(states=not_started),
        "target": state.target_num_replicas,
        "has_no_capacity": state.target_info.target_capacity == 0,
        "lacks": next(filter(None, (_lacks(controller, each, free) for each in starting)), {}),
        "callees": tuple(sorted(callees)),
    }


def _lacks(controller: Any, replica: Any, free: list[dict[str, float]]) -> dict[str, float]:
    """What a replica asks for, if it has no node and no node has that much free."""
    if replica.actor_node_id or time.time() - (replica._start_time or 0) < _PLACEMENT_SECONDS:
        return {}
    asked = {name: n for name, n in (replica._actor.actor_resources or {}).items() if n}
    fits = any(all(node.get(name, 0) >= n for name, n in asked.items()) for node in free)
    return {} if fits or _is_placed(controller, asked) else asked


def _is_placed(controller: Any, asked: dict[str, float]) -> bool:
    """Whether Ray has reserved these resources, for a process that is slow to start.

    They are then no longer free, so the replica would seem to wait for what it already has.
    """
    try:
        usage = controller.gcs_client.get_all_resource_usage(timeout=1).resource_usage_data
        return any(
            asked.items() <= dict(demand.shape).items()
            and not (demand.num_ready_requests_queued or demand.num_infeasible_requests_queued)
            for demand in usage.resource_load_by_shape.resource_demands
        )
    except Exception:
        return False  # Without Ray's answer, the free resources alone decide.


# In the controller: the gRPC servicers


def load_servicers(_controller: Any, servicer_functions: Sequence[str]) -> dict[str, Any]:
    """Each gRPC method's shape and request class, and the descriptors for reflection.

    What cannot be read is left out, and named in `problems`.
    """
    methods: dict[str, Any] = {}
    files: dict[str, bytes] = {}
    problems = []
    for function_path in servicer_functions:
        try:
            module, handlers = _register(function_path)
        except (Exception, SystemExit) as error:
            problems.append(f"{function_path}: {type(error).__name__}: {error}")
            continue
        for path, handler in handlers.items():
            try:
                methods[path] = {
                    "client_streams": bool(handler.request_streaming),
                    "server_streams": bool(handler.response_streaming),
                    "request_class": _parser_name(handler.request_deserializer),
                }
            except Exception as error:
                problems.append(f"{path}: {type(error).__name__}: {error}")
        for service in {path.rpartition("/")[0].lstrip("/") for path in handlers}:
            try:
                _add_after_its_imports(_service_file(service, module), files)
            except Exception as error:
                logging.getLogger("ray.serve").warning(
                    "The gateway's gRPC reflection leaves out %s: %r", service, error
                )
    return {"methods": methods, "files": tuple(files.values()), "problems": tuple(problems)}


def _register(function_path: str) -> tuple[str, dict[str, Any]]:
    """The module that defines a servicer function, and the handlers that it adds, by path."""
    from unittest.mock import Mock

    module, _, name = function_path.replace(":", ".").rpartition(".")
    function = getattr(importlib.import_module(module), name)
    handlers: dict[str, Any] = {}

    def add_generic(generic_rpc_handlers: Any) -> None:
        for generic in generic_rpc_handlers:
            handlers.update(generic._method_handlers)

    def add_registered(service_name: str, method_handlers: Any) -> None:
        handlers.update({f"/{service_name}/{name}": h for name, h in method_handlers.items()})

    server = Mock(
        add_generic_rpc_handlers=add_generic, add_registered_method_handlers=add_registered
    )
    function(Mock(), server)
    return getattr(function, "__module__", module), handlers


def _parser_name(deserializer: Any) -> tuple[str, str]:
    """Where a replica finds the request's class, or else the function that parses it."""
    if deserializer is None:
        return "builtins", "bytes"
    if deserializer.__name__ != "FromString":
        owner = getattr(deserializer, "__self__", None)
        if isinstance(owner, type):
            return owner.__module__, f"{owner.__qualname__}.{deserializer.__name__}"
        if "<" in deserializer.__qualname__:
            raise TypeError("a replica cannot import a deserializer that is local or a lambda")
        return deserializer.__module__, deserializer.__qualname__

    request_class = type(deserializer(b""))
    descriptor = getattr(request_class, "DESCRIPTOR", None)
    if descriptor is None:
        return request_class.__module__, request_class.__qualname__
    # A nested message's class knows its place only through its descriptor.
    name = descriptor.full_name.removeprefix(descriptor.file.package + ".")
    # A class names the module that protoc meant, even if the file was moved afterwards.
    for module in (request_class.__module__, *sys.modules):
        names = getattr(sys.modules.get(module), "__dict__", {})
        if names.get("DESCRIPTOR") is descriptor.file and name.partition(".")[0] in names:
            return module, name
    raise LookupError(f"no loaded module defines {descriptor.full_name}")


def _service_file(service: str, servicer_module: str) -> Any:
    from google.protobuf import descriptor_pool

    pool = descriptor_pool.Default()
    try:
        return pool.FindServiceByName(service).file
    except KeyError:
        # `x_pb2_grpc` imports `x_pb2` only if one of the service's messages is defined there.
        importlib.import_module(servicer_module.removesuffix("_grpc"))
        return pool.FindServiceByName(service).file


def _add_after_its_imports(file: Any, files: dict[str, bytes]) -> None:
    if file.name not in files:
        for dependency in file.dependencies:
            _add_after_its_imports(dependency, files)
        files[file.name] = file.serialized_pb
