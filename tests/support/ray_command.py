"""The `ray` command, with more than one node allowed on loopback.

The variable that keeps Ray on loopback also makes `ray start` refuse a second node. This lifts that
one check, and the rest of Ray still sees the variable.
"""

import os
import socket
import subprocess
import sys
from types import SimpleNamespace

from ray.scripts import scripts

from tests.support import fork_server


def start_fork_server(path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(path)
        listener.listen()
        command = [sys.executable, "-m", fork_server.__name__, "--serve", str(listener.fileno())]
        subprocess.Popen(command, pass_fds=[listener.fileno()])
    scripts.ray_constants.SETUP_WORKER_FILENAME = fork_server.__file__


if __name__ == "__main__":
    if path := os.environ.get(fork_server.SOCKET_VARIABLE):
        start_fork_server(path)
    constants = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
    scripts.ray_constants = SimpleNamespace(**constants)
    # No test uses Ray Client, whose server costs a second of CPU and takes a fixed port.
    scripts.get_ray_client_dependency_error = lambda: "not wanted"
    scripts.main()
