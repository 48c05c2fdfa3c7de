"""Real files, written as editors, scripts and dying programs write them."""

import asyncio
import errno
import fcntl
import hashlib
import os
import subprocess
import threading
from pathlib import Path

import pytest
import yaml

from gateway.base.errors import UserError
from gateway.config import changes, files, watch
from gateway.config.schema import Config
from gateway.config.watch import ConfigWatch
from gateway.control.records import AppRecord, Snapshot
from gateway.supervisor import config_warnings
from gateway.supervisor.control_plane import CertificateStore
from tests.support.authority import Authority

HEAD = "apps:\n  shop:\n    timeout: 30\n"
GUARD = "    forward_auth: {url: 'http://127.0.0.1:1'}\n"
CHANGED_HEAD = HEAD.replace("30", "45")
RULE = "from gateway.plugin import Plugin\nclass Rule(Plugin):\n  def on_request(self, r): ...\n"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_STALL_SECONDS", 0)
    monkeypatch.setattr(watch, "_QUIET_SECONDS", 0)
    return tmp_path / "gateway.yaml"


@pytest.fixture(params=["ours", "another user's"])
def either_owner(request, monkeypatch):
    """The kernel refuses a lease on another user's file, and only root could make such a file."""
    real = fcntl.fcntl

    def without_leases(descriptor, command, *rest):
        if command == fcntl.F_SETLEASE:
            raise OSError(errno.EACCES, "Permission denied")
        return real(descriptor, command, *rest)

    if request.param != "ours":
        monkeypatch.setattr(fcntl, "fcntl", without_leases)


def key(name, **options):
    return {"name": name, "sha256": hashlib.sha256(name.encode()).hexdigest(), **options}


def save(path, content):
    draft = path.with_suffix(".new")
    draft.write_text(content if isinstance(content, str) else yaml.safe_dump(content))
    os.replace(draft, path)


def start(path, content):
    save(path, content)
    return ConfigWatch(str(path))


def polled(config, sighup=False):
    async def poll():
        for _ in range(3):
            await config.poll(sighup)

    asyncio.run(poll())
    return config.config


def names(config):
    return [key.name for key in config.keys]


@pytest.mark.parametrize("sighup", [False, True])
@pytest.mark.parametrize("made_anew", [False, True])
def test_a_file_that_is_being_written_is_not_applied(path, either_owner, made_anew, sighup):
    config = start(path, HEAD + GUARD)
    if made_anew:
        path.unlink()
    with path.open("w") as file:
        print(CHANGED_HEAD, end="", file=file, flush=True)
        assert polled(config, sighup).app("shop").timeout == 30
        assert "still has it open" in config.pending()["unfinished"]
        file.write(GUARD)
    shop = polled(config).app("shop")
    assert (shop.timeout, bool(shop.forward_auth), config.pending()) == (45, True, {})


def test_a_writer_under_another_name_is_seen(path, either_owner, tmp_path_factory):
    """A hard link stands for the host's side of a bind mount."""
    config = start(path, HEAD + GUARD)
    os.link(path, outside := tmp_path_factory.mktemp("host") / "other.yaml")
    with outside.open("w") as file:
        print(HEAD, end="", file=file, flush=True)
        assert polled(config, sighup=True).app("shop").forward_auth


def test_a_start_waits_for_the_writer(path, monkeypatch):
    with path.open("w") as file:
        print(HEAD, end="", file=file, flush=True)
        with monkeypatch.context() as patch, pytest.raises(UserError, match="still writing it"):
            patch.setattr(watch, "_START_SECONDS", 0)
            ConfigWatch(str(path))
        threading.Timer(0.1, lambda: (file.write(GUARD), file.close())).start()
        assert ConfigWatch(str(path)).config.app("shop").forward_auth


def test_what_a_killed_writer_leaves_opens_nothing(path, either_owner):
    config = start(path, HEAD + GUARD)
    script = 'exec >"$0"; printf %s "$1"; echo written >&2; exec sleep 60'
    command = ["sh", "-c", script, path, CHANGED_HEAD]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as shell:
        shell.stderr.readline()
        polled(config)
        shell.kill()
    assert polled(config, sighup=True).app("shop").forward_auth
    assert "if it is complete, save it again" in config.pending()["unfinished"]
    path.touch()
    assert polled(config).app("shop").forward_auth is None
    assert config.loosened == ["forward_auth of the application shop"]


def test_a_copy_that_ends_in_mid_line_opens_nothing(path):
    config = start(path, HEAD + GUARD)
    save(path, HEAD + GUARD[:2])
    assert polled(config, sighup=True).app("shop").forward_auth
    assert list(config.pending()) == ["unfinished"]
    save(path, HEAD.rstrip())
    assert polled(config).app("shop").forward_auth is None


def test_a_file_written_in_steps_opens_nothing_in_between(path, monkeypatch):
    config = start(path, HEAD + GUARD)
    monkeypatch.setattr(watch, "_QUIET_SECONDS", 60)
    path.write_text(CHANGED_HEAD)
    assert polled(config).app("shop").forward_auth
    with path.open("a") as file:
        file.write(GUARD)
    assert polled(config).app("shop").timeout == 45
    # A file that is renamed into place is complete.
    save(path, HEAD)
    assert polled(config).app("shop").forward_auth is None


@pytest.mark.parametrize("content", [None, "", "apps:\n", "keys: [", "a: 1\na: 2", "other: file"])
def test_a_lost_or_foreign_file_changes_nothing(path, content):
    config = start(path, {"keys": [key("a")]})
    path.unlink() if content is None else path.write_text(content)
    assert names(polled(config)) == ["a"]
    assert list(config.pending()) == ["refused"]
    save(path, {"keys": [key("a")]})
    polled(config)
    assert config.pending() == {}


@pytest.mark.parametrize(
    "broken",
    [
        {"keys": [key("stays"), key("new"), {"name": "short", "sha256": "abc"}]},
        {"keys": [{"nmae": "stays", "sha": key("stays")["sha256"]}, key("new")]},
        {"limts": {}},
        {"apps": {"shop": {"filters": [{"use": "gone:Rule"}]}}},
        {"tls": {"cert": "gone", "key": "gone"}},
        {"jwt": [{"issuer": "other", "audience": "a", "jwks": "gone.json"}]},
    ],
)
def test_a_refused_file_still_revokes_and_grants_nothing(path, broken):
    issuer = {"issuer": "https://id.example", "audience": "a"}
    config = start(path, {"keys": [key("stays"), key("goes")], "jwt": [issuer]})
    save(path, {"keys": [key("stays"), key("new")]} | broken)
    assert (names(polled(config)), config.config.jwt) == (["stays"], [])
    assert list(config.pending()) == ["refused"]


@pytest.mark.parametrize(
    "content",
    [
        {},
        {"keys": [{"name": "last", "secret_env": "NOT_SET_ANYWHERE"}]},
        {"apps": {"shop": {"auth": "required"}}},
    ],
)
def test_the_last_key_ends_and_a_credential_is_still_needed(path, content):
    config = start(path, {"keys": [key("last")]})
    save(path, content)
    assert "last" not in names(polled(config))
    assert config.config.has_callers
    assert config.pending()


STAYS = yaml.safe_dump({"keys": [key("stays")]})


@pytest.mark.parametrize(
    ("content", "left"),
    [
        ("keys:\n", []),
        ("keys:\n#  - name: goes\n", []),
        ({"keys": [key("new", priorty="high")]}, []),
        (STAYS + "apps:\n", ["stays"]),
        (STAYS + HEAD + HEAD, ["stays"]),
        (STAYS + yaml.safe_dump({"keys": [key("goes")]}), ["stays", "goes"]),
    ],
    ids=["emptied", "commented out", "all replaced", "no value", "repeated", "keys in two lists"],
)
def test_a_slip_of_the_hand_keeps_no_removed_key_alive(path, content, left):
    config = start(path, {"keys": [key("stays"), key("goes")]})
    save(path, content)
    assert names(polled(config)) == (left or ["(none)"])
    assert list(config.pending()) == ["refused"]


def test_the_rest_applies_while_something_waits_for_a_restart(path):
    cert, private = Authority(path.parent).issue("server")
    config = start(path, {"keys": [key("goes")]})
    save(
        path,
        {
            "keys": [key("new"), {"name": "later", "secret_env": "NOT_SET_ANYWHERE"}],
            "tls": {"cert": cert, "key": private},
            "limits": {"grpc_connection_age": 1, "keep_alive": 7},
        },
    )
    now = polled(config)
    assert (names(now), now.tls) == (["new"], None)
    assert (now.limits.grpc_connection_age, now.limits.keep_alive) == (300, 7)
    config.serves_grpc = True
    assert config.pending()["restart"].endswith(
        ": the unset variable of the key later, turning tls on, limits.grpc_connection_age, "
        "limits.keep_alive for gRPC."
    )


def test_a_guard_stays_until_the_client_certificates_that_replace_it_are_in_force(path):
    authority = Authority(path.parent)
    tls = dict(zip(("cert", "key"), authority.issue("server"), strict=True))
    config = start(path, {"keys": [key("a")], "tls": tls})
    mutual = tls | {"client_ca": str(authority.ca)}
    save(path, {"keys": [key("a")], "tls": mutual, "apps": {"*": {"auth": "none"}}})
    assert polled(config).app("shop").auth is None
    assert "tls.client_ca needs a restart" in config.pending()["refused"]


def test_files_that_broke_since_the_start_hold_nothing_up(path):
    cert, private = Authority(path.parent).issue("server")
    (rules := path.with_name("watched_rules.py")).write_text(RULE)
    rest = {
        "tls": {"cert": cert, "key": private},
        "apps": {"shop": {"filters": [{"use": "watched_rules:Rule"}]}},
    }
    config = start(path, {"keys": [key("goes")], **rest})
    rules.write_text("half of a module (")
    os.unlink(cert)
    save(path, {"keys": [key("new")], **rest})
    assert (names(polled(config)), config.pending()) == (["new"], {})


@pytest.mark.parametrize("name", ["cert", "key", "client_ca"])
def test_the_old_certificate_stays_while_a_file_is_unfinished_or_lost(tmp_path, name):
    authority = Authority(tmp_path)
    tls = dict(zip(("cert", "key"), authority.issue("server"), strict=True))
    tls["client_ca"] = str(authority.ca)
    config, store, file = Config(tls=tls), CertificateStore(), Path(tls[name])
    store.reload(config, None)
    old, renewed = store.current, file.read_bytes() + b"\n"

    def problem():
        store.reload(config, None)
        assert store.current == old
        return store.problem

    with file.open("wb") as writer:
        writer.write(renewed)
        writer.flush()
        assert "still writing it" in problem()
    file.write_bytes(b"")
    assert problem()
    file.unlink()
    assert "No such file" in problem()
    file.write_bytes(renewed)
    store.reload(config, None)
    assert (getattr(store.current, name), store.problem) == (renewed, None)


def test_a_writer_that_arrives_during_a_lease_does_not_end_the_reader(path, monkeypatch):
    real = fcntl.fcntl

    def with_a_writer(descriptor, command, argument):
        if (command, argument) == (fcntl.F_SETLEASE, fcntl.F_UNLCK):
            with pytest.raises(BlockingIOError):
                os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        return real(descriptor, command, argument)

    path.write_text(HEAD)
    monkeypatch.setattr(fcntl, "fcntl", with_a_writer)
    assert files.read_whole(str(path)) == HEAD.encode()


def shop(**settings):
    return {"apps": {"shop": settings}}


def caller(**rights):
    return {"keys": [key("a", **rights)]}


def issuer(**settings):
    return {"jwt": [{"issuer": "https://id.example", "audience": "a", **settings}]}


@pytest.mark.parametrize(
    ("tight", "loose", "guard"),
    [
        (caller(), caller() | shop(auth="none"), "auth of the application shop"),
        (shop(allow=["10.0.0.0/16"]), shop(allow=["10.0.0.0/8"]), "allow of the application shop"),
        ({"apps": {"*": {"allow": ["::1"]}}}, {}, "allow of the application *"),
        (shop(per_address={"requests_per_second": 1}), {}, "per_address of the application shop"),
        (shop(filters=[{"use": "a:B"}]), shop(), "filters of the application shop"),
        (shop(cors={"origins": []}), shop(cors={"origins": ["*"]}), "cors of the application shop"),
        (caller(apps=["a"]), caller(), "apps of the key a"),
        (caller(models=["a"]), caller(models=["a", "b"]), "models of the key a"),
        (caller(max_concurrent=1), caller(max_concurrent=2), "max_concurrent of the key a"),
        (caller(expires="2027-01-01"), caller(), "expires of the key a"),
        (issuer(require={"group": "ml"}), issuer(), "jwt of the issuer https://id.example"),
        ({"trusted_proxies": []}, {}, "trusted_proxies"),
    ],
)
def test_a_loosened_guard_is_named_and_a_tightened_one_is_not(tight, loose, guard):
    tight, loose = Config.model_validate(tight), Config.model_validate(loose)
    assert changes.loosened(tight, loose) == [guard]
    assert changes.loosened(loose, tight) == changes.loosened(tight, tight) == []


@pytest.mark.parametrize(
    ("entry", "is_meant"),
    [
        *[(name, True) for name in ("Ranker-V1", "ranker_v1", "rankerv1", "/search", "Scorer")],
        *[(name, True) for name in ("rnaker-v1", "raker-v1", "rankker-v1", "rancer-v1")],
        *[(name, False) for name in ("ranker-v2", "ranker-b1", "reranker-v1", "ranker", "scorer")],
    ],
)
def test_an_application_gets_only_the_guards_of_an_entry_that_is_meant_for_it(entry, is_meant):
    settings = {"allow": ["10.0.0.0/8"], "auth": "none", "timeout": 1}
    config = Config.model_validate({"apps": {entry: settings}})
    table = Snapshot(apps={"ranker-v1": AppRecord("/search", "Scorer")})
    misnamed = config_warnings.misnamed(config, table)
    app = config_warnings.with_guards_of(config, misnamed).app("ranker-v1")
    assert (bool(app.allow), app.auth, app.timeout) == (is_meant, None, None)


def test_emptying_the_list_in_place_revokes_at_once(path, monkeypatch):
    config = start(path, {"keys": [key("last")]})
    monkeypatch.setattr(watch, "_QUIET_SECONDS", 60)
    path.write_text("keys: []\n")
    assert (names(polled(config)), config.pending()) == (["(none)"], {})
