"""A replica's access log reads the same, whether Serve or the agent writes it."""

import json
import logging
import re
import time
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import pytest

from tests.apps.probe import probe
from tests.support.process import eventually

# More than the agent writes at once, and no multiple of that.
REQUESTS = 45
TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}")


@pytest.fixture(scope="module")
def logs(deploy, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("plain", "text", "json")}
    options = {
        "plain": {},
        "text": {"additional_log_standard_attrs": ["name", "funcName"]},
        "json": {"encoding": "JSON"},
    }
    deploy(
        **{
            name: probe(logging_config={"logs_dir": str(folder), **options[name]})
            for name, folder in folders.items()
        }
    )
    return folders


def send(http, url, tag, count=REQUESTS):
    for number in range(count):
        http.get(f"{url}/counts", headers={"x-request-id": f"{tag}-{number}"}).raise_for_status()


def lines_of(folder, tag):
    """Oldest first, also across rotated files."""
    files = sorted(folder.glob("replica*"), key=lambda f: -int(f.name.partition(".log.")[2] or 0))
    return [line for file in files for line in file.read_text().splitlines() if f"{tag}-" in line]


def all_lines_of(folder, tag):
    eventually(lambda: len(lines_of(folder, tag)) >= REQUESTS)
    return lines_of(folder, tag)


def shape(line, tag):
    line = TIME.sub("TIME", line.replace(tag, "TAG"))
    return re.sub(r"[\d.]+ms|\d{19}", "0", line)


@pytest.mark.parametrize("app", ["plain", "text", "json"])
def test_lines_match_those_behind_serves_proxy(cluster, gateway, http, logs, tag, app):
    eventually(lambda: http.get(f"{cluster.proxy_url}/{app}/counts").status_code == 200)
    send(http, f"{cluster.proxy_url}/{app}", f"{tag}a")
    send(http, f"{gateway.url}/{app}", f"{tag}b")
    theirs, ours = (
        [shape(line, name) for line in all_lines_of(logs[app], name)]
        for name in (f"{tag}a", f"{tag}b")
    )
    if app == "json":
        theirs, ours = list(map(json.loads, theirs)), list(map(json.loads, ours))
    assert ours == theirs


@pytest.mark.parametrize("app", ["plain", "text"])
def test_a_line_has_the_time_of_its_own_request(gateway, http, logs, tag, app):
    began = []
    for number in range(REQUESTS):
        began.append(time.time())
        http.get(f"{gateway.url}/{app}/x?sleep=0.01", headers={"x-request-id": f"{tag}-{number}"})
    stamps = [TIME.search(line)[0] for line in all_lines_of(logs[app], tag)]
    logged = [datetime.strptime(stamp, "%Y-%m-%d %H:%M:%S,%f").timestamp() for stamp in stamps]
    assert all(earlier < later for earlier, later in pairwise(logged))
    assert all(start < end for start, end in zip(began, logged, strict=True))


@pytest.mark.parametrize("app", ["plain", "json"])
def test_a_users_handler_and_level_apply(cluster, gateway, http, logs, tag, tmp_path, app):
    def add_handler(_, path):
        class Own(logging.Handler):
            def emit(self, record):
                with Path(path).open("a") as file:
                    print(record.request_id, record.getMessage(), file=file)

        logging.getLogger("ray.serve").addHandler(Own())

    def set_level(_, level):
        logging.getLogger("ray.serve").setLevel(level)

    (replica,) = cluster.replicas(app)
    cluster.in_replica(replica, add_handler, tmp_path / "replica.log")
    cluster.in_replica(replica, set_level, "WARNING")
    send(http, f"{gateway.url}/{app}", f"{tag}quiet", 3)
    cluster.in_replica(replica, set_level, "INFO")
    send(http, f"{gateway.url}/{app}", tag)
    assert [line.split()[:4] for line in all_lines_of(tmp_path, tag)] == [
        [f"{tag}-{number}", "GET", f"/{app}", "200"] for number in range(REQUESTS)
    ]
    assert lines_of(tmp_path, f"{tag}quiet") == lines_of(logs[app], f"{tag}quiet") == []
    cluster.in_replica(replica, lambda _: logging.getLogger("ray.serve").handlers.pop().close())


def test_a_patched_formatter_applies(cluster, gateway, http, logs, tag):
    def stamp_with_milliseconds(_):
        formatter = logging.getLogger("ray.serve").handlers[0].formatter.request_formatter
        formatter.formatTime = lambda record, _=None: f"at={record.msecs:03.0f}"

    def undo(_):
        del logging.getLogger("ray.serve").handlers[0].formatter.request_formatter.formatTime

    (replica,) = cluster.replicas("plain")
    cluster.in_replica(replica, stamp_with_milliseconds)
    send(http, f"{gateway.url}/plain", tag)
    lines = all_lines_of(logs["plain"], tag)
    cluster.in_replica(replica, undo)
    assert all(re.match(r"INFO at=\d{3} ", line) for line in lines)


@pytest.mark.parametrize("app", ["plain", "text"])
def test_files_rotate_and_a_stop_loses_no_line(cluster, gateway, http, logs, tag, app):
    def shrink(_):
        file = logging.getLogger("ray.serve").handlers[-1].target
        file.maxBytes, file.backupCount = 2000, 50
        file.doRollover()

    (replica,) = cluster.replicas(app)
    cluster.in_replica(replica, shrink)
    send(http, f"{gateway.url}/{app}", tag)
    cluster.delete(app)
    ids = [re.search(rf"{tag}-(\d+)", line)[1] for line in lines_of(logs[app], tag)]
    assert ids == [str(number) for number in range(REQUESTS)]
    sizes = [file.stat().st_size for file in logs[app].glob("replica*")]
    assert len(sizes) > 3
    assert sum(size >= 2000 for size in sizes) <= 1  # the file from before the limit
