"""A real Ray cluster with a scratch home. It asks no metadata address.

It needs a token, on the releases of Ray that have them.
"""

import contextlib
import itertools
import os
import random
import secrets
import shutil
import socket
import sys
import tempfile
import threading
from multiprocessing.connection import Connection
from pathlib import Path

import ray
from ray import cloudpickle

from tests.support import fork_server
from tests.support.process import Process, environment, eventually

# On Ray 2.44 every fork draws the same worker id, and crashes. The releases between are untried.
_CAN_FORK = tuple(map(int, ray.__version__.split(".")[:2])) >= (2, 61)

ECHO_SERVICER = "tests.apps.echo_pb2_grpc.add_EchoServicer_to_server"

# Below the range from which the kernel gives out ports, so none is taken before its owner starts.
# Each of pytest-xdist's processes has its own part, so that no two pick the same port. A run that
# goes on beside another gets another range from the Makefile.
_FIRST = int(os.environ.get("TEST_FIRST_PORT", 21000))
_PROCESS = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = range(
    _FIRST + _PROCESS, _FIRST + 9000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
)
_ports = itertools.cycle(random.sample(_PORTS, len(_PORTS)))


def free_port():
    for port in itertools.islice(_ports, len(_PORTS)):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")


@contextlib.contextmanager
def scratch_home():
    """A folder with a path that is short enough for Ray's Unix sockets."""
    with tempfile.TemporaryDirectory(prefix="gw", dir="/tmp", ignore_cleanup_errors=True) as home:
        yield Path(home)


def scratch_environment(home, **variables):
    """Variables under which Ray keeps to loopback and to the folder `home`."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    quiet = {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_raylet_start_wait_time_s": "120",
        # Workers that nobody asked for cost seconds on a small machine.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        # Ray lowers its workers' priority, so tests that run side by side would starve them.
        "RAY_worker_niceness": "0",
    }
    return environment(**quiet | variables)


class Cluster:
    """A head node. `env` reaches all of Ray's processes. Use `start_serve`, then `deploy`.

    With `fork_workers`, replicas start in a fraction of the time; see `fork_server`. They share
    memory then, so a benchmark must not use it.
    """

    def __init__(
        self, env=None, host="127.0.0.1", netns=None, arguments=(), port=None, fork_workers=False
    ):
        self._fork_workers = fork_workers and _CAN_FORK
        # Short, because Ray keeps Unix sockets under it.
        self.home = Path(tempfile.mkdtemp(prefix="gw", dir="/tmp"))
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        # On a busy machine, Serve would kill a proxy that is still starting.
        patience = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}
        self.env = scratch_environment(self.home, **token | patience | (env or {}))
        self.host, self.netns = host, netns
        self.address = f"{host}:{port or free_port()}"
        self.proxy_port, self.proxy_grpc_port = free_port(), free_port()
        self.proxy_url = f"http://{host}:{self.proxy_port}"
        self.proxy_grpc = f"{host}:{self.proxy_grpc_port}"
        self.nodes = []
        self._lock = threading.Lock()
        port = self.address.rpartition(":")[2]
        head = ["--head", f"--port={port}", "--include-dashboard=false", "--no-monitor", *arguments]
        try:
            self.head = self._start_node(head, host, netns)
        except BaseException:
            shutil.rmtree(self.home, ignore_errors=True)
            raise
        self._start_driver()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def add_node(self, host="127.0.0.1", netns=None, arguments=(), env=None):
        return self._start_node([f"--address={self.address}", *arguments], host, netns, env)

    def call(self, function, *arguments, timeout=240):
        """Run `function` in a driver of this cluster, and return its result."""
        with self._lock:
            self._connection.send_bytes(cloudpickle.dumps((function, arguments)))
            if not self._connection.poll(timeout):
                raise TimeoutError(f"the driver does not answer:\n{self._driver.log[-4000:]}")
            result, error = cloudpickle.loads(self._connection.recv_bytes())
        if error:
            raise RuntimeError(error)
        return result

    def start_serve(self, proxy_location="HeadOnly", servicers=(ECHO_SERVICER,), **http_options):
        http = {"host": self.host, "port": self.proxy_port, **http_options}
        grpc = {"port": self.proxy_grpc_port, "grpc_servicer_functions": list(servicers)}
        self.call(_start_serve, proxy_location, http, grpc)
        return self

    def deploy(self, routes=None, wait=True, **builders):
        """`deploy(name=lambda: Model.bind())` serves it at `routes[name]`, or else at /name."""
        self.call(_deploy, builders, routes or {}, wait)

    def delete(self, *names):
        self.call(_delete, names)

    def replicas(self, app, state="RUNNING"):
        """The application's replicas, as dicts with `replica_id`, `pid`, `node_ip` and more."""
        return self.call(_replicas, app, state)

    def in_replica(self, replica, function, *arguments):
        """Run `function(actor, *arguments)` inside one of `replicas()`."""
        return self.call(_in_actor, replica["actor_name"], function, arguments)

    def in_controller(self, function, *arguments):
        return self.call(_in_actor, "SERVE_CONTROLLER_ACTOR", function, arguments)

    def wait_for_replicas(self, app, count):
        """Until that many run, and none is starting or stopping."""

        def settled():
            states = [replica["state"] for replica in self.replicas(app, None)]
            assert states == ["RUNNING"] * count
            return True

        eventually(settled, 120, 0.25)

    def demand(self, app, deployment):
        """The requests that Serve's autoscaler believes to be queued or running."""
        return self.in_controller(_demand, app, deployment)

    def stop(self):
        self._connection.close()
        for process in (self._driver, *reversed(self.nodes)):
            process.stop()
        shutil.rmtree(self.home, ignore_errors=True)

    def _start_node(self, arguments, host, netns, env=None, attempts=3):
        command = [
            *(sys.executable, "-m", "tests.support.ray_command", "start", "--block"),
            *(f"--node-ip-address={host}", "--num-cpus=16", "--object-store-memory=200000000"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *arguments,
        ]
        log = self.home / f"node-{len(self.nodes)}.log"
        log.unlink(missing_ok=True)
        variables = self.env | (env or {})
        if self._fork_workers:
            variables[fork_server.SOCKET_VARIABLE] = str(self.home / secrets.token_hex(4))
        node = Process(command, log, variables, netns)
        try:
            node.wait_for(lambda: "Ray runtime started" in node.log)
        except RuntimeError:
            # On a busy machine, Ray gives up on its own agents after 15 s.
            if attempts == 1:
                raise
            return self._start_node(arguments, host, netns, env, attempts - 1)
        self.nodes.append(node)
        return node

    def _start_driver(self):
        ours, theirs = socket.socketpair()
        with theirs:
            self._driver = Process(
                [sys.executable, "-m", "tests.support.driver", self.address, theirs.fileno()],
                self.home / "driver.log",
                self.env,
                self.netns,
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(ours.detach())


def _start_serve(proxy_location, http, grpc):
    from ray import serve

    serve.start(proxy_location=proxy_location, http_options=http, grpc_options=grpc)


def _deploy(builders, routes, wait):
    from ray import serve

    targets = [
        serve.RunTarget(build(), name, routes.get(name, f"/{name}"))
        for name, build in builders.items()
    ]
    serve.run_many(
        targets, wait_for_ingress_deployment_creation=wait, wait_for_applications_running=wait
    )


def _delete(names):
    from ray.serve.context import _get_global_client

    _get_global_client().delete_apps(list(names), blocking=True)


def _in_actor(name, function, arguments):
    import ray

    actor = ray.get_actor(name, "serve")  # An older Ray's methods do not keep their actor alive.
    return ray.get(actor.__ray_call__.remote(function, *arguments))


def _demand(controller, app, deployment):
    from ray.serve._private.common import DeploymentID

    manager = controller.autoscaling_state_manager
    total = getattr(manager, "get_total_num_requests_for_deployment", None)
    return (total or manager.get_total_num_requests)(DeploymentID(deployment, app))


def _replicas(app, state):
    from ray.serve.context import _get_global_client

    details = _get_global_client().get_serve_details()["applications"].get(app, {})
    return [
        {**replica, "deployment": name}
        for name, deployment in details.get("deployments", {}).items()
        for replica in deployment["replicas"]
        if state in (None, replica["state"])
    ]
