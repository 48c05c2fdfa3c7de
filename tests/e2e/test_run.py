"""`gateway run` in the place of `serve run`. Starting Serve is dear, so a test shows a lot."""

import contextlib
import signal

import grpc
import psutil
import pytest
import yaml

from gateway.ray_compat import version
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.e2e.test_quick_start import ports_beyond_loopback
from tests.support.callers import bearer, key
from tests.support.cluster import ECHO_SERVICER, Cluster, free_port, scratch_home
from tests.support.gateways import Gateway, status_of
from tests.support.haproxy import HaproxyMode
from tests.support.process import eventually

pytestmark = [pytest.mark.ci, pytest.mark.smoke, pytest.mark.timeout(500)]

MODEL = """
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0}, graceful_shutdown_wait_loop_s=0.1)
class Model:
    def __init__(self):
        import words  # Only replicas import it, from their copy of the working directory.

        self.word = words.WORD

    def __call__(self):
        return self.word

    def Unary(self, note):
        return note

app = Model.bind()
"""
STARTS_SERVE = """
import ray
from ray import serve

ray.init(include_dashboard=False, num_cpus=2)
serve.start(
    http_options={"host": "0.0.0.0", "port": %d},
    grpc_options={"grpc_servicer_functions": [%r], "port": %d},
)
"""
BLOCKS = """
serve.start(http_options={"port": %d})
serve.run(app, name="shop", blocking=True)
"""


def echo(address, headers=()):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            metadata = list(dict(headers).items())
            return EchoStub(channel).Unary(Note(text="back"), metadata=metadata, timeout=30).text
        except grpc.RpcError as error:
            return error.code()


def exposed(processes):
    """Each port beyond loopback, with the name of its process."""
    return {port: p.cmdline()[0] for p in processes for port in ports_beyond_loopback(p)}


@pytest.mark.parametrize("mode", ["default", "haproxy"])
def test_no_port_goes_round_the_guards_where_the_gateway_starts_serve(mode, http):
    if mode == "haproxy" and version.release_of(version.installed()) < (2, 61):
        pytest.skip("needs the HAProxy that Ray 2.61 installs")
    with contextlib.ExitStack() as stack:
        env = HaproxyMode(stack).env if mode == "haproxy" else {}
        cluster = stack.enter_context(Cluster(env))
        folder, port, grpc_port = cluster.home / "src", free_port(), free_port()
        folder.mkdir()
        (folder / "model.py").write_text(MODEL)
        (folder / "words.py").write_text("WORD = 'one'")
        document = {
            "http_options": {"port": port},
            "grpc_options": {"port": grpc_port, "grpc_servicer_functions": [ECHO_SERVICER]},
            "applications": [{"name": "shop", "import_path": "model:app"}],
        }
        # `serve run` takes a file of any name.
        (folder / "serve.conf").write_text(yaml.safe_dump(document))
        fallback = {"apps": {"shop": {"via": "proxy"}}}

        def run(*arguments):
            arguments += ("--working-dir", ".")
            options = {"cluster": cluster, "config": fallback, "cwd": folder}
            return stack.enter_context(Gateway(cluster.home, *arguments, **options))

        gateway = run("serve.conf")
        gateway.wait_for(lambda: status_of(f"http://127.0.0.1:{port}") == 200, 240)
        gateway.write_config(fallback | {"keys": [key("a")]})
        gateway.wait_for_route("/", 401)
        for address in (gateway.grpc, f"127.0.0.1:{grpc_port}"):
            assert echo(address, {"x-gateway-key-name": "a"}) == grpc.StatusCode.UNAUTHENTICATED
            eventually(lambda: echo(address, bearer("a")) == "back")  # noqa: B023

        (replica,) = cluster.replicas("shop")
        found = exposed(cluster.head.descendants())
        for name in ("METRICS", "STATS"):  # HAProxy's own pages, which reach no application
            found.pop(int(env.get(f"RAY_SERVE_HAPROXY_{name}_PORT", 0)), None)
        # Other nodes of a cluster need the replica's port for handle calls.
        found.pop(cluster.in_replica(replica, internal_port), None)
        assert found == {}

        assert "still listens on" not in gateway.log

        if mode == "default":
            gateway.stop(signal.SIGINT)
            # Serve's proxy is still out of the way, so the next gateway takes the address again.
            (folder / "script.py").write_text(MODEL + BLOCKS % port)
            gateway = run("script:app", "--name", "shop")
            gateway.wait_for(lambda: status_of(f"http://127.0.0.1:{port}") == 200, 240)


def internal_port(actor):
    return getattr(actor._replica_impl, "_internal_grpc_port", None)


def test_a_module_that_starts_serve_is_reloaded_until_it_works(http):
    def save(name, source, expected_line):
        before = gateway.log.count(expected_line)
        (folder / name).write_text(source)
        gateway.wait_for(lambda: gateway.log.count(expected_line) > before, 240)

    port, grpc_port = free_port(), free_port()
    module = STARTS_SERVE % (port, ECHO_SERVICER, grpc_port) + MODEL
    with scratch_home() as home:
        folder = home / "src"
        folder.mkdir()
        (folder / "my-model.py").write_text("app = (")
        (folder / "words.py").write_text("raise OSError('no weights')")
        arguments = ["my-model:app", "-a", "local", "--blocking", "--reload", "--working-dir", "."]
        env = {"RAY_SERVE_MAX_DEPLOYMENT_CONSTRUCTOR_RETRY_COUNT": "1"}
        env["MAX_DEPLOYMENT_CONSTRUCTOR_RETRY_COUNT"] = "1"  # its name in older releases
        with Gateway(home, *arguments, cwd=folder, port=port, env=env) as gateway:
            gateway.wait_for(lambda: "Waiting for a change" in gateway.log)
            assert "SyntaxError" in gateway.log
            save("my-model.py", module, "failed to deploy")
            gateway.wait_for(lambda: "no weights" in gateway.log)

            save("words.py", "WORD = 'one'", "Reloaded")
            # The module's host covers this address, and the gateway's own --host does not.
            url = f"http://127.0.0.2:{port}"
            gateway.wait_for(lambda: status_of(url) == 200)
            answer = http.get(url)
            assert (answer.text, answer.headers["server"]) == ("one", "serve-gateway")
            assert echo(f"127.0.0.2:{grpc_port}") == "back"
            assert "this machine only" not in gateway.wait_for(lambda: banner(gateway))
            assert exposed([psutil.Process(gateway.pid), *gateway.descendants()]).keys() == {
                port,
                grpc_port,
            }

            # The old version has its own copy of the module that this breaks.
            save("words.py", "raise OSError('gone')", "The old version keeps serving")
            eventually(lambda: http.get(url).text == "one")


def banner(gateway):
    return gateway.log.partition("HTTP    ")[2]
