import hashlib
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml

from gateway.base.errors import UserError
from gateway.config.load import load, to_plain
from gateway.config.schema import Config
from tests.support.authority import Authority
from tests.support.gateways import COMMAND
from tests.support.process import ROOT, environment

VERSION_1 = (Path(__file__).parent / "data/gateway-v1.yaml").read_text()
GUARDS = (Path(__file__).parent / "data/guards.yaml").read_text()
MIB = 2**20
KEY = "keys:\n  - name: a\n    secret_env: TEAM_A_KEY\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM_A_KEY", "secret-a\n")
    Authority(tmp_path).issue("server")

    def read(content):
        path = tmp_path / "gateway.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path)

    return read


@pytest.fixture
def rules(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "rules.py"
    sys.modules.pop("rules", None)


def test_a_file_from_the_first_release_keeps_its_meaning(read, tmp_path):
    expected = yaml.safe_load(VERSION_1)
    del expected["keys"][0]["secret_env"]
    expected["keys"][0]["sha256"] = hashlib.sha256(b"secret-a").hexdigest()
    expected["apps"]["*"]["max_body"] = 256 * MIB
    expected["apps"]["classifier"] |= {"timeout": 30, "max_body": 10**7}
    expected["apps"]["classifier"]["cors"]["max_age"] = 3600
    expected["trusted_proxies"][1] = "::1/128"
    expected["tls"] = {name: str(tmp_path / file) for name, file in expected["tls"].items()}
    expected["limits"] |= {
        "max_header_bytes": 32768,
        "keep_alive": 120,
        "stall_timeout": 45,
        "max_queued_bytes": 64 * MIB,
        "queue_timeout": 1.5,
        "response_buffer": MIB,
        "total_response_buffer": 128 * MIB,
        "max_websocket_message": 2 * MIB,
        "max_grpc_message": 1024 * MIB,
        "grpc_connection_age": 600,
    }
    assert to_plain(read(VERSION_1)) == expected


@pytest.mark.parametrize("text", [VERSION_1, "tls: off", "{}"])
def test_workers_get_the_same_settings(read, text):
    config = read(text)
    passed_on = Config.model_validate(to_plain(config))
    assert to_plain(passed_on) == to_plain(config)
    assert passed_on.app("docs") == config.app("docs")


def test_an_application_lies_over_the_defaults(read):
    config = read(VERSION_1)
    sizes = [config.app(name).max_body for name in ("docs", "classifier", "unnamed")]
    assert sizes == [256 * MIB, 10**7, 256 * MIB]


@pytest.mark.parametrize(("name", "default"), [("timeout", "30s"), ("cors", "{origins: ['*']}")])
def test_an_application_turns_a_default_off(read, name, default):
    config = read(f"apps:\n  '*':\n    {name}: {default}\n  a:\n    {name}: off\n")
    for each in (config, Config.model_validate(to_plain(config))):
        assert getattr(each.app("a"), name) is None
        assert getattr(each.app("other"), name)


SAVED_AS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 9),
    "no final newline": str.rstrip,
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "document marker": lambda text: "---\n" + text,
    "typography in a comment": lambda text: text.replace("high", "high # \u201cours\u201d"),
    "numbers as text": lambda text: text.replace("burst: 20", 'burst: "20"'),
    "digit groups": lambda text: text.replace("60000", "60_000"),
    "boolean in capitals": lambda text: text.replace("true", "TRUE"),
    "digest in capitals": lambda text: text.replace("4bb24efc", "4BB24EFC"),
    "percent sign": lambda text: text.replace("97.5", "97.5%"),
    "merge key": lambda text: text.replace("auth: none", "<<: {auth: none, via: link}"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them_read_the_same(read, form):
    saved = SAVED_AS[form](VERSION_1)
    assert saved != VERSION_1
    assert read(saved) == read(VERSION_1)


@pytest.mark.parametrize(
    ("name", "spellings", "value"),
    [
        ("timeout", ["30", "30s", "30 s", "30.0", "30000ms", "0.5m", "30 seconds"], 30),
        ("max_body", ["10MB", "10 mb", "10000kB", "10000000", "0.01GB"], 10**7),
        ("max_body", ["10MiB", "10 MiB", "10Mi", "10240KiB"], 10 * MIB),
    ],
)
def test_quantities(read, name, spellings, value):
    for spelling in spellings:
        assert getattr(read(f"apps:\n  a:\n    {name}: {spelling}").app("a"), name) == value


def test_names_that_yaml_would_take_for_other_things(read):
    assert list(read("apps: {no: {}, 1.10: {}, Tls: {}, é: {}}").apps) == ["no", "1.10", "Tls", "é"]


def app(line):
    return f"apps:\n  a:\n    {line}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("key: []", ":1: key: is not a known name; did you mean keys?"),
        (app("Timeot: 3"), ":3: apps.a.Timeot: is not a known name; did you mean timeout?"),
        (
            app("cors: {origins: [], orign: []}"),
            "cors.orign: is not a known name; did you mean origins",
        ),
        ("apps: {Tls: {ath: none}}", "apps.Tls.ath: is not a known name; did you mean auth?"),
        ("limits:\n  zzz: 1", ":2: limits.zzz: is not a known name; use one of max_header_bytes,"),
        (
            "tls: {cert: a, key: b, ca_client: c}",
            "tls.ca_client: is not a known name; did you mean",
        ),
        ("tls: {cert: a}", ":1: tls.key: is missing"),
        ("tls: on", ":1: tls: must be a mapping"),
        ("tls: {cert: server.crt, key: gone}", "tls.key: cannot read"),
        ("tls: {cert: authority.pem, key: server.key}", "needs a PEM certificate and its key"),
        (app("timeout: soon"), ":3: apps.a.timeout: 'soon' is not a duration"),
        (app("timeout: 0"), "must be greater than 0"),
        (app("max_body: 10M"), "'10M' is not a size"),
        (app("max_body: 1,5MB"), "'1,5MB' is not a size"),
        (app("max_body: 1.000"), "'1.000' is ambiguous"),
        (app("max_body: " + "9" * 400), "is not a size"),
        (app("split: {a: 90, b: 5}"), "the shares add up to 95, not 100"),
        (app("mirror: {b: 101}"), "apps.a.mirror.b: must be less than or equal to 100"),
        (app("auth: required"), ":3: apps.a.auth: is required, but the file has no keys"),
        (app("cors: {origins: [https://a.example/]}"), "origins[0]: must be * or an origin"),
        (app("cors: {origins: ['*'], credentials: true}"), "credentials needs named origins"),
        ('apps: {"*": {split: {a: 100}}}', "belong to one application"),
        ("apps:\n  a: {}\n  a: {}", ":3: apps.a: appears twice"),
        ("apps:\n  *: {}", 'for every application, write "*"'),
        ("apps:\n  \u201c*\u201d: {}", ":2: column 3 has a left double quotation mark"),
        ("apps:\n  [a, b]: {}", "in place of a name"),
        ("trusted_proxies: 10.0.0.1", "must be a list"),
        ("trusted_proxies: [proxy.internal]", "must be an address or a network"),
        ("trusted_proxies: [10.0.0.1/16]", "write 10.0.0.1 or 10.0.0.0/16"),
        ("models: [{id: a, app: b, prefill: c}]", "either server, or both prefill and decode"),
        ("keys:", ":1: keys: has no value"),
        ("keys: [{name: a}]", "give exactly one of secret_env and sha256"),
        ("keys: [{name: a, secret_env: NOT_SET_ANYWHERE}]", "unset or empty"),
        (f"keys: [{{name: a, sha256: {hashlib.sha256().hexdigest()}}}]", "of an empty key"),
        (KEY + "  - {name: b, secret_env: TEAM_A_KEY}", ":4: keys[1]: has the same secret as a"),
        (KEY + "  - {name: a, secret_env: TEAM_A_KEY}", "2 entries have the name 'a'"),
        (KEY + "    burst: 5", "burst needs requests_per_second"),
        (KEY + "    requests_per_second: nan", ":4: keys[0].requests_per_second: must be"),
        (KEY + "    requests_per_second: 1\n    burst: " + "9" * 30, ":5: keys[0].burst: must be"),
        (KEY + "    priority: High", ":4: keys[0].priority: must be 'high', 'normal' or 'low'"),
        (KEY + "    priority:", ":4: keys[0].priority: has no value"),
        (KEY.replace("name: a", "name: Zoë"), "must be printable ASCII, to fit a header"),
        (KEY.replace("name:", "name:\u00a0"), ":2: column 10 has a no-break space"),
        (KEY.replace("    ", "\t"), ":3: this is not valid YAML: it has a tab"),
        (f"```yaml\n{KEY}```", ":1: this is not valid YAML: it has a backtick"),
        (f"{KEY}---\n{KEY}", "expected a single document"),
        ("\n# é".encode("cp1252"), ":2: this is not UTF-8 text"),
        (KEY.encode("utf-16-le"), "this is not UTF-8 text"),
        (KEY + "\x1a", ":4: column 1 has a control character"),
        (KEY + "\x0c", ":4: column 1 has a control character"),
        ("# note\u2028apps: {\u201ca\u201d: {}}", ":2: column 8 has a left double quotation mark"),
        ("\r\n", "the file is empty"),
        ("# keys:\n#   - name: a\n", "the file is empty or all comments"),
        ("---\n# nothing yet\n", "the file is empty or all comments"),
        ('tls: {cert: "a\\0b", key: b}', "tls.cert: has an escaped NUL"),
        ('apps: {"\\ud83d": {}}', "has half of an escaped character"),
        ('apps: {"\\UFFFFFFFF": {}}', ":1: this escape is no character"),
        ("tls: {cert: /dev/zero, key: server.key}", "tls.cert: cannot read"),
        (KEY + "    expires: 06/30/2027", ":4: keys[0].expires: must be a day such as"),
        (KEY + "    expires: 2027-02-30", "is not in the calendar"),
        (KEY + "    expires: 2027-06-30 17:00", "or a time such as 2027-06-30T17:00Z"),
        ("jwt: [{issuer: https://a.example}]", "jwt[0].audience: is missing"),
        ("jwt: [{issuer: a.example, audience: a}]", "without jwks, the issuer must be a URL"),
        ("jwt: [{issuer: a, audience: a, jwks: gone.json}]", "jwt[0].jwks: cannot read"),
        ("jwt: [{issuer: a, audience: a, jwks: server.crt}]", "not a JSON Web Key Set"),
        ("jwt: [{issuer: a, audiance: a}]", "did you mean audience?"),
        (app("allow: []"), ":3: apps.a.allow: is empty"),
        (app("allow: [10.0.0.1/8]"), "write 10.0.0.1 or 10.0.0.0/8"),
        (app("per_address: {request_per_second: 1}"), "did you mean requests_per_second?"),
        (app("hosts: [https://a.example]"), "with no scheme, port or *"),
        ("apps: {a: {hosts: [A.example]}, b: {hosts: [a.example.]}}", "have the host 'a.example'"),
        (app("split_header: x-canary"), "split_header needs a split"),
        (app("forward_auth: {url: auth.example}"), "must be a URL"),
        (app("forward_auth: {url: http://a, copy_headers: [Host]}"), "is the gateway's to set"),
        (app("filters: [{use: a.B}]"), "as in my_package.rules:Name"),
        (app("filters: [{use: 'a:B', whit: {}}]"), "did you mean with?"),
        ("just words", "the file: must be a mapping"),
        ("apps: &loop {a: *loop}", "nested too deeply"),
        ("[" * 2000, "nested too deeply"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_refusal_names_the_cause(read, text, message):
    with pytest.raises(UserError) as refusal:
        read(text)
    assert message in str(refusal.value)


@pytest.mark.parametrize("name", ["secret", "secret_env", "sha256"])
@pytest.mark.parametrize("secret", ["sk-hunter2", "sk_hunter2", "*hunter2", "[hunter2]"])
def test_a_misplaced_secret_is_not_repeated(read, name, secret):
    with pytest.raises(UserError) as refusal:
        read(f"keys:\n  - name: a\n    {name}: {secret}")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import gone", "ModuleNotFoundError: No module named 'gone'"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("class Rule: pass", "is not a subclass of gateway.plugin.Plugin"),
        ("class Rule(Plugin):\n  on_end = on_requests = print", "on_requests is not one of"),
        ("class Rule(Plugin):\n  on_end = onRequest = print", "onRequest is not one of"),
        (
            "class Rule(Plugin):\n  def __init__(self, a): ...\n  def on_request(self): ...",
            "on_request must take self, request",
        ),
        ("class Rule(Plugin):\n  on_end = print", "takes no arguments"),
    ],
)
def test_a_plug_in_that_cannot_load_refuses_the_file(read, rules, source, message):
    rules.write_text(f"from gateway.plugin import Plugin\n{source}")
    with pytest.raises(UserError, match=r":3: apps.a.filters\[0\]: cannot load") as refusal:
        read(app("filters: [{use: 'rules:Rule', with: {a: 1}}]"))
    assert message in str(refusal.value)


def test_a_refused_plug_in_loads_once_it_is_corrected(read, rules):
    source = "from gateway.plugin import Plugin\nclass Rule(Plugin):\n  def {}(self, r): ..."
    text = app("filters: [{use: 'rules:Rule'}]")
    rules.write_text(source.format("on_requests"))
    with pytest.raises(UserError, match="defines none of"):
        read(text)
    rules.write_text(source.format("on_request"))
    assert read(text).app("a").filters


def test_a_plug_in_that_hangs_while_it_loads_refuses_the_file(read, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr("gateway.config.load._PLUGIN_SECONDS", 0.01)
    monkeypatch.setattr("gateway.config.load.create_plugin", lambda *_: released.wait(60))
    with pytest.raises(UserError, match=r"it took over 0\.01 s"):
        read(app("filters: [{use: 'rules:Rule'}]"))
    released.set()


def test_workers_get_the_same_guards(read):
    config = read(GUARDS)
    assert Config.model_validate(to_plain(config)).model_dump() == config.model_dump()
    options = config.app("classifier").filters[0].options
    assert options == {"password": {"a": [1, 2.5, True, "no", "007", "1"]}}
    assert config.app("public").allow is None


def test_references_cannot_multiply_a_file_without_bound(read, monkeypatch):
    monkeypatch.setattr("gateway.config.load._MAX_VALUES", 1000)
    lines = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(9)]
    with pytest.raises(UserError, match="counting each use of a reference"):
        read("\n".join(["a0: &a0 x", *lines]))


def test_gateway_check(tmp_path):
    def check(path):
        env = environment(TEAM_A_KEY="a")
        done = subprocess.run([*COMMAND, "check", path], env=env, capture_output=True, text=True)
        return done.returncode, (done.stdout + done.stderr).splitlines()

    good, bad = ROOT / "examples/gateway.yaml", tmp_path / "bad.yaml"
    bad.write_text(app("vai: proxy") + "limts: {}")
    assert check(good) == (0, [f"{good} is valid."])
    assert check(bad) == (
        1,
        [
            f"{bad}:3: apps.a.vai: is not a known name; did you mean via?",
            f"{bad}:4: limts: is not a known name; did you mean limits?",
        ],
    )
