"""Child processes that always end, and waiting without fixed sleeps."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def eventually(check, timeout=60, interval=0.05):
    """Call `check` until it returns something true without a failed assertion, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            result = check()
            assert result, f"still {result!r} after {timeout} s"
            return result
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(interval)


def settled(read, quiet=0.5):
    """The first true value that `read` keeps for `quiet` seconds."""
    last = eventually(read)
    while True:
        time.sleep(quiet)
        if last == (last := read()):
            return last


def environment(**variables):
    """This process's variables, without any that point at a real cluster or gateway."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "GATEWAY_"))}
    # Without cached bytecode, every gateway process would compile the whole package again.
    kept.pop("PYTHONDONTWRITEBYTECODE", None)
    return kept | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"} | variables


class Process:
    """Its output goes to `log`. With `netns`, it runs in that network namespace."""

    def __init__(
        self, command, log, env=None, netns=None, cwd=ROOT, launch=subprocess.Popen, **popen_options
    ):
        self._log = Path(log)
        prefix = ["ip", "netns", "exec", netns] if netns else []
        with self._log.open("ab") as output:
            self.popen = launch(
                [*prefix, *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env or environment(),
                cwd=cwd,
                **popen_options,
            )
        self.pid = self.popen.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def descendants(self, containing=""):
        """Those whose command line contains the text."""
        found, children = [], []
        with contextlib.suppress(psutil.NoSuchProcess):  # A fork is gone before we hear of its end.
            children = psutil.Process(self.pid).children(recursive=True) if self.running else []
        for child in children:
            with contextlib.suppress(psutil.Error):
                if containing in " ".join(child.cmdline()):
                    found.append(child)
        return found

    def wait_for(self, check, timeout=120):
        """Like `eventually`, but fails at once, with the log, if the process ends."""

        def guarded():
            if not self.running:
                raise RuntimeError(f"{self.popen.args} ended:\n{self.log[-4000:]}")
            return check()

        try:
            return eventually(guarded, timeout)
        except BaseException as error:
            self.stop()
            if isinstance(error, AssertionError):
                raise AssertionError(f"{error}\n{self.log[-4000:]}") from None
            raise

    def send_signal(self, number):
        self.popen.send_signal(number)

    def wait(self, timeout=60):
        return self.popen.wait(timeout)

    def stop(self, number=signal.SIGKILL, timeout=20):
        """End it, and whatever it started."""
        descendants = self.descendants()
        self.send_signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(timeout)
        for process in (self.popen, *descendants):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.wait()
