import pytest

from tests.support.callers import call

HOST = {"host": "API.example.com:8443"}


def mount(answer):
    return [answer.seen[fact] for fact in ("app", "root_path", "path", "raw_path")]


@pytest.mark.parametrize("path", ["/", "/a%2Fb", "/outer/inner/page"])
def test_every_path_under_a_host_is_its_applications(door, configure, path):
    configure(apps={"outer": {"hosts": ["api.example.com"]}})
    answer = call(door, "http", "", HOST, path=path)
    assert mount(answer) == ["outer", "", path.replace("%2F", "/"), path]
    assert mount(call(door, "http", "outer")) == ["outer", "/outer", "/outer/page", "/outer/page"]


def test_a_split_keeps_the_hosts_paths(door, configure):
    configure(apps={"outer": {"hosts": ["api.example.com"], "split": {"inner": 100}}})
    assert mount(call(door, "http", "", HOST, path="/page")) == ["inner", "", "/page", "/page"]


def test_the_host_of_a_missing_application_serves_no_other(door, configure, http):
    configure(apps={"missing": {"hosts": ["api.example.com"]}})
    assert call(door, "http", "outer", HOST).status == 404
    assert http.get(f"{door.url}/-/healthz", headers=HOST).status_code == 200
