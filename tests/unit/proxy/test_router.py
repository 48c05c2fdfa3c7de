"""The router remembers paths, and nobody can tell."""

from gateway.base.request import GRPC
from gateway.control.messages import ConfigUpdate
from gateway.control.records import AppRecord
from gateway.proxy.router import LONGEST_KNOWN_PATH, MAX_KNOWN_PATHS
from tests.unit.agent.replica import on_a_loop
from tests.unit.rig import ADMITTED, Plane, key, verdict


def matched(plane, path, host=b"any"):
    client = plane.open(path, headers=[(b"host", host)])
    client.stream.on_client_gone()
    return client.request.info.app, client.request.path


@on_a_loop
async def test_a_known_path_follows_the_table():
    plane = Plane()
    assert [matched(plane, "/app/%61") for _ in range(2)] == [("app", "/app/a")] * 2
    plane.change([("app", "deep", AppRecord("/app/a", "Model"))])
    assert matched(plane, "/app/%61") == ("deep", "/app/a")
    plane.change([("app", "deep", None), ("app", "app", None)])
    assert matched(plane, "/app/%61") == ("", "/app/a")


@on_a_loop
async def test_a_known_path_gets_the_guards_of_a_new_configuration():
    plane = Plane()
    assert verdict(plane) == ADMITTED
    plane.tell(ConfigUpdate({"keys": [key("a")]}, {"a": 0}))
    assert verdict(plane) == 401


@on_a_loop
async def test_a_path_under_a_host_is_not_the_same_path_elsewhere():
    plane = Plane({"apps": {"other": {"hosts": ["other.example"]}}}, apps=("app", "other"))
    for _ in range(2):
        assert matched(plane, "/app", b"other.example") == ("other", "/other/app")
        assert matched(plane, "/app") == ("app", "/app")


@on_a_loop
async def test_clients_cannot_make_it_remember_much():
    plane = Plane()
    known = plane.router._known_paths
    assert matched(plane, "/app/" + "a" * LONGEST_KNOWN_PATH)[0] == "app"
    assert not known
    for number in range(MAX_KNOWN_PATHS + 1):
        assert matched(plane, f"/app/{number}")[0] == "app"
        assert len(known) <= MAX_KNOWN_PATHS


def having(name, *methods):
    return ("app", name, AppRecord(f"/{name}", "Model", grpc_methods=methods))


def called(plane, method, headers=()):
    client = plane.open(method, method, headers, GRPC)
    client.stream.on_client_gone()
    return client.failure.message if client.failure else client.request.info.app


@on_a_loop
async def test_a_grpc_call_without_a_name_goes_to_the_one_application_with_its_method():
    plane = Plane(apps=("a", "b"))
    plane.change([having("a", "/s/One", "/s/Both"), having("b", "/s/Both")])
    assert called(plane, "/s/One") == "a"
    assert "More than one application may have the method /s/Both." in called(plane, "/s/Both")
    assert "No application has the method /s/None." in called(plane, "/s/None")
    assert called(plane, "/s/One", [(b"application", b"b")]) == "b"
    assert "'c' not found" in called(plane, "/s/One", [(b"application", b"c")])
    plane.change([having("a"), having("b", "/s/One")])
    assert called(plane, "/s/One") == "b"


@on_a_loop
async def test_an_application_that_has_never_run_gets_the_methods_that_no_other_has():
    plane = Plane(apps=("a", "asleep"))
    plane.change([having("a", "/s/One")])
    assert [called(plane, "/s/One"), called(plane, "/s/Other")] == ["a", "asleep"]


@on_a_loop
async def test_a_canary_does_not_make_a_method_ambiguous():
    plane = Plane({"apps": {"a": {"split": {"canary": 100}}}}, apps=("a", "canary"))
    plane.change([having("a", "/s/One"), having("canary", "/s/One")])
    assert called(plane, "/s/One") == "canary"
