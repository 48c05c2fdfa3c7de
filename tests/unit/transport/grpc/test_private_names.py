"""Each private name of grpcio that the gateway uses goes away in turn, or changes its signature.

The names come from the source. Only the gateway sees the change: a real release would change
grpcio's own Python code to match.
"""

import ast
import re
from pathlib import Path

import grpc
import pytest
from grpc._cython import cygrpc

import gateway
from gateway.transport.grpc import core, trial
from tests.apps.echo_pb2 import Note
from tests.unit.agent.replica import on_a_loop
from tests.unit.rig import echo_gateway


class Grpcio:
    """Stands between the gateway and grpcio's core, notes each name used, and spoils one."""

    def __init__(self, missing=None, changed=None):
        self.missing, self.changed = missing, changed
        self.used, self.called, self.classes = set(), set(), set()

    def install(self, monkeypatch):
        monkeypatch.setattr(core, "cygrpc", _View(self, cygrpc))
        bind = core.CoreListener.bind

        def bind_with_view(listener, address, credentials):
            return bind(listener, address, credentials and _View(self, credentials))

        monkeypatch.setattr(core.CoreListener, "bind", bind_with_view)
        return self

    def wrap(self, value):
        if type(value) in (list, tuple):
            return type(value)(map(self.wrap, value))
        is_private = type(value).__module__ == cygrpc.__name__ and not isinstance(value, tuple)
        return _View(self, value) if is_private else value


class _View:
    def __init__(self, grpcio, target):
        self._grpcio, self._target = grpcio, target
        grpcio.classes.add(type(target))

    def __getattr__(self, name):
        grpcio = self._grpcio
        grpcio.used.add(name)
        if name == grpcio.missing:
            raise AttributeError(f"no attribute {name!r}")
        value = getattr(self._target, name)
        if name == "tag" or not callable(value):  # A tag is the gateway's own function.
            return grpcio.wrap(value)

        def call(*arguments):
            grpcio.called.add(name)
            if name == grpcio.changed:
                raise TypeError("takes one more argument")  # As Cython's, it lacks the name.
            return grpcio.wrap(value(*_unwrap(arguments)))

        return call


def _unwrap(value):
    if type(value) in (list, tuple):
        return type(value)(map(_unwrap, value))
    return value._target if isinstance(value, _View) else value


def _watch_a_trial():
    with pytest.MonkeyPatch.context() as monkeypatch:
        grpcio = Grpcio().install(monkeypatch)
        assert trial.find_problem() is None
    return grpcio


def _names_in_source(classes):
    """Whatever follows `cygrpc.`, private attributes, and attributes that these classes have."""
    members = {name for kind in classes for name in dir(kind) if not name.startswith("__")}
    names = set()
    for node in ast.walk(ast.parse(Path(core.__file__).read_text())):
        if not isinstance(node, ast.Attribute) or (owner := ast.unparse(node.value)) == "self":
            continue
        if owner == "cygrpc" or node.attr in members or node.attr.startswith("_"):
            names.add(node.attr)
    return {name for name in names if not name.startswith("__")}


@pytest.fixture(scope="module")
def watched():
    return _watch_a_trial()


def test_the_trial_uses_every_private_name_in_the_source(watched):
    names = _names_in_source(watched.classes)
    assert {"Server", "request_call", "cancelled", "_credentials"} <= names
    assert names == watched.used


def test_only_the_watched_modules_import_grpcios_private_ones():
    private = re.compile(r"^\s*(from|import) grpc(\.\w+)*(\.| import )_", re.MULTILINE)
    sources = Path(gateway.__file__).parent.rglob("*.py")
    importers = {str(path) for path in sources if private.search(path.read_text())}
    assert importers == {core.__file__}


@on_a_loop
async def _is_served_with_a_warning(name):
    async with echo_gateway() as served:
        assert (await served.stub.Unary(Note(text="a"), timeout=30)).text == "a"
        notes = served.stub.Bidi(iter([Note(text="b")]), timeout=30)
        assert [note.text async for note in notes] == ["b"]
        assert await notes.code() == grpc.StatusCode.OK
        assert re.search(rf"grpc\.aio: .*\b{name}\b", served.server.warning or ""), name


@pytest.mark.parametrize("fault", ["missing", "changed"])
def test_calls_are_answered_and_the_warning_names_what_was_lost(watched, fault):
    names = _names_in_source(watched.classes)
    for name in sorted(names if fault == "missing" else names & watched.called):
        with pytest.MonkeyPatch.context() as monkeypatch:
            Grpcio(**{fault: name}).install(monkeypatch)
            _is_served_with_a_warning(name)
