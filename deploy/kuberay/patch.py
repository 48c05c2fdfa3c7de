"""Adds bridges, or a gateway in every pod, to the RayService on standard input.

    kubectl get rayservice NAME -o yaml | python patch.py FORM --image IMAGE | kubectl apply -f -

It needs only PyYAML. What it adds comes from the two examples beside it, whose comments give the
reasons. Patching a second time replaces what the first time added. A patch file could not do this
job, because it can neither reach every worker group nor edit the text of serveConfigV2.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import yaml

Object = dict[str, Any]

EXAMPLES = {"bridges": "two-bridges.yaml", "sidecar": "sidecar.yaml"}
SHARED_VOLUMES = [
    ("/tmp/ray", {"name": "ray-logs", "emptyDir": {}}),
    ("/dev/shm", {"name": "shared-mem", "emptyDir": {"medium": "Memory"}}),
]
# KubeRay declares these on a head that declares no port.
HEAD_PORTS = {"gcs-server": 6379, "dashboard": 8265, "client": 10001, "serve": 8000}
# The variables of Ray's container that a driver needs too.
DRIVER_VARIABLES = ("RAY_AUTH_", "RAY_USE_TLS", "RAY_TLS_", "RAY_TMPDIR", "RAY_gcs_", "PYTHONPATH")
STANDBY = "standby"


def copied(value: Any) -> Any:
    """Unlike deepcopy, this also separates the parts that YAML's references share."""
    return json.loads(json.dumps(value))


def put(owner: Object, field: str, *items: Object) -> None:
    """Adds items to a list, in place of any of the same name."""
    by_name = {each.get("name", id(each)): each for each in (*owner.get(field, ()), *items)}
    owner[field] = copied(list(by_name.values()))


def groups(service: Object) -> list[Object]:
    cluster = service["spec"]["rayClusterConfig"]
    return [cluster["headGroupSpec"], *cluster.setdefault("workerGroupSpecs", [])]


def ray_container(group: Object) -> Object:
    return group["template"]["spec"]["containers"][0]


def declare_ports(group: Object, ports: dict[str, int]) -> None:
    ray = ray_container(group)
    ray["ports"] = [p for p in ray.get("ports", ()) if p["containerPort"] not in ports.values()]
    put(ray, "ports", *({"name": name, "containerPort": port} for name, port in ports.items()))


def add_labels(group: Object, model: Object) -> None:
    labels = group["template"].setdefault("metadata", {}).setdefault("labels", {})
    labels.update(model["template"]["metadata"]["labels"])


def ray_token(service: Object) -> list[Object]:
    """The variables that KubeRay gives to its own containers only."""
    cluster = service["spec"]["rayClusterConfig"]
    auth = cluster.get("authOptions", {})
    if auth.get("mode") != "token":
        return []
    if "secretName" not in auth or auth.get("enableK8sTokenAuth"):
        sys.exit(
            "The sidecar needs Ray's token. Put one in a Secret under the key auth_token, and name "
            "that in authOptions.secretName, without enableK8sTokenAuth."
        )
    secret = {"secretKeyRef": {"name": auth["secretName"], "key": "auth_token"}}
    return [
        {"name": "RAY_AUTH_MODE", "value": "token"},
        {"name": "RAY_AUTH_TOKEN", "valueFrom": secret},
    ]


def add_sidecar(service: Object, group: Object, model: Object, image: str) -> Object:
    """Gives a group the sidecar of `model`, a group of the example, and returns that container."""
    pod, ray, model_pod = group["template"]["spec"], ray_container(group), model["template"]["spec"]
    pod |= {"shareProcessNamespace": True, "enableServiceLinks": False}
    if grace := model_pod.get(field := "terminationGracePeriodSeconds"):
        pod[field] = max(grace, pod.get(field, 0))
    for path, volume in SHARED_VOLUMES:
        if all(mount["mountPath"] != path for mount in ray.get("volumeMounts", ())):
            put(pod, "volumes", volume)
            ray.setdefault("volumeMounts", []).append({"name": volume["name"], "mountPath": path})

    sidecar = copied(model_pod["initContainers"][0]) | {"image": image}
    sidecar["env"] = [each for each in sidecar["env"] if not each["name"].startswith("RAY_")]
    if "gcsFaultToleranceOptions" in service["spec"]["rayClusterConfig"]:
        put(sidecar, "env", {"name": "RAY_gcs_rpc_server_reconnect_timeout_s", "value": "600"})
    own = [each for each in ray.get("env", ()) if each["name"].startswith(DRIVER_VARIABLES)]
    put(sidecar, "env", *ray_token(service), *own)
    sidecar |= {f: ray[f] for f in ("volumeMounts", "envFrom", "securityContext") if f in ray}
    put(pod, "initContainers", sidecar)
    return next(each for each in pod["initContainers"] if each["name"] == sidecar["name"])


def add_bridges(service: Object, example: Object, image: str, encrypt: bool) -> None:
    """Serve's proxies and KubeRay's Services stay as they are."""
    model_head, model_worker, model_standby = groups(example)
    head, *workers = groups(service)
    standby = next((group for group in workers if group["groupName"] == STANDBY), None)
    if standby is None:
        # It is a copy of the head's pod, which is the least likely to ask for an accelerator.
        standby = copied(model_standby | {"template": head["template"]})
        for field in ("ports", "readinessProbe", "livenessProbe", "startupProbe"):
            ray_container(standby).pop(field, None)
        service["spec"]["rayClusterConfig"]["workerGroupSpecs"].append(standby)
    elif "serve-gateway/standby" not in standby["template"].get("metadata", {}).get("labels", {}):
        sys.exit(f"The second bridge needs the group name {STANDBY}; rename your worker group.")
    for group in groups(service):
        add_labels(group, model_standby if group is standby else model_worker)
    declare_ports(head, {"bridge": 8266})
    for group, model in ((head, model_head), (standby, model_standby)):
        bridge = add_sidecar(service, group, model, image)
        if encrypt:
            put(bridge, "env", {"name": "GATEWAY_ENCRYPT", "value": "1"})


def add_gateways(service: Object, example: Object, image: str, config: str | None) -> None:
    """The gateways take the serve ports, and Serve's proxy moves aside."""
    spec, name = service["spec"], service["metadata"]["name"]
    serve, model_serve = (yaml.safe_load(s["spec"]["serveConfigV2"]) for s in (service, example))
    serve["proxy_location"] = model_serve["proxy_location"]
    for section, usual in (("http_options", 8000), ("grpc_options", 9000)):
        options = serve.get(section) or {}
        if options.get("port", usual) not in (usual, model_serve[section]["port"]):
            sys.exit(f"The gateways serve on {usual}; remove the port from {section} first.")
        serve[section] = options | model_serve[section]
    spec["serveConfigV2"] = yaml.safe_dump(serve, sort_keys=False)

    has_tls = isinstance(config and (yaml.safe_load(config) or {}).get("tls"), dict)
    model_head, model_worker = groups(example)
    head, *workers = groups(service)
    if has_tls:
        # KubeRay checks the serve port in plain HTTP, which the gateways no longer speak.
        if not workers:
            sys.exit("With TLS the head takes no traffic, so the cluster needs a worker group.")
        spec["excludeHeadPodFromServeSvc"] = True
    for group in (head, *workers):
        model = model_head if group is head else model_worker
        add_labels(group, model)
        declare_ports(group, {"serve": 8000, "serve-grpc": 9000})
        hooks = ray_container(group).setdefault("lifecycle", {})
        hooks.setdefault("preStop", ray_container(model)["lifecycle"]["preStop"])
        gateway = add_sidecar(service, group, model, image)
        if config is not None:
            add_config(group, gateway, f"{name}-gateway")
        if has_tls and group is not head:
            probe = {"path": "/api/local_raylet_healthz", "port": 52365}
            ray_container(group)["readinessProbe"] = {"httpGet": probe, "timeoutSeconds": 5}


def add_config(group: Object, gateway: Object, config_map: str) -> None:
    certificate = {"secret": {"name": "gateway-tls", "optional": True}}
    sources = [{"configMap": {"name": config_map}}, certificate]
    put(
        group["template"]["spec"], "volumes", {"name": "gateway", "projected": {"sources": sources}}
    )
    gateway["volumeMounts"].append({"name": "gateway", "mountPath": "/etc/gateway"})
    put(gateway, "env", {"name": "GATEWAY_CONFIG", "value": "/etc/gateway/gateway.yaml"})
    keys = {"secretRef": {"name": "gateway-keys", "optional": True}}
    gateway.setdefault("envFrom", []).append(keys)


def patch(service: Object, options: argparse.Namespace) -> list[Object]:
    """The objects to apply. The RayService is last, because its pods need the others."""
    metadata, head = service["metadata"], groups(service)[0]
    text = Path(__file__).with_name(EXAMPLES[options.form]).read_text()
    example, *others = yaml.safe_load_all(text.replace("quickstart", metadata["name"]))
    if not ray_container(head).get("ports"):
        declare_ports(head, HEAD_PORTS)
    delay = "rayClusterDeletionDelaySeconds"
    service["spec"].setdefault(delay, example["spec"][delay])

    config = options.config.read() if options.config else None
    if options.form == "bridges":
        add_bridges(service, example, options.image, options.encrypt)
    else:
        # Leaving the option out must not take the keys off a cluster unnoticed.
        if config is None and "GATEWAY_CONFIG" in json.dumps(head):
            sys.exit("These gateways have a configuration file; give it again with --config.")
        add_gateways(service, example, options.image, config)
    if config is not None:
        name, data = {"name": f"{metadata['name']}-gateway"}, {"gateway.yaml": config}
        others.append({"apiVersion": "v1", "kind": "ConfigMap", "metadata": name, "data": data})
    if not options.network_policy:
        others = [each for each in others if each["kind"] != "NetworkPolicy"]

    service.pop("status", None)
    metadata.get("annotations", {}).pop("kubectl.kubernetes.io/last-applied-configuration", None)
    kept = ("name", "namespace", "labels", "annotations")
    service["metadata"] = {field: metadata[field] for field in kept if metadata.get(field)}
    for each in others if "namespace" in metadata else ():
        each["metadata"]["namespace"] = metadata["namespace"]
    return copied([*others, service])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("form", choices=EXAMPLES, help="bridges for the Helm chart, or a gateway in every pod")
    add("--image", required=True, help="the Dockerfile's ray target, built on the cluster's image")
    add("--config", type=argparse.FileType(), help="sidecar: the gateways' configuration file")
    add("--encrypt", action="store_true", help="bridges: needed if the gateways serve TLS")
    add("--network-policy", action="store_true", help="close Serve's proxy and Ray to other pods")
    options = parser.parse_args()
    if options.config and options.form == "bridges":
        parser.error("--config is for sidecars; give the chart its value `config`")
    if options.encrypt and options.form == "sidecar":
        parser.error("--encrypt is for bridges; sidecars encrypt when their file has tls")
    try:
        found = copied([each for each in yaml.safe_load_all(sys.stdin) if each])
    except (yaml.YAMLError, TypeError) as error:
        sys.exit(f"Standard input is not a Kubernetes manifest: {error}")
    if [isinstance(each, dict) and each.get("kind") for each in found] != ["RayService"]:
        sys.exit("Standard input must hold one RayService: kubectl get rayservice NAME -o yaml")
    yaml.safe_dump_all(patch(found[0], options), sys.stdout, sort_keys=False)


if __name__ == "__main__":
    main()
