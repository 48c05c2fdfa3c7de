"""Every private name of Ray that the gateway uses, by the feature that needs it.

Code asks whether its feature is `lost` before it imports or uses any of that feature's names.

Each line has an owner, which is a module or a class, and then its members. An owner that does not
begin with `ray.` is in `ray.serve._private`. `f(2,key)` says that we call `f` with two positional
arguments and the keyword `key`.

The lines describe the newest Ray that we know, and are checked on that release and on later ones.
Earlier releases no longer change, so on them only the members with a `*` are looked for.
"""

# Some calls have too many keywords for a line.
# ruff: noqa: E501

import dis
import importlib
import inspect
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import ray

from . import version

_PRIVATE = "ray.serve._private"
ANY_ACTOR = "ray.actor.ActorClass"  # Ray adds its members to each class that it makes an actor of.
_INSTANCE_ATTRIBUTE = object()
# The classes of ray.serve.llm that the agent can call. Each has a public and a private path.
_LLM_SERVER_CLASSES = {
    "LLMServer",
    "DPServer",
    "PDPrefillServer",
    "PDDecodeServer",
    "DPPDPrefillServer",
    "DPPDDecodeServer",
    "SGLangServer",
}

IS_OLDER = version.release_of(version.installed()) < version.NEWEST
FEATURES: list["Feature"] = []


class Name(NamedTuple):
    owner: str
    member: str
    arguments: tuple[str, ...] | None  # None if we do not call it
    on_every_ray: bool


class Feature:
    def __init__(self, cost: str, lines: str, *, checked_by_bridge: bool = True) -> None:
        """`cost` says what happens without the feature."""
        self.cost = cost
        self.names = list(_parse(lines))
        self.checked_by_bridge = checked_by_bridge
        FEATURES.append(self)

    @cached_property
    def lost(self) -> str | None:
        """Why this Ray cannot have the feature, or None if it can."""
        for name in self.names:
            if IS_OLDER and not name.on_every_ray:
                continue
            if problem := _check(name._replace(arguments=None) if IS_OLDER else name):
                return f"this Ray {problem} {name.owner}.{name.member}"
        return None

    def require(self) -> None:
        if self.lost:
            raise RuntimeError(self.lost)


def losses() -> tuple[str, ...]:
    """A sentence for the status about each feature that is lost."""
    lost = (each for each in FEATURES if each.checked_by_bridge and each.lost)
    return tuple(f"T{str(each.lost)[1:]}, so {each.cost}." for each in lost)


def fallback_reason(autoscales: bool) -> str | None:
    """Why this Ray rules out the link for a deployment."""
    return TABLE.lost or LINK.lost or (AUTOSCALING.lost if autoscales else None)


def asks_ingress_routers() -> bool:
    """The gateway asks them as the newest Ray does, and earlier releases have other rules."""
    return not (IS_OLDER or INGRESS_ROUTERS.lost)


def finds_models() -> bool:
    """Whether the bridge can tell which applications ray.serve.llm has built."""
    return not (TABLE.lost or LLM_APPS.lost)


def is_llm_server(module: str, name: str) -> bool:
    return name in _LLM_SERVER_CLASSES and module.startswith("ray.")


def constant(name: str, default: Any) -> Any:
    """One of Serve's constants. Declare it in a feature too, so that the status names its loss."""
    try:
        return getattr(importlib.import_module(f"{_PRIVATE}.constants"), name, default)
    except ImportError:
        return default


def find_controller() -> Any:
    """Blocks on Ray's GCS. Raises `ValueError` if Serve is not running."""
    name = constant("SERVE_CONTROLLER_NAME", "SERVE_CONTROLLER_ACTOR")
    return ray.get_actor(name, namespace=constant("SERVE_NAMESPACE", "serve"))


def _parse(lines: str) -> Iterator[Name]:
    for owner, *words in map(str.split, lines.strip().splitlines()):
        for word in words:
            member, is_called, inside = word.strip("*)").partition("(")
            yield Name(
                owner if owner.startswith("ray.") else f"{_PRIVATE}.{owner}",
                member,
                tuple(filter(None, inside.split(","))) if is_called else None,
                word.startswith("*"),
            )


def _check(name: Name) -> str | None:
    try:
        found = owner = _find_owner(name.owner)
        for part in name.member.split("."):
            found = _find_member(found, part)
    except (ImportError, AttributeError):
        return "lacks"
    if name.arguments is None:
        return None
    count = sum(int(each) for each in name.arguments if each.isdigit())
    count += isinstance(owner, type) and inspect.isfunction(found)  # for `self`
    keywords = dict.fromkeys(each for each in name.arguments if not each.isdigit())
    try:
        inspect.signature(found).bind(*range(count), **keywords)
    except TypeError:
        return "has changed"
    except ValueError:
        pass  # Compiled functions may have no signature to compare.
    return None


def _find_owner(path: str) -> Any:
    if path == ANY_ACTOR:
        return type(ray.remote(type("Actor", (), {})))
    module, _, last = path.rpartition(".")
    if not last.lstrip("_")[0].isupper():
        return importlib.import_module(path)
    found = _find_member(importlib.import_module(module), last)
    # `@ray.remote` replaces a class with an instance of a subclass.
    return found if isinstance(found, type) else type(found)


def _find_member(owner: Any, name: str) -> Any:
    """A class also has the fields that it declares, and those that its methods assign."""
    if isinstance(owner, type) and not hasattr(owner, name):
        for cls in owner.__mro__:
            methods = filter(inspect.isfunction, vars(cls).values())
            if name in inspect.get_annotations(cls) or any(_assigns(m, name) for m in methods):
                return _INSTANCE_ATTRIBUTE
    return getattr(owner, name)


def _assigns(method: Any, name: str) -> bool:
    code = inspect.unwrap(method).__code__
    return name in code.co_names and any(
        (step.opname, step.argval) == ("STORE_ATTR", name) for step in dis.get_instructions(code)
    )


# Names that the bridge uses as it starts

CLUSTER_LOOKUP = Feature(
    "`--address auto` looks for a cluster only at 127.0.0.1:6379",
    "ray._private.services canonicalize_bootstrap_address(1)",
)
DEPLOYING = Feature(
    "`gateway run` takes no target; deploy with `serve run` or `serve deploy`",
    """
    api serve_start(http_options,grpc_options) call_user_app_builder_with_args_if_necessary(2)
    client.ServeControllerClient _controller deploy_apps(1)
    controller.ServeController get_grpc_config()
    ray.serve.context _get_global_client()
    ray._private.ray_constants ENABLE_RAY_CLUSTER
    """,
)
RELOADING = Feature(
    "`--reload` is ignored",
    """
    ray._private.runtime_env.py_modules upload_py_modules_if_needed(1,scratch_dir,include_gitignore)
    ray._private.runtime_env.working_dir upload_working_dir_if_needed(1,scratch_dir,include_gitignore)
    ray._private.runtime_env.packaging pin_runtime_env_uri(1)
    """,
)
GRPC_ON_LOOPBACK = Feature(
    "a Serve that the gateway starts opens no gRPC port, and gRPC has no fallback there",
    "default_impl *add_grpc_address(2)",
)
QUIET_LOG = Feature(
    "the log also shows the INFO lines of Serve's own actors",
    """
    ray._private.ray_logging global_worker_stdstream_dispatcher
    ray._private.ray_logging.WorkerStandardStreamDispatcher add_handler(2) remove_handler(1)
    ray._private.worker print_to_stdstream(1,ignore_prefix)
    """,
)

# Names that the bridge uses, itself or inside the controller

CONTROLLER_NAME = Feature(
    "the bridge looks for Serve's actors under the names that they have had until now",
    "constants SERVE_CONTROLLER_NAME SERVE_NAMESPACE",
)
TABLE = Feature(
    "every application goes through Serve's proxy, and callers limited to some models are refused",
    """
    ray.actor.ActorClass __ray_call__
    constants RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
    controller.ServeController listen_for_change(1) list_deployments_internal()
    controller.ServeController get_http_config() get_grpc_config() done_recovering_event
    controller.ServeController get_proxies() get_proxy_details(1)
    long_poll.LongPollNamespace ROUTE_TABLE DEPLOYMENT_CONFIG DEPLOYMENT_TARGETS
    long_poll.UpdatedObject snapshot_id object_snapshot
    common DeploymentID(name,app_name)
    common.DeploymentID name app_name
    common.ReplicaID unique_id
    common.EndpointInfo route app_is_cross_language
    common.DeploymentTargetInfo is_available running_replicas
    common.RunningReplicaInfo replica_id node_id node_ip availability_zone max_ongoing_requests
    common.RunningReplicaInfo multiplexed_model_ids is_cross_language actor_name
    config.DeploymentConfig autoscaling_config num_replicas max_queued_requests
    config.DeploymentConfig request_router_config backpressure_config
    deployment_info.DeploymentInfo version replica_config ingress_request_router router_application
    config.ReplicaConfig ray_actor_options
    """,
)
RECOVERY = Feature(
    "requests may have to wait while Serve's controller restarts",
    """
    controller.ServeController deployment_state_manager
    deployment_state.DeploymentStateManager _deployment_states
    deployment_state.DeploymentState list_replica_details()
    """,
)
RING = Feature(
    "deployments with a ConsistentHashRouter go through Serve's proxy",
    """
    common ReplicaID(2)
    ray.serve.experimental.consistent_hash_router.ConsistentHashRouter _rebuild_ring(1)
    ray.serve.experimental.consistent_hash_router.ConsistentHashRouter _lookup_ranked_replicas(1)
    ray.serve.experimental.consistent_hash_router.ConsistentHashRouter _num_virtual_nodes
    ray.serve.experimental.consistent_hash_router.ConsistentHashRouter _num_fallback_replicas
    """,
)
INGRESS_ROUTERS = Feature(
    "applications with an ingress request router go through Serve's proxy",
    """
    constants SERVE_INGRESS_ROUTER_HEADER_PREFIX SERVE_INGRESS_ROUTER_REQUEST_PATH_HEADER
    constants SERVE_ROUTER_APPLICATION_DIRECT_RESPONSE_HEADER
    constants SERVE_ROUTER_APPLICATION_ORIGINAL_METHOD_HEADER
    constants RAY_SERVE_INGRESS_REQUEST_ROUTER_OPT_HEADERS_FIELD
    constants RAY_SERVE_INGRESS_REQUEST_ROUTER_FORWARD_BODY
    constants RAY_SERVE_HAPROXY_INGRESS_REQUEST_ROUTER_TIMEOUT_S
    constants RAY_SERVE_HAPROXY_INGRESS_REQUEST_ROUTER_BUFSIZE
    """,
)
POLLED_ROUTES = Feature(
    "the bridge may have no second way to learn the routes",
    "controller.ServeController get_serve_instance_details()",
)
SERVICERS = Feature(
    "the bridge imports the gRPC servicers itself, and not in Serve's controller",
    "ray.actor.ActorClass __ray_call__",
)
PROXY_SETTINGS = Feature(
    "the gateway takes that setting of Serve to have its old default",
    """
    constants RAY_SERVE_HTTP_KEEP_ALIVE_TIMEOUT_S RAY_SERVE_REQUEST_PROCESSING_TIMEOUT_S
    constants RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING RAY_SERVE_PROXY_PREFER_LOCAL_AZ_ROUTING
    constants SERVE_SESSION_ID
    ray.serve.config.AutoscalingConfig metrics_interval_s
    """,
)
OPEN_PORTS = Feature(
    "the warning about Serve's own ports may miss those of HAProxy and of direct ingress",
    """
    constants RAY_SERVE_ENABLE_HA_PROXY RAY_SERVE_ENABLE_DIRECT_INGRESS
    constants RAY_SERVE_FALLBACK_PROXY_HTTP_PORT RAY_SERVE_FALLBACK_PROXY_GRPC_PORT
    constants RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT
    constants RAY_SERVE_DIRECT_INGRESS_MIN_GRPC_PORT RAY_SERVE_DIRECT_INGRESS_MAX_GRPC_PORT
    """,
)
PROXY_PORTS = Feature(
    "the fallback expects each of Serve's proxies on the cluster's usual ports",
    """
    constants RAY_SERVE_WORKER_PROXY_HTTP_PORT
    proxy.ProxyActor _http_options _grpc_options
    """,
)
ZONES = Feature(
    "a replica has a zone only if Serve's routers know it",
    """
    controller.ServeController cluster_node_info_cache
    cluster_node_info_cache.ClusterNodeInfoCache _cached_node_labels get_alive_node_ids()
    """,
)
ROUTE_TEMPLATES = Feature(
    "metrics and logs name an application's prefix in place of its route templates",
    """
    common.EndpointInfo route_patterns
    thirdparty.get_asgi_route_name.RoutePattern methods path
    """,
)
STATES = Feature(
    "the states of applications and the draining of nodes are unknown",
    """
    ray.actor.ActorClass __ray_call__
    controller.ServeController application_state_manager deployment_state_manager
    controller.ServeController cluster_node_info_cache _controller_node_id gcs_client
    application_state.ApplicationStateManager list_app_statuses() get_route_prefix(1)
    application_state.ApplicationStateManager get_ingress_deployment_name(1)
    application_state.ApplicationStatusInfo status message
    cluster_node_info_cache.ClusterNodeInfoCache get_available_resources_per_node()
    cluster_node_info_cache.ClusterNodeInfoCache get_draining_nodes()
    common.DeploymentID name app_name
    common.DeploymentStatusInfo status message
    common.ReplicaState STARTING RUNNING STOPPING
    deployment_info.DeploymentInfo target_capacity
    deployment_state.DeploymentStateManager _deployment_states
    deployment_state.DeploymentState _replicas target_info target_num_replicas curr_status_info
    deployment_state.ReplicaStateContainer get(1) count(states)
    deployment_state.DeploymentReplica actor_node_id _start_time _actor get_outbound_deployments()
    deployment_state.ActorReplicaWrapper actor_resources
    """,
)
LLM_APPS = Feature(
    "ray.serve.llm is left to its own ingress, and callers limited to some models are refused",
    "config.ReplicaConfig serialized_init_kwargs serialized_deployment_def",
)

# Names that both the bridge and the agent use

AUTOSCALING = Feature(
    "deployments that autoscale go through Serve's proxy",
    """
    controller.ServeController record_autoscaling_metrics_from_handle(1)
    common ReplicaID(2) TimeStampedValue(2)
    common HandleMetricReport(deployment_id,handle_id,actor_id,handle_source,queued_requests,metrics,timestamp)
    common.ReplicaID to_full_id_str()
    common.DeploymentHandleSource UNKNOWN
    constants RAY_SERVE_COLLECT_AUTOSCALING_METRICS_ON_HANDLE
    replica.ReplicaMetricsManager should_collect_ongoing_requests()
    """,
)

# Names that the agent uses

LINK = Feature(
    "every application goes through Serve's proxy",
    """
    replica.ReplicaActor _replica_impl
    replica.Replica *_deployment_config *_deployment_id *_replica_id *_event_loop *_shutting_down
    replica.Replica *_metrics_manager *_user_callable_wrapper _semaphore max_ongoing_requests
    replica.Replica *get_num_ongoing_requests *perform_graceful_shutdown _can_accept_request
    replica.Replica *reconfigure
    replica.ReplicaMetricsManager *inc_num_ongoing_requests(1) *dec_num_ongoing_requests(1)
    replica.UserCallableWrapper *user_callable *_run_sync_methods_in_threadpool event_loop
    replica.UserCallableWrapper get_user_method_info(1) handle_exception(1)
    replica.UserCallableWrapper call_user_method.__wrapped__(3) _call_http_entrypoint.__wrapped__(4)
    replica.UserCallableWrapper *_send_user_result_over_asgi(2)
    replica.UserCallableWrapper _handle_user_method_result(2,is_streaming,is_http_request,sync_gen_consumed,generator_result_callback,asgi_args)
    replica.UserMethodInfo callable name is_asgi_app takes_any_args takes_grpc_context_kwarg
    utils.Semaphore _value locked() acquire() release()
    http_util ASGIArgs(3)
    http_util.ASGIArgs send
    http_util.ASGIAppReplicaWrapper __call__
    common RequestMetadata(2,call_method,route,app_name,multiplexed_model_id,is_streaming,_request_protocol)
    common.RequestMetadata request_id call_method route grpc_context session_id _http_method _client
    common.RequestProtocol HTTP GRPC
    common.DeploymentID name app_name
    common.ReplicaID unique_id
    config.DeploymentConfig autoscaling_config logging_config request_router_config
    ray.serve.context _serve_request_context
    ray.serve.context _RequestContext(route,request_id,_internal_request_id,app_name,multiplexed_model_id,grpc_context)
    ray.serve.context._RequestContext session_id _client cancel_on_parent_request_cancel
    ray.serve.grpc_util RayServegRPCContext(1) gRPCInputStream(1,cancel_event)
    ray.serve.grpc_util.RayServegRPCContext _compression
    """,
)
REPLICA_METRICS = Feature(
    "Serve's own metrics and access log leave out the requests on the link",
    """
    replica.Replica _record_errors_and_metrics(4)
    replica.ReplicaMetricsManager *record_request_metrics(route,latency_ms,is_error)
    """,
)
BATCHED_RECORDS = Feature(
    "Serve's own metrics and access log cost more for each request",
    """
    replica.Replica _access_log_context _ingress
    replica.ReplicaMetricsManager _cached_metrics_enabled _report_cached_metrics()
    constants SERVE_LOG_ROUTE SERVE_LOG_REQUEST_ID RAY_SERVE_LOG_CLIENT_ADDRESS
    logging_utils log_to_stderr_filter ServeContextFilter ServeLogAttributeRemovalFilter
    logging_utils.ServeFormatter format request_formatter
    ray._private.log INTERNAL_TIMESTAMP_LOG_KEY
    """,
)
SPANS = Feature(
    "replicas record no spans for the requests on the link",
    """
    replica.Replica _tracing_context(1)
    tracing_utils is_tracing_enabled() set_span_exception(1,escaped)
    tracing_utils set_http_span_attributes(3) set_rpc_span_attributes(4)
    common.RequestMetadata is_http_request tracing_context _request_protocol
    """,
)
CHILD_CALLS = Feature(
    "a request on the link that is cancelled does not cancel its handle calls",
    """
    ray.serve.context _get_requests_pending_assignment(1) _get_in_flight_requests(1)
    ray.serve.context _unset_request_context
    router.SingletonThreadRouter _asyncio_loop
    replica_result.ActorReplicaResult cancel()
    """,
)
RAY_TASKS = Feature(
    "a request on the link that is cancelled does not cancel its Ray tasks and actor calls",
    """
    ray.remote_function.RemoteFunction *_remote
    ray.actor.ActorHandle *_actor_method_call _ray_actor_creation_function_descriptor
    """,
)
DECORATORS = Feature(
    "the status shows neither batch sizes nor multiplexed models",
    """
    ray.serve.batching._BatchQueue *wait_for_batch *max_batch_size _function_name
    ray.serve.multiplex._ModelMultiplexWrapper *load_model *unload_model_lru *models
    ray.serve.multiplex._ModelMultiplexWrapper *max_num_models_per_replica
    """,
)
CALL_TIMING = Feature(
    "the status does not show where a composed application spends its time",
    """
    replica.Replica _dynamically_created_handles
    replica.ReplicaMetricsManager record_request_metrics(route,latency_ms,is_error)
    router.SingletonThreadRouter _asyncio_loop
    router.AsyncioRouter _route_and_send_request_once
    router.RouterMetricsManager _deployment_id num_queued_requests num_requests_sent_to_replicas
    router.RouterMetricsManager inc_num_total_requests inc_num_queued_requests
    router.RouterMetricsManager dec_num_queued_requests inc_num_running_requests_for_replica
    router.RouterMetricsManager dec_num_running_requests_for_replica
    """,
)
HANDLES = Feature(
    "handle calls stay with Serve's router",
    """
    replica.Replica handle_request _on_request_cancelled
    replica.ReplicaActor handle_request(1)
    replica.UserCallableWrapper _call_user_generator.__wrapped__(3) _run_user_code_in_separate_thread
    ray.serve.handle DeploymentResponse(3) DeploymentResponseGenerator(3)
    ray.serve.handle.DeploymentHandle _remote(2) _router _is_router_running_in_separate_loop()
    ray.serve.handle.DeploymentHandle deployment_id init_options handle_options request_counter
    ray.serve.handle.DeploymentResponse _replica_result_future _fetch_future_result_async()
    ray.serve.handle.DeploymentResponse _to_object_ref() _to_object_ref_sync(2)
    ray.serve.handle.DeploymentResponse result(timeout_s,_skip_asyncio_check)
    ray.serve.handle.DeploymentResponseGenerator _fetch_future_result_sync()
    ray.serve.handle.DeploymentResponseGenerator _fetch_future_result_async()
    ray.serve.handle.DeploymentResponseGenerator _to_object_ref_gen() _to_object_ref_gen_sync(2)
    ray.serve.context _get_serve_request_context()
    ray.serve.context._RequestContext _internal_request_id
    replica_result.ActorReplicaResult get(1) get_async() to_object_ref() to_object_ref_async()
    replica_result.ActorReplicaResult to_object_ref_gen()
    ray.serve.context _serve_batch_request_context
    common.RequestMetadata _by_reference request_serialization response_serialization
    serialization RPCSerializer(2)
    serialization.RPCSerializer dumps_request(1) loads_request(1) dumps_response(1) loads_response(1)
    constants RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH
    default_impl get_request_metadata(2)
    common.RequestMetadata internal_request_id app_name multiplexed_model_id is_streaming
    common.RequestMetadata is_direct_ingress is_http_request is_grpc_request
    constants RAY_SERVE_COLLECT_AUTOSCALING_METRICS_ON_HANDLE
    constants RAY_SERVE_PROXY_PREFER_LOCAL_AZ_ROUTING
    router.SingletonThreadRouter _asyncio_router assign_request(1)
    router.AsyncioRouter deployment_id _metrics_manager _event_loop _request_router _node_id
    router.AsyncioRouter _prefer_local_node_routing _availability_zone _deployment_available
    router.RouterMetricsManager _deployment_config num_queued_requests wrap_request_assignment(1)
    router.RouterMetricsManager inc_num_total_requests(1) inc_num_queued_requests()
    router.RouterMetricsManager dec_num_queued_requests() inc_num_running_requests_for_replica(1)
    router.RouterMetricsManager dec_num_running_requests_for_replica(1)
    request_router.pow_2_router PowerOfTwoChoicesRequestRouter
    request_router.request_router.RequestRouter curr_replicas queue_wait_time_ms_histogram
    request_router.replica_wrapper.RunningReplica _replica_info _actor_handle
    tracing_utils is_tracing_enabled() is_span_recording() TraceContextManager(1)
    tracing_utils set_span_attributes(1) create_propagated_context()
    ray.util.tracing.tracing_helper _is_tracing_enabled()
    ray.actor.ActorHandle _actor_id
    ray._raylet.MessagePackSerializer dumps loads
    ray._private.worker global_worker
    ray._private.worker.Worker actor_id get_serialization_context()
    ray._private.serialization.SerializationContext set_in_band_serialization()
    ray._private.serialization.SerializationContext set_out_of_band_serialization()
    ray._private.serialization.SerializationContext get_and_clear_contained_object_refs()
    """,
)

# Only a replica of ray.serve.llm can import the names below, so the bridge does not check them.
# If one is lost, the agent fails to start in that replica, and its error names it.

LLM_SERVERS = Feature(
    "the agent does not start in the servers of ray.serve.llm",
    """
    ray.llm._internal.serve.core.configs.openai_api_models ChatCompletionRequest CompletionRequest
    ray.llm._internal.serve.core.configs.openai_api_models EmbeddingRequest
    ray.llm._internal.serve.core.ingress.ingress _sanitize_chat_completion_request(1)
    ray.llm._internal.serve.core.protocol RawRequestInfo(headers)
    ray.llm._internal.serve.utils.server_utils get_response_for_error(2)
    ray.llm._internal.serve.core.server.llm_server.LLMServer _llm_config _batch_output_stream(1)
    ray.llm._internal.serve.core.server.llm_server.LLMServer _get_batch_interval_ms()
    """,
    checked_by_bridge=False,
)
TOKENIZING = Feature(
    "the servers of ray.serve.llm cannot be asked to tokenize",
    "ray.llm._internal.serve.core.configs.openai_api_models TokenizeRequest",
    checked_by_bridge=False,
)
PREFILL_SERVERS = Feature(
    "the agent does not start in servers that call prefill themselves",
    "ray.llm._internal.serve.serving_patterns.prefill_decode.pd_server.PDOrchestratorMixin _get_connector_backend()",
    checked_by_bridge=False,
)
