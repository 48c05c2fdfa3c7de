"""Makes a plug-in from its entry in the file, and tries that out in a process of its own."""

import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gateway.plugin import Plugin

_TRIAL_SECONDS = 30
_PHASES = ("on_request", "on_response", "on_end")
_LIKE_A_PHASE = re.compile(r"on_|on[A-Z]|(?i:_?on_?(request|response|end))")

Entry = tuple[str, Mapping[str, Any]]  # `use` and `with`


def create(use: str, options: Mapping[str, Any], folder: str) -> Plugin:
    """The module is an installed one, or lies in `folder`, beside the configuration file."""
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    module, _, name = use.partition(":")
    kind = getattr(importlib.import_module(module), name)
    if not (isinstance(kind, type) and issubclass(kind, Plugin)):
        raise TypeError(f"{name} is not a subclass of gateway.plugin.Plugin")
    # A misspelt or unawaited phase would otherwise admit everyone, in silence.
    if all(getattr(kind, phase) is getattr(Plugin, phase) for phase in _PHASES):
        raise TypeError(f"{name} defines none of {', '.join(_PHASES)}")
    for method in dir(kind):
        if _LIKE_A_PHASE.match(method) and method not in _PHASES:
            raise TypeError(f"{method} is not one of {', '.join(_PHASES)}")
    for phase in _PHASES[1:]:
        if inspect.iscoroutinefunction(getattr(kind, phase)):
            raise TypeError(f"{phase} cannot be async")
    instance = kind(**options)
    for phase in _PHASES:
        wanted = list(inspect.signature(getattr(Plugin, phase)).parameters)[1:]
        try:
            inspect.signature(getattr(instance, phase)).bind(*wanted)
        except TypeError:
            raise TypeError(f"{phase} must take self, {', '.join(wanted)}") from None
    return instance


def first_problem(entries: Sequence[Entry], folder: Path) -> tuple[int, str] | None:
    """Which entry cannot load, and why. Code that exits, crashes or hangs harms only the trial."""
    with tempfile.TemporaryDirectory() as scratch:
        verdict = Path(scratch, "verdict")
        verdict.write_text(json.dumps([0, "Python could not start"]))
        job = json.dumps([entries, str(folder.absolute()), str(verdict)])
        start = "import json, sys; sys.path[:] = json.loads(input()); "
        try:
            subprocess.run(
                [sys.executable, "-c", f"{start} import {__name__} as m; m._try_all()"],
                input=f"{json.dumps(sys.path)}\n{job}\n".encode(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_TRIAL_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return json.loads(verdict.read_text())[0], f"it took over {_TRIAL_SECONDS} s"
        index, problem = json.loads(verdict.read_text())
    return (index, problem) if problem else None


def _try_all() -> None:
    entries, folder, verdict = json.loads(input())

    def report(index: int, problem: str) -> None:
        Path(verdict).write_text(json.dumps([index, problem]))

    for index, (use, options) in enumerate(entries):
        report(index, "it ends the process")
        try:
            create(use, options, folder)
        except Exception as error:
            text = " ".join(f"{type(error).__name__}: {error}".split())[:500]
            report(index, text.encode(errors="replace").decode())
            break
    else:
        report(0, "")
    os._exit(0)  # A thread that a plug-in started must not keep the trial running.
