import contextlib
import json
import os
import shutil
import signal

import yaml

from tests.e2e.policy.keys import bearer, key
from tests.support.callers import PROTOCOLS, Caller, call
from tests.support.load import Load
from tests.support.process import eventually


def admitting(name):
    return yaml.safe_dump({"keys": [key("steady"), key(name)]})


def admits(gateway, name):
    return call(gateway, "http", "probe", bearer(name)).status == 200


def publish(folder, version, text):
    """As the kubelet updates a ConfigMap's volume."""
    old = (folder / "..data").resolve()
    (folder / version).mkdir()
    (folder / version / "gateway.yaml").write_text(text)
    (folder / "..data_tmp").symlink_to(version)
    os.replace(folder / "..data_tmp", folder / "..data")
    shutil.rmtree(old, ignore_errors=True)


def test_every_kind_of_reload_drops_nothing(start_gateway, tmp_path):
    path = tmp_path / "gateway.yaml"
    publish(tmp_path, "..v1", admitting("first"))
    path.symlink_to("..data/gateway.yaml")
    gateway = start_gateway(config=path)

    def rename_over():
        (tmp_path / "draft").write_text(admitting("renamed"))
        os.replace(tmp_path / "draft", path)

    changes = {
        "swapped": lambda: publish(tmp_path, "..v2", admitting("swapped")),
        "in-place": lambda: path.write_text(admitting("in-place")),
        "renamed": rename_over,
    }
    with contextlib.ExitStack() as stack:
        load = stack.enter_context(Load(f"{gateway.url}/probe", headers=bearer("steady")))
        callers = [stack.enter_context(Caller(gateway, protocol)) for protocol in PROTOCOLS]
        previous = "first"
        for name, change in changes.items():
            assert [c.call("outer", bearer("steady")).status for c in callers] == [200] * 3
            change()
            gateway.wait_for(lambda name=name: admits(gateway, name))
            assert not admits(gateway, previous)
            previous = name
        for _ in range(5):
            reloads = gateway.log.count("Reloaded")
            gateway.send_signal(signal.SIGHUP)
            gateway.wait_for(lambda reloads=reloads: gateway.log.count("Reloaded") > reloads)
            load.wait_for_more(8)
        assert [c.call("outer", bearer("steady")).status for c in callers] == [200] * 3
    assert load.failures == []


def test_a_bad_file_is_refused_whole(door, configure, http):
    def status():
        return http.get(f"{door.admin_url}/status").text

    configure([key("old")])
    good_start = f"keys:\n  - name: new\n    sha256: {key('new')['sha256']}\n"
    for text, problem in (
        (
            good_start + "    priorty: low\n",
            ":4: keys[0].priorty: is not a known name; did you mean priority?",
        ),
        (
            good_start + "limits: {max_grpc_message: 1MB}\n",
            "limits.max_grpc_message needs a restart",
        ),
        ("{}", "removing the last key needs a restart"),
        ("", "the file is empty"),
        (good_start + 'tls: {cert: "a\\0b", key: b}\n', "tls.cert: has an escaped NUL"),
        (good_start + 'apps: {"\\ud83d": {}}\n', "has half of an escaped character"),
        (None, "No such file"),
    ):
        door.config.unlink() if text is None else door.config.write_text(text)
        door.send_signal(signal.SIGHUP)
        eventually(lambda problem=problem: problem in door.log and problem in status())
        assert admits(door, "old")
        assert not admits(door, "new")
    configure([key("new")])
    assert "was refused" not in status()


def test_an_escaped_emoji_in_a_name_reaches_the_status(door, configure, http):
    configure()
    # JSON writes it as two escapes.
    door.config.write_text(json.dumps({"keys": [key("a")], "apps": {"new-\U0001f680": {}}}))
    door.send_signal(signal.SIGHUP)
    eventually(lambda: "new-\U0001f680" in str(http.get(f"{door.admin_url}/status").json()))
