"""Any one of Ray's private names may go, or change its signature, and the gateway still serves.

Each case starts a bridge, and so an agent, from which one name is hidden. The cluster, its replica
and the gateway stay the same throughout.
"""

import copy
import itertools

import grpc
import pytest

from gateway.ray_compat import names
from tests.apps import served_by
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.support import hidden_names
from tests.support.cluster import Cluster, free_port
from tests.support.gateways import TOKEN, Gateway
from tests.support.hidden_names import PACKAGE, Hidden
from tests.support.process import eventually
from tests.support.ray_source import is_private
from tests.support.watch import status

pytestmark = pytest.mark.skipif(names.IS_OLDER, reason="the declaration describes the newest Ray")

FEATURES = [feature for feature in names.FEATURES if feature.checked_by_bridge]
NAMES = [name for feature in FEATURES for name in feature.names]
KEYS = {"all": "a-key-for-every-model", "limited": "a-key-for-one-model"}


def is_private_path(path):
    return any(map(is_private, path.split(".")))


def all_cases():
    """Each member, each member that we call, and each private class and module above them."""
    for name in NAMES:
        member = name.member.partition(".")[0]
        yield Hidden(name.owner, member)
        if name.arguments is not None:
            yield Hidden(name.owner, member, changed=True)
        path = name.owner
        while is_private_path(path):
            path, _, last = path.rpartition(".")
            yield Hidden(path, last)


def hides(hidden, name):
    path = f"{name.owner}.{name.member}."
    is_used_so = name.arguments is not None or not hidden.changed
    return is_used_so and path.startswith(f"{hidden.owner}.{hidden.member}.")


class Rig:
    def __init__(self, cluster, driver, gateway, http, channel):
        self.cluster, self.driver, self.gateway, self.http = cluster, driver, gateway, http
        self.echo = EchoStub(channel)
        (self.replica,) = cluster.replicas("app")
        self.numbers = itertools.count()

    def hide(self, hidden):
        """Returns the status, once it is that of a new bridge."""
        self.number = number = next(self.numbers)
        self.agent = f"{PACKAGE}{number}"
        self.log_start = len(self.driver._driver.log)
        self.in_replica(hidden_names.clear_replica, number)
        self.driver.call(hidden_names.restart_bridge, number, hidden, self.cluster.address)
        if not number:
            self.gateway.wait_until_ready()

        def new_status():
            now = status(self.gateway)
            assert f"case {number}" in now["warnings"], self.bridge_log
            return now

        return eventually(new_status, 30, 0.01)

    @property
    def bridge_log(self):
        return self.driver._driver.log[self.log_start :]

    def in_replica(self, function, *arguments):
        return self.cluster.in_replica(self.replica, function, *arguments)

    def get(self, key="all", path="", **options):
        headers = {"authorization": f"Bearer {KEYS[key]}"}
        return self.http.get(f"{self.gateway.url}/app{path}", headers=headers, **options)

    def wait_for_answer(self, **expected):
        """The worker may have the last table for a moment longer, but no request may fail."""

        def is_as_expected():
            answer = self.get().raise_for_status().json()
            if answer["errors"] or answer["items"] != [1, 2]:
                pytest.fail(str(answer))
            assert {name: answer[name] for name in expected} == expected, self.bridge_log
            return True

        eventually(is_as_expected, 15, 0.01)

    def call_grpc(self):
        metadata = [("application", "app"), ("authorization", f"Bearer {KEYS['all']}")]
        assert self.echo.Unary(Note(text="a"), metadata=metadata, timeout=30).text == "a"


@pytest.fixture(scope="module")
def rig(http):
    """It has a cluster of its own, because its bridges put their agents in every replica."""
    keys = [
        {"name": "all", "secret_env": "ALL"},
        {"name": "limited", "secret_env": "LIMITED", "models": ["small"]},
    ]
    secrets = {name.upper(): secret for name, secret in KEYS.items()}
    port = free_port()
    with Cluster() as cluster:
        driver = copy.copy(cluster)
        driver._start_driver()
        bridges = [f"127.0.0.1:{port}"]
        with (
            driver._driver,
            Gateway(cluster.home, bridges=bridges, config={"keys": keys}, env=secrets) as gateway,
            grpc.insecure_channel(gateway.grpc) as channel,
        ):
            cluster.start_serve().deploy(app=served_by.build)
            driver.call(hidden_names.start_bridges, port, TOKEN)
            yield Rig(cluster, driver, gateway, http, channel)


def losses(status):
    return [warning for warning in status["warnings"] if warning.startswith("This Ray")]


def test_with_every_name_nothing_is_lost_and_only_declared_names_are_read(rig):
    assert losses(rig.hide(Hidden())) == []
    assert rig.in_replica(hidden_names.start_meter, rig.number) is None
    rig.wait_for_answer(request=rig.agent, call=rig.agent)
    rig.call_grpc()
    assert rig.get("limited").status_code == 200
    eventually(lambda: rig.get() and rig.cluster.demand("app", "ServedBy") > 0)

    read = rig.driver.call(hidden_names.read_seen) | rig.in_replica(hidden_names.read_seen)
    read |= rig.cluster.in_controller(hidden_names.read_seen)
    declared = {(name.owner, name.member.partition(".")[0]) for name in NAMES}
    declared |= {(owner.rpartition(".")[2], member) for owner, member in declared}
    declared |= {tuple(name.owner.rsplit(".", 1)) for name in NAMES}
    private = {
        (owners[0], member)
        for owners, member, has_private_owner in read
        if (has_private_owner or is_private(member))
        and not any((owner, member) in declared for owner in owners)
    }
    assert len(read) > 100
    assert private == set()


@pytest.mark.parametrize("hidden", dict.fromkeys(all_cases()), ids=str)
def test_a_name_costs_only_its_features_and_the_status_names_it(rig, hidden):
    lost = [each for each in FEATURES if any(hides(hidden, name) for name in each.names)]
    on_link = not {names.TABLE, names.LINK, names.AUTOSCALING} & set(lost)

    now = rig.hide(hidden)
    told = [text for text in losses(now) if f"{hidden.owner}.{hidden.member}" in text]
    assert [text.partition(", so ")[2] for text in told] == [f"{each.cost}." for each in lost]
    (app,) = now["applications"]
    assert app["via"] == ("link" if on_link else "fallback"), app["fallback_reason"]

    if on_link:
        problem = rig.in_replica(hidden_names.start_meter, rig.number)
        assert bool(problem) == (names.CALL_TIMING in lost), problem
        rig.wait_for_answer(request=rig.agent, call=None if names.HANDLES in lost else rig.agent)
    else:
        rig.wait_for_answer(request=None)
    rig.call_grpc()
    # An application whose models are unknown may have one that this caller must not use.
    knows_models = not {names.TABLE, names.LLM_APPS} & set(lost)
    eventually(lambda: rig.get("limited", "/counts").status_code == (200 if knows_models else 403))
    assert "Traceback" not in rig.bridge_log
