"""The pytest options and marks that tests/ and loadtest/tests/ share."""

import ctypes.util
import gc
import platform
import shutil
import signal
import sys

import pytest
from hypothesis import settings

# Some containers forbid cached bytecode, and pytest would then rewrite every test on each run.
sys.dont_write_bytecode = False

# A shell's background job ignores SIGINT, and passes that on. Ray could then cancel no task.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# The same examples on every run, and no verdict that depends on the machine's speed.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    text = "Fail, and do not skip, a test that lacks a program, or the git history."
    parser.addoption("--require-programs", action="store_true", help=text)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imported modules live for good, and each visit of the garbage collector to them is slow."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000, 10, 10)  # as in a worker
        gc.enable()


def _is_installed(name):
    if name == "libuv1":
        return platform.machine() == "x86_64" and ctypes.util.find_library("uv")
    return shutil.which(name)


def skip_unless_required(config, reason):
    end = pytest.fail if config.getoption("--require-programs") else pytest.skip
    end(reason)


def pytest_runtest_setup(item):
    for name in (name for mark in item.iter_markers("needs") for name in mark.args):
        if not _is_installed(name):
            skip_unless_required(item.config, f"{name} is not installed")
