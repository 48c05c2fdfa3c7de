"""The code that is shipped into replicas works with the oldest msgpack that Ray allows."""

import os
import subprocess
import sys

import pytest

from tests.support.packages import install_elsewhere

_TESTS = [
    "tests/unit/ray_compat/test_handle_values.py",
    "tests/unit/wire/test_link.py::test_a_refused_request_runs_once_when_the_other_worker_frees_a_slot",
]
_RUN = """
import sys, msgpack, pytest
assert ".".join(map(str, msgpack.version)) == sys.argv[1], msgpack.version
sys.exit(pytest.main(["-qx", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


# On a recent Python, 1.0.0 is pure Python and 1.0.7 is compiled.
@pytest.mark.parametrize("version", ["1.0.0", "1.0.7"])
def test_values_and_frames_travel_with_an_old_msgpack(version, tmp_path, pytestconfig):
    install_elsewhere(f"msgpack=={version}", tmp_path)
    done = subprocess.run(
        [sys.executable, "-c", _RUN, version, *_TESTS],
        cwd=pytestconfig.rootpath,
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
