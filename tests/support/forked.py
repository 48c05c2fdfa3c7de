"""Runs the `gateway` command in a fork of a process that has already imported it.

The imports are half of what a gateway costs to start, and the tests start more than a hundred.
The fork starts its workers and its bridge in the usual way.
"""

import atexit
import contextlib
import multiprocessing
import os
import subprocess
import sys

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["gateway.cli", __name__])


class ForkedCommand:
    """Stands in for the `subprocess.Popen` of `python -m gateway ...` in a `Process`."""

    def __init__(self, command, stdin, stdout, stderr, env, cwd):
        self.args = command
        arguments = (command[2:], stdout.name, env, cwd)
        self._fork = _forks.Process(target=_run, args=arguments, daemon=True)
        self._fork.start()
        self.pid, self.kill, self.terminate = self._fork.pid, self._fork.kill, self._fork.terminate

    def poll(self):
        return self._fork.exitcode

    def wait(self, timeout):
        self._fork.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):  # It has ended this moment.
                os.kill(self.pid, number)


def _run(argv, log, env, cwd):
    from gateway import cli

    with open(log, "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    sys.argv = argv
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    try:
        cli.main()
    finally:
        atexit._run_exitfuncs()  # multiprocessing leaves without them, and the log needs its flush.
