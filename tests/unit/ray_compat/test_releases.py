"""The range of Ray that the package, its tests and its messages name, and older shapes of data."""

from types import SimpleNamespace

import pydantic
import pytest

from gateway.base.errors import UserError
from gateway.bridge.main import check_version
from gateway.ray_compat import version
from gateway.ray_compat.driver import long_poll
from gateway.ray_compat.driver.deploy import ServeConfig

pytestmark = pytest.mark.smoke


def configuration(**fields):
    usual = {"autoscaling_config": None, "num_replicas": 1, "max_queued_requests": -1}
    return long_poll._config(SimpleNamespace(**usual, **fields))


def test_a_custom_router_is_seen_wherever_a_release_names_it():
    named = {"request_router_class": "mine.Router"}
    for fields in (named, {"request_router_config": SimpleNamespace(**named)}):
        config = configuration(**fields)
        assert (config.router, config.balance) == ("mine.Router", None)


def test_a_release_without_routers_balances_by_load():
    assert configuration().balance == "least-load"


def test_a_router_under_an_unknown_name_is_never_taken_for_none():
    with pytest.raises(AttributeError):
        configuration(replica_router="mine.Router")


def test_a_wrong_serve_file_raises_the_same_error_on_every_release():
    with pytest.raises(pydantic.ValidationError) as raised:
        ServeConfig({"applications": [{"name": "{a}"}]})
    first = raised.value.errors()[0]
    assert first["loc"] == ("applications", 0, "import_path")
    assert "required" in first["msg"]


def test_only_a_ray_before_the_oldest_is_refused():
    check_version("2.44.1")
    with pytest.raises(UserError, match=r"Ray 2\.43\.0 is too old"):
        check_version("2.43.0")


def test_protobuf_7_is_named_as_the_cause_on_a_ray_that_it_breaks(monkeypatch):
    monkeypatch.setattr(version, "FieldDescriptor", SimpleNamespace(is_repeated=None))
    if version.release_of(version.installed()) >= (2, 58):
        check_version(version.installed())
    else:
        with pytest.raises(UserError, match="'protobuf<7'"):
            check_version(version.installed())
