import pytest

from gateway.control.records import AppRecord
from gateway.proxy.table import Table, Templates
from gateway.routing.replica import RoutingContext


@pytest.fixture
def table():
    return Table(RoutingContext(float, float))


def route(table, name, prefix):
    table.apply([("app", name, prefix and AppRecord(prefix, "Model"))])


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/m", "m"),
        ("/m/", "m"),
        ("/model", "root"),
        ("/m/x/y/z", "deep"),
        ("/m/x", "deep"),
        ("/m/x/", "deep"),
        ("/m/xy", "m"),
        ("/m/xy/z", "m"),
        ("//m", "root"),
        ("/m" + "/" * 10_000, "m"),
        ("*", None),
        ("", None),
    ],
    ids=lambda value: str(value)[:12],
)
def test_the_longest_prefix_wins_on_a_segment_boundary(table, path, expected):
    for name, prefix in (("root", "/"), ("m", "/m"), ("deep", "/m/x")):
        route(table, name, prefix)
    assert getattr(table.match(path), "name", None) == expected


def test_a_prefix_that_changes_hands_stays_with_its_new_owner(table):
    route(table, "old", "/m")
    route(table, "new", "/m")
    route(table, "old", None)
    assert table.match("/m").name == "new"


def test_templates_name_paths():
    templates = Templates([(["GET"], "/a/{n:int}"), (None, "/a/{rest:path}"), (["GET"], "/a/1")])
    names = [templates.match("GET", path) for path in ("/a/1", "/a/2", "/a/b/c", "/b")]
    assert names == ["/a/1", "/a/{n:int}", "/a/{rest:path}", None]
