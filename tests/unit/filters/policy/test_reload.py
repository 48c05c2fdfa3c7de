import contextlib
import json
import os
import re
import shutil
import signal

import pytest
import yaml

from gateway.supervisor.admin.status_command import render
from tests.support.callers import PROTOCOLS, Caller, bearer, call, key
from tests.support.gateways import wait_until_gone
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
        load = stack.enter_context(Load(f"{gateway.url}/probe/page", headers=bearer("steady")))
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
    # The old key stays listed, because a removed key ends even when the file is refused.
    good_start = "keys:\n" + "".join(
        f"  - name: {name}\n    sha256: {key(name)['sha256']}\n" for name in ("old", "new")
    )
    for text, problem in (
        (
            good_start + "    priorty: low\n",
            ":6: keys[1].priorty: is not a known name; did you mean priority?",
        ),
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


def pending(gateway, http):
    metrics = http.get(f"{gateway.admin_url}/metrics").text
    return set(re.findall(r'gateway_config_pending{reason="(\w+)"} 1', metrics))


def warnings(gateway, http):
    return "\n".join(http.get(f"{gateway.admin_url}/status").json()["warnings"])


def test_a_stalled_writer_turns_no_guard_off(door, configure, http):
    configure([key("limited", apps=["inner"])])
    text = yaml.safe_dump({"keys": [key("new"), key("limited", apps=["inner"])]}, sort_keys=False)
    head, name, rest = text.partition("  apps:")
    with door.config.open("w") as file:
        print(head, end="", file=file, flush=True)
        door.send_signal(signal.SIGHUP)
        eventually(lambda: pending(door, http) == {"unfinished"})
        assert "still has it open for writing" in warnings(door, http)
        for protocol in PROTOCOLS:
            assert call(door, protocol, "outer", bearer("limited")).status == 403
        file.write(name + rest)
    door.send_signal(signal.SIGHUP)
    eventually(lambda: admits(door, "new"))
    assert pending(door, http) == set()
    assert not admits(door, "limited")


def test_a_reload_that_loosens_a_guard_says_so(door, configure, http):
    configure([key("a", apps=["inner"])], {"outer": {"allow": ["10.0.0.0/8"]}})
    configure([key("a")])
    loosened = ["allow of the application outer", "apps of the key a"]
    status = http.get(f"{door.admin_url}/status").json()
    assert status["config"] == {"pending": [], "loosened": loosened}
    assert f"The last reload loosened {', '.join(loosened)}." in render(status)
    assert f"The reload loosened {', '.join(loosened)}." in door.log


def test_a_key_ends_while_a_setting_waits_for_a_restart(door, configure, http):
    limits = {"max_grpc_message": 10}
    configure([key("stays"), key("goes")], limits=limits)
    configure([key("stays")], limits=limits)
    assert not admits(door, "goes")
    assert pending(door, http) == {"restart"}
    for text in (door.log, warnings(door, http)):
        assert "waits for a restart: limits.max_grpc_message." in text

    # A new worker gets what is in force, and not what is on disk.
    door.write_config({"keys": [key("stays"), key("goes")], "mistake": 1})
    eventually(lambda: pending(door, http) == {"restart", "refused"})
    [worker] = door.workers()
    worker.kill()
    wait_until_gone([worker])
    eventually(lambda: admits(door, "stays"))
    assert call(door, "grpc", "outer", bearer("stays")).status == 200
    assert not admits(door, "goes")
    configure()
    assert pending(door, http) == set()


def test_the_last_key_ends_and_nothing_opens(door, configure, http):
    configure([key("last")])
    door.write_config({})
    door.send_signal(signal.SIGHUP)
    eventually(lambda: not admits(door, "last"))
    assert [call(door, protocol, "outer").status for protocol in PROTOCOLS] == [401] * 3
    assert pending(door, http) == {"restart"}


@pytest.mark.parametrize("section", ["keys", "jwt"])
def test_a_gateway_that_starts_with_an_emptied_list_admits_nobody(start_gateway, http, section):
    gateway = start_gateway(config={section: [], "apps": {"inner": {"auth": "none"}}})
    assert [call(gateway, protocol, "outer").status for protocol in PROTOCOLS] == [401] * 3
    assert call(gateway, "http", "inner").status == 200
    assert "admit nobody" in warnings(gateway, http)


def test_a_misspelt_name_does_not_leave_the_application_open(door, configure, http):
    configure(apps={"outre": {"allow": ["10.0.0.0/8"]}})
    assert [call(door, protocol, "outer").status for protocol in PROTOCOLS] == [403] * 3
    assert call(door, "http", "inner").status == 200
    assert pending(door, http) == {"misnamed"}
    assert "outer gets the guards of outre" in warnings(door, http)
    configure(apps={"outre": {"allow": ["10.0.0.0/8"]}, "outer": {}})
    assert call(door, "http", "outer").status == 200


def test_an_escaped_emoji_in_a_name_reaches_the_status(door, configure, http):
    configure()
    # JSON writes it as two escapes.
    door.config.write_text(json.dumps({"keys": [key("a")], "apps": {"new-\U0001f680": {}}}))
    door.send_signal(signal.SIGHUP)
    eventually(lambda: "new-\U0001f680" in str(http.get(f"{door.admin_url}/status").json()))
