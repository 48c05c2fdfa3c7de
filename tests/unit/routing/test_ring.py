from gateway.routing import ring
from gateway.routing.replica import Endpoint, Replica
from gateway.routing.ring import Ring


def replicas(count):
    return [Replica(f"r{number}", Endpoint("", 0, capacity=5)) for number in range(count)]


def test_every_release_gives_a_session_the_same_replicas():
    walks = (Ring(replicas(4)).walk(b"user-%d" % number) for number in range(12))
    assert (
        " ".join("".join(r.id[1] for r in walk) for walk in walks)
        == "3012 3012 3210 1032 1320 3201 1023 0321 0132 2301 3012 0231"
    )


def test_a_new_replica_costs_only_its_own_points(monkeypatch):
    members, hashed = replicas(101), []
    Ring(members[:100])
    monkeypatch.setattr(ring, "_points_of", lambda id: hashed.append(id) or [0, 2**32])
    Ring(members)
    assert hashed == ["r100"]
