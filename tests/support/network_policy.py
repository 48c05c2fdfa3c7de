"""Enforces a NetworkPolicy's ingress rules with nftables, as a network plug-in would."""

from typing import NamedTuple

from tests.support.network import Host


class Member(NamedTuple):
    host: Host
    labels: dict
    namespace: str = "default"


def enforce(policy, members, node):
    """`policy` is in the default namespace. Kubernetes always admits a pod's own `node`."""
    assert policy["spec"]["policyTypes"] == ["Ingress"]
    rules = ['iif "lo" accept', f"ip saddr {node.ip} accept"]
    for rule in policy["spec"]["ingress"]:
        ports = [_range(port) for port in rule.get("ports", [{"port": 1, "endPort": 65535}])]
        for member in members:
            if "from" not in rule or any(_is_peer(member, peer) for peer in rule["from"]):
                rules += [f"ip saddr {member.host.ip} tcp dport {each} accept" for each in ports]
    rules.append("tcp flags & (syn | ack) == syn reject with tcp reset")
    for member in members:
        if _is_peer(member, {"podSelector": policy["spec"]["podSelector"]}):
            member.host.firewall(*rules)


def _range(port):
    return f"{port['port']}-{port['endPort']}" if "endPort" in port else port["port"]


def _is_peer(member, peer):
    if "namespaceSelector" in peer:
        labels = {"kubernetes.io/metadata.name": member.namespace}
        is_near = _selects(peer["namespaceSelector"], labels)
    else:
        is_near = member.namespace == "default"
    return is_near and _selects(peer.get("podSelector", {}), member.labels)


def _selects(selector, labels):
    expressions = selector.get("matchExpressions", ())
    assert all(each["operator"] == "In" for each in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in expressions
    )
