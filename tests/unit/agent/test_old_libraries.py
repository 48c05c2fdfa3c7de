"""The code that is shipped into replicas works with the oldest libraries that Ray allows."""

import os
import subprocess
import sys

import pydantic.v1
import pytest

from gateway.agent.llm_call import as_answer
from tests.support.packages import install_elsewhere

_TESTS = [
    "tests/unit/ray_compat/handles/test_values.py",
    "tests/unit/wire/test_link.py::test_a_refused_request_runs_once_when_the_other_worker_frees_a_slot",
]
_RUN = """
import sys, msgpack, pytest
assert ".".join(map(str, msgpack.version)) == sys.argv[1], msgpack.version
sys.exit(pytest.main(["-qx", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


# On a recent Python, 1.0.0 is pure Python and 1.0.7 is compiled.
@pytest.mark.ci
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


def test_a_model_may_answer_with_an_object_of_pydantic_1():
    class Answer(pydantic.v1.BaseModel):
        choices: tuple[int, ...]

    assert as_answer(Answer(choices=(1,))) == {"choices": [1]}
