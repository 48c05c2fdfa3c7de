"""A Serve file's `proxy_location`, which many releases' `serve_start` takes and ignores."""

import pytest

from tests.support.cluster import Cluster, free_port

pytestmark = [pytest.mark.slow, pytest.mark.smoke]


def proxies_after_deploying(document):
    from ray import serve

    from gateway.ray_compat.driver.deploy import ServeConfig

    ServeConfig(document).submit()
    details = serve.context._get_global_client().get_serve_details()
    serve.shutdown()
    return details["proxy_location"], len(details["proxies"])


def test_each_location_is_honoured():
    with Cluster() as cluster:
        for location, proxies in (("Disabled", 0), ("EveryNode", 1), ("HeadOnly", 1)):
            ports = {name: {"port": free_port()} for name in ("http_options", "grpc_options")}
            document = {"proxy_location": location, "applications": [], **ports}
            assert cluster.call(proxies_after_deploying, document) == (location, proxies)
