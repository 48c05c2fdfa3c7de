"""Records and messages on the wire, and what a reader does with those it does not know."""

import msgpack

from gateway.control.messages import FromBridge, Heartbeat, Reader, TableChanges, encode
from gateway.control.records import (
    AppRecord,
    ClusterOptions,
    DeploymentRecord,
    ReplicaRecord,
    Snapshot,
    parse_changes,
)

KEY = ("app", "Model")
TABLE = Snapshot(
    ClusterOptions("cluster"),
    {KEY: DeploymentRecord(scales_to_zero=True)},
    {"r": ReplicaRecord(KEY, "10.0.0.1", 1, capacity=5)},
    {"app": AppRecord("/", "Model")},
)


def read(*frames):
    heard = []
    for frame in frames:
        Reader(FromBridge, heard.append)(msgpack.unpackb(msgpack.packb(frame), use_list=False))
    return heard


def test_a_table_survives_the_wire():
    (message,) = read(encode(TableChanges(TABLE.changes_since())))
    copy = Snapshot()
    copy.apply(parse_changes(message.changes))
    assert copy == TABLE


def test_a_record_is_added_before_those_that_refer_to_it_and_deleted_after():
    order = ["options", "deployment", "replica", "app"]
    assert [change.kind for change in TABLE.changes_since()] == order
    assert [change.kind for change in Snapshot().changes_since(TABLE)] == order[::-1]


def test_what_a_later_release_adds_is_skipped():
    beat = {"type": "beat", "contact_age": 1, "shares": {}, "new": 1}
    assert read({"type": "new"}, beat) == [Heartbeat(1, {})]
    changes = [("new", "key", {}), ("deployment", KEY, {"new": 1})]
    assert list(parse_changes(changes)) == [("deployment", KEY, DeploymentRecord())]


def test_a_record_that_cannot_be_read_costs_no_other(caplog):
    changes = [("replica", "r", {"host": 5}), ("app", "app", None)]
    assert list(parse_changes(changes)) == [("app", "app", None)]
    assert "Skipped the table's replica 'r'" in caplog.text
