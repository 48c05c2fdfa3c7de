"""Any one of Ray's private names may go, or change its signature, and the gateway still serves.

Each case starts a bridge, and so agents, from which names are hidden. The cluster, its replicas
and the gateway stay the same throughout.

Names that cost the same features are hidden together: code that works without them all works
without any one of them. That each one is noticed by itself needs no cluster. The slow suite also
takes them to the cluster one by one.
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


def single_cases():
    """Each member, each member that we call, and each private class and module above them."""
    cases = {}
    for name in NAMES:
        path = f"{name.owner}.{name.member.partition('.')[0]}"
        cases[path, False] = None
        if name.arguments is not None:
            cases[path, True] = None
        while is_private_path(path := path.rpartition(".")[0]):
            cases[path, False] = None
    return [Hidden(path, changed=changed) for path, changed in cases]


def features_lost(hidden):
    def is_hidden(name):
        is_used_so = name.arguments is not None or not hidden.changed
        return is_used_so and hidden.covers(f"{name.owner}.{name.member}")

    return tuple(each for each in FEATURES if any(map(is_hidden, each.names)))


def joint_cases():
    groups = {}
    for hidden in single_cases():
        groups.setdefault((features_lost(hidden), hidden.changed), []).extend(hidden.paths)
    return [Hidden(*paths, changed=changed) for (_, changed), paths in groups.items()]


class Rig:
    def __init__(self, cluster, driver, gateway, http, channel):
        self.cluster, self.driver, self.gateway, self.http = cluster, driver, gateway, http
        self.echo = EchoStub(channel)
        self.replicas = cluster.replicas("app")
        self.numbers = itertools.count()

    def hide(self, hidden):
        """Returns the status, once it is that of a new bridge."""
        self.number = number = next(self.numbers)
        self.agent = f"{PACKAGE}{number}"
        self.log_start = len(self.driver._driver.log)
        self.in_replicas(hidden_names.clear_replica, number)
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

    def in_replicas(self, function, *arguments):
        return [self.cluster.in_replica(each, function, *arguments) for each in self.replicas]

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
    with Cluster(fork_workers=True) as cluster:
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


@pytest.mark.ci
def test_with_every_name_nothing_is_lost_and_only_declared_names_are_read(rig):
    assert losses(rig.hide(Hidden())) == []
    assert rig.in_replicas(hidden_names.start_meter, rig.number) == [None, None]
    rig.wait_for_answer(request=rig.agent, call=rig.agent)
    rig.call_grpc()
    assert rig.get("limited").status_code == 200
    eventually(lambda: rig.get() and rig.cluster.demand("app", "ServedBy") > 0)

    read = rig.driver.call(hidden_names.read_seen).union(*rig.in_replicas(hidden_names.read_seen))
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


@pytest.mark.parametrize("hidden", single_cases(), ids=str)
def test_each_name_is_noticed_by_itself(hidden):
    scope = {"__name__": names.__name__, "__package__": names.__package__}
    hidden_names.load(scope, names.__file__, hidden)
    lost = features_lost(hidden)
    assert lost
    for feature in lost:
        assert hidden.paths[0] in scope["FEATURES"][names.FEATURES.index(feature)].lost


@pytest.mark.parametrize(
    "hidden",
    [
        *(pytest.param(h, marks=pytest.mark.ci) for h in joint_cases()),
        *(pytest.param(h, marks=pytest.mark.slow, id=f"only {h}") for h in single_cases()),
    ],
    ids=str,
)
def test_a_name_costs_only_its_features_and_the_status_names_it(rig, hidden):
    lost = features_lost(hidden)
    on_link = not {names.TABLE, names.LINK, names.AUTOSCALING} & set(lost)

    now = rig.hide(hidden)
    told = [text.partition(", so ") for text in losses(now)]
    assert [cost for _, _, cost in told] == [f"{each.cost}." for each in lost]
    assert all(hidden.covers(cause.split()[-1]) for cause, _, _ in told)
    (app,) = now["applications"]
    assert app["via"] == ("link" if on_link else "fallback"), app["fallback_reason"]

    if on_link:
        for problem in rig.in_replicas(hidden_names.start_meter, rig.number):
            assert bool(problem) == (names.CALL_TIMING in lost), problem
        rig.wait_for_answer(request=rig.agent, call=None if names.HANDLES in lost else rig.agent)
    else:
        rig.wait_for_answer(request=None)
    rig.call_grpc()
    # An application whose models are unknown may have one that this caller must not use.
    knows_models = not {names.TABLE, names.LLM_APPS} & set(lost)
    eventually(lambda: rig.get("limited", "/counts").status_code == (200 if knows_models else 403))
    assert "Traceback" not in rig.bridge_log
