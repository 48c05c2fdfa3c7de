import pytest

pytest.register_assert_rewrite("tests.support.policy")

# Files for the scripted models of tests.apps.scripted.


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()
