"""Runs the gateway's code as if Ray had dropped or changed some names. Ray itself is untouched.

In gateway/ray_compat, each import from Ray and each read of an attribute is rewritten to pass
through `see`. A bridge that is loaded in this way ships an agent that is loaded in the same way.
"""

import ast
import asyncio
import builtins
import functools
import gc
import importlib
import inspect
import logging
import socket
import sys
import threading
from enum import Enum
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

from ray.actor import ActorHandle
from ray.remote_function import RemoteFunction

RELOADED = ("gateway.ray_compat", "gateway.bridge")
# The classes whose members a handle to an actor has.
ACTORS = ("ServeController", "ReplicaActor", "ActorClass", "ActorHandle")
PACKAGE = "serve_gateway_case_"

# What this process has read from Ray's objects: the owner's names, a member, and whether the owner
# is private.
seen = set()


class Hidden:
    """Paths of Ray's that are gone or, with `changed`, that need one more argument."""

    def __init__(self, *paths, changed=False):
        self.paths, self.changed = paths, changed
        self.owners = {}  # by member: modules' paths, and classes' names
        for path in paths:
            owner, _, member = path.rpartition(".")
            self.owners.setdefault(member, set()).update((owner, owner.rpartition(".")[2]))

    def __repr__(self):
        return f"Hidden(*{self.paths}, changed={self.changed})"

    def __str__(self):
        others = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        return self.paths[0] + others + " changed" * self.changed

    def has(self, thing, name):
        return name in self.owners and not self.owners[name].isdisjoint(owners_of(thing))

    def is_gone(self, thing, name):
        return not self.changed and self.has(thing, name)

    def covers(self, path):
        return any(f"{path}.".startswith(f"{hidden}.") for hidden in self.paths)


def owners_of(thing):
    """A module's path, or the names of the classes from Ray that the thing is or belongs to."""
    if isinstance(thing, ModuleType):
        return (thing.__name__,) if thing.__name__.partition(".")[0] == "ray" else ()
    if isinstance(thing, ActorHandle):
        return ACTORS
    classes = (thing if isinstance(thing, type) else type(thing)).__mro__
    return tuple(cls.__name__ for cls in classes if cls.__module__.startswith("ray."))


def see(hidden, thing, name, *default):
    if hidden.is_gone(thing, name):
        if default:
            return default[0]
        raise AttributeError(f"{name} is hidden")
    value = getattr(thing, name, *default)
    if value is importlib.import_module:
        return functools.partial(import_module, hidden)
    if hidden.changed and hidden.has(thing, name):
        return with_another_argument(value)
    if name in ("__dict__", "__match_args__") and any(hidden.is_gone(thing, k) for k in value):
        return {key: getattr(thing, key) for key in value if not hidden.is_gone(thing, key)}
    return value


def see_and_note(hidden, thing, name):
    if not hidden.paths and (owners := owners_of(thing)) and not name.endswith("__"):
        cls = thing if isinstance(thing, type) else type(thing)
        home = thing.__name__ if isinstance(thing, ModuleType) else cls.__module__
        is_pythons = name == "value" if isinstance(thing, Enum) else thing is sys.stderr
        seen.add((owners, name, ("._" in home or cls is ActorHandle) and not is_pythons))
    return see(hidden, thing, name)


def has(hidden, thing, name):
    return hasattr(thing, name) and not hidden.is_gone(thing, name)


def import_module(hidden, path):
    if hidden.covers(path) and not hidden.changed:
        raise ModuleNotFoundError(f"{path} is hidden")
    return importlib.import_module(path)


def import_from(hidden, path, name):
    try:
        return see(hidden, import_module(hidden, path), name)
    except AttributeError as error:
        raise ImportError(str(error)) from None


def with_another_argument(original):
    def changed(*arguments, added_by_a_newer_ray, **keywords):
        raise AssertionError("no caller knows that argument")

    if isinstance(original, type):
        return type(original.__name__, (original,), {"__init__": changed})
    changed.remote = changed
    if hasattr(original, "__wrapped__"):
        changed.__wrapped__ = with_another_argument(None)
    return changed


class Rewriter(ast.NodeTransformer):
    def visit_Attribute(self, node):
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            return node
        call = ast.Call(ast.Name("_see_", ast.Load()), [node.value, ast.Constant(node.attr)], [])
        return ast.copy_location(call, node)

    def visit_ImportFrom(self, node):
        if node.level or node.module.partition(".")[0] != "ray":
            return node
        lines = (f"{a.asname or a.name} = _from_({node.module!r}, {a.name!r})" for a in node.names)
        return [node, *ast.parse("\n".join(lines)).body]


@functools.cache
def code_of(path):
    tree = ast.parse(Path(path).read_text())
    if "ray_compat" in Path(path).parts:
        tree = ast.fix_missing_locations(Rewriter().visit(tree))
    return compile(tree, path, "exec", dont_inherit=True)


def load(scope, path, hidden):
    if hidden.changed and path.endswith("/hooks.py"):
        # A hook passes on the arguments of Serve's own callers, which would know the new one.
        hidden = Hidden("ray.nothing")
    tools = {"_see_": see_and_note, "_from_": import_from, "getattr": see, "hasattr": has}
    scope.update({name: functools.partial(tool, hidden) for name, tool in tools.items()})
    builtins.exec(code_of(path), scope)
    if path.endswith("ray_compat/names.py"):
        # The check also reads classes' code, where it must look for a name that is not there.
        find = scope["_find_member"]
        scope["_find_member"] = lambda owner, name: find(
            owner, f"{name}_gone" if hidden.is_gone(owner, name) else name
        )


class Reloader:
    """An import hook for the bridge's own modules."""

    hidden = Hidden()

    def find_spec(self, name, path, target=None):
        if not name.startswith(RELOADED):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None:
            spec.loader = SourceFileLoader(name, spec.origin)
            spec.loader.exec_module = lambda module: load(vars(module), spec.origin, self.hidden)
        return spec


class Bridges:
    """Runs one bridge after another on one port, in a driver."""

    def __init__(self, port, token):
        self._socket = socket.create_server(("127.0.0.1", port))
        self._token = token
        self._channels = []
        self._loop = asyncio.new_event_loop()
        self._reloader = Reloader()
        sys.meta_path.insert(0, self._reloader)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        logging.basicConfig()
        gc.freeze()

    def restart(self, number, hidden, address):
        """The status then has the warning "case NUMBER"."""
        self._run(self._stop())
        for name in [name for name in sys.modules if name.startswith(RELOADED)]:
            del sys.modules[name]
        self._reloader.hidden = hidden
        from gateway.bridge import installer, process, sampler
        from gateway.config.settings import ClusterSettings
        from gateway.ray_compat import driver, names
        from gateway.ray_compat.driver import long_poll

        losses = names.losses()
        names.losses = lambda: (*losses, f"case {number}")
        package = agent_stubs(installer.agent_package, f"{PACKAGE}{number}", hidden)
        installer.agent_package = sampler.agent_package = lambda: package
        # A worker would keep its link to a replica that it knows, and so stay with the last agent.
        read = long_poll._replica
        long_poll._replica = lambda info: read(info)._replace(id=f"{read(info).id}-{number}")
        assert driver.resolve_address(address) == address
        driver.hide_serve_info_logs()
        settings = ClusterSettings(link_handles=("all",))
        self._run(self._start(lambda: process.Bridge(settings, [self._token], driver.own_node())))

    def _run(self, work):
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _stop(self):
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        while self._channels:
            self._channels.pop().close()

    async def _start(self, make):
        bridge = make()
        accept = bridge._accept
        bridge._accept = lambda channel: (self._channels.append(channel), accept(channel))
        self._serving = asyncio.create_task(bridge.serve(self._socket.dup()))


_shipped = {}  # the file of each module, by its name in the package
_originals = {}  # of the methods that each agent wraps for good
bridges = None


def agent_stubs(agent_package, package, hidden):
    """The modules that the bridge ships, each as one line that loads the real one."""
    if not _shipped:
        real, sources = agent_package()
        root = Path(sys.modules["gateway"].__file__).parent
        for name in sources.keys() - {real}:
            path = root.joinpath(*name.split(".")[1:])
            file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
            _shipped[name.removeprefix(real)] = str(file)
    stub = f"from {__name__} import Hidden, load; load(globals(), {{!r}}, {hidden!r})"
    return package, {package: "", **{package + n: stub.format(f) for n, f in _shipped.items()}}


def start_bridges(port, token):
    global bridges
    bridges = Bridges(port, token)


def restart_bridge(*arguments):
    bridges.restart(*arguments)


def read_seen(*_):
    return seen


def start_meter(actor, number):
    """The bridge's sampler would take a second to get to it."""
    meter = importlib.import_module(f"{PACKAGE}{number}.agent.meter")
    meter.calls_others(actor)
    meter._start(actor)
    return meter._error and str(meter._error)


def clear_replica(actor, number):
    """Undo what earlier agents have patched. The last one goes on listening, for one more case."""

    async def clear():
        _clear_replica(actor, number)

    # Ray runs this on a thread of its own, and closing a socket from there can crash uvloop.
    asyncio.run_coroutine_threadsafe(clear(), actor._replica_impl._event_loop).result()


def _clear_replica(actor, number):
    replica = actor._replica_impl
    for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
        package, _, module = name.partition(".")
        if module == "agent.meter" and (meter := sys.modules[name]._meter):
            meter._timing.close()
            meter.read_at = float("-inf")
        if module == "ray_compat.handles.hook":
            sys.modules[name].turn_off_any(actor)
            sys.modules[name].cancellers(actor).clear()
        if package != f"{PACKAGE}{number - 1}":
            for agent in vars(sys.modules.pop(name)).get("_agents", {}).values():
                agent._lease = 0
                for peer in list(agent.peers):
                    peer.channel.close()
    sys.meta_path[:] = [
        f for f in sys.meta_path if not getattr(f, "serves", "").startswith(PACKAGE)
    ]
    for owner in (replica, replica._metrics_manager):
        for name in list(vars(owner)):
            if inspect.isfunction(getattr(type(owner), name, None)):
                delattr(owner, name)
    for owner, name in ((RemoteFunction, "_remote"), (ActorHandle, "_actor_method_call")):
        setattr(owner, name, _originals.setdefault(name, getattr(owner, name)))
    if not number:
        gc.freeze()
