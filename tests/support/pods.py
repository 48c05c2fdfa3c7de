"""Runs the containers of a manifest as processes, with the manifest's own variables."""

import base64
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.manifests import Image
from tests.support.process import Process

PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


class Pod:
    """A host's network, and a process table that only this pod's containers share."""

    def __init__(self, host, folder):
        self.host = host
        self._folder = folder
        command = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sleep", "900"]
        self._holder = Process(command, folder / f"{host.netns}.log", netns=host.netns)
        (self._pause,) = self._holder.wait_for(
            lambda: [child for child in self._holder.descendants() if child.name() == "sleep"]
        )
        self._containers = []

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        for process in (*self._containers, self._holder):
            process.stop()
            if failed:
                print(f"--- {process.popen.args}\n{process.log[-3000:]}")

    def run(self, command, env):
        enter = ["nsenter", f"--target={self._pause.pid}", "--net", "--pid", "--mount"]
        log = self._folder / f"{self.host.netns}-{len(self._containers)}.log"
        command = [*enter, f"--wd={self._folder}", *command]
        self._containers.append(Process(command, log, {"PATH": PATH} | env))
        return self._containers[-1]

    def mount_empty_dir(self, path):
        """As an emptyDir volume: this pod's containers share it, and no other pod sees it."""
        path.mkdir(exist_ok=True)
        enter = ["nsenter", f"--target={self._pause.pid}", "--pid", "--mount"]
        subprocess.run([*enter, "mount", "-t", "tmpfs", "tmpfs", path], check=True)


def terminate(container):
    """Send SIGTERM to the first process of something that `Pod.run` started."""
    (first,) = psutil.Process(container.pid).children()
    first.terminate()


def variables(container, pod_spec, objects, folder):
    """A container's variables. `objects` are the Secrets and ConfigMaps that exist.

    Their volumes are written under `folder`, and paths in variables and files follow them.
    """
    data = {(each["kind"], each["metadata"]["name"]): _contents(each) for each in objects}
    found = {}
    for source in container.get("envFrom", ()):
        found |= data["Secret", source["secretRef"]["name"]]
    for entry in container.get("env", ()):
        source = entry.get("valueFrom", {})
        if reference := source.get("secretKeyRef"):
            secret = data["Secret", reference["name"]]
            if reference["key"] in secret or not reference.get("optional"):
                found[entry["name"]] = secret[reference["key"]]
        else:
            found[entry["name"]] = entry.get("value", "")

    volumes = {volume["name"]: volume for volume in pod_spec["volumes"]}
    places, files = {}, {}
    for mount in container["volumeMounts"]:
        if sources := _sources(volumes[mount["name"]]):
            place = places[mount["mountPath"]] = tempfile.mkdtemp(dir=folder)
            files |= {Path(place, name): text for s in sources for name, text in data[s].items()}

    def moved(text):
        for path, place in places.items():
            text = text.replace(path, place)
        return text

    for path, text in files.items():
        path.write_text(moved(text))
    return {name: moved(value) for name, value in found.items()}


def _contents(holder):
    if holder["kind"] == "ConfigMap":
        return holder["data"]
    return {key: base64.b64decode(value).decode() for key, value in holder["data"].items()}


def _sources(volume):
    """The kinds and names of the objects that fill a volume."""
    if "projected" in volume:
        return [found for source in volume["projected"]["sources"] for found in _sources(source)]
    if "secret" in volume:
        return [("Secret", volume["secret"].get("secretName") or volume["secret"]["name"])]
    return [("ConfigMap", volume["configMap"]["name"])] if "configMap" in volume else []


def secret(name, **values):
    data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
    return {"kind": "Secret", "metadata": {"name": name}, "data": data}


def command_of(container):
    image = Image.of(container)
    return container.get("command", image.entrypoint) + container.get("args", image.arguments)
