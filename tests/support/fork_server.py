"""Starts Ray's workers as forks of one process that has already imported Serve.

A new worker spends two seconds of CPU on imports, and the tests start about a hundred. So the
raylet runs this file in the place of Ray's setup_worker.py. It hands its arguments to the server,
whose fork runs Ray's own worker script, and it lives as long as that fork does.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys

SOCKET_VARIABLE = "TEST_FORK_SERVER"
# More modules for the server to import. None may read a variable that a runtime environment sets,
# because a fork then gets those variables too, after the imports.
PRELOAD_VARIABLE = "TEST_FORK_PRELOAD"
_CONTEXT_OPTION = "--serialized-runtime-env-context="
_STANDARD_STREAMS = [0, 1, 2]


def request_worker(arguments):
    contexts = [a.removeprefix(_CONTEXT_OPTION) for a in arguments if a.startswith(_CONTEXT_OPTION)]
    context = json.loads(contexts[0]) if contexts else {}
    if PRELOAD_VARIABLE in os.environ and not context.get("command_prefix"):
        os.environ.update(context.get("env_vars") or {})
    elif context:
        # A runtime environment must be in place before the imports, which only Ray's script does.
        module = "ray._private.workers.setup_worker"
        os.execv(sys.executable, [sys.executable, "-m", module, *arguments])
    arguments = [a for a in arguments if not a.startswith((_CONTEXT_OPTION, "--language="))]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(os.environ[SOCKET_VARIABLE])
        request = json.dumps([arguments, dict(os.environ)]).encode()
        socket.send_fds(server, [request], _STANDARD_STREAMS)
        server.recv(1)


def serve(descriptor):
    for module in ("ray.serve._private.replica", *os.environ.get(PRELOAD_VARIABLE, "").split()):
        importlib.import_module(module)
    listener = socket.socket(fileno=descriptor)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the workers.
    while True:
        client, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return _become_worker(client)
        client.close()


def _become_worker(client):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # The raylet kills the process group of a worker that has ended.
    request, descriptors, _, _ = socket.recv_fds(client, 1 << 20, len(_STANDARD_STREAMS))
    for descriptor, stream in zip(descriptors, _STANDARD_STREAMS, strict=True):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    sys.argv, variables = json.loads(request)
    os.environ.update(variables)
    sys.path += [p for p in variables.get("PYTHONPATH", "").split(":") if p not in [*sys.path, ""]]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve(int(sys.argv[2]))
    else:
        request_worker(sys.argv[1:])
