from tests.unit.python import run_python


def test_a_worker_loads_no_library_that_only_the_admin_port_or_tracing_needs():
    code = "import sys, gateway.worker.main; print(*sys.modules)"
    loaded = set(run_python(code).stdout.split())
    assert "gateway.telemetry.recorder" in loaded
    assert not loaded & {"aiohttp", "prometheus_client", "opentelemetry"}
