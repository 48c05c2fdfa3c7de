"""Where somebody else started Serve, the warning names each port that goes round the guards."""

from gateway.config.schema import Config
from gateway.control.records import ClusterOptions, ServeProxy
from gateway.supervisor.config_warnings import guard_warnings

PROXY = ServeProxy(
    http_port=8000,
    grpc_port=9000,
    moved={"10.0.0.2": (8001, 9000)},
    open_ports=(("0.0.0.0", "8000"), ("::", "9000"), ("::", "31500-32500")),
)
GUARDED = Config.model_validate({"keys": [{"name": "a", "sha256": "ab" * 32}]})


def test_every_port_is_named():
    (warning,) = guard_warnings(GUARDED, ClusterOptions(proxy=PROXY))
    assert "0.0.0.0:8000 and [::]:9000 and [::]:31500-32500 and port 8001 of 10.0.0.2 " in warning
    assert "Without KubeRay" in warning, "A RayService with no proxy is never ready."


def test_there_is_no_warning_without_guards_or_without_ports():
    assert not list(guard_warnings(Config(), ClusterOptions(proxy=PROXY)))
    assert not list(guard_warnings(GUARDED, ClusterOptions()))


def test_ports_on_loopback_earn_no_warning():
    proxy = ServeProxy(open_ports=(("127.0.0.1", "8000"), ("127.0.0.1", "9000")))
    assert not list(guard_warnings(GUARDED, ClusterOptions(proxy=proxy)))
