import pytest

from tests.support.process import ROOT

pytest.register_assert_rewrite("tests.support.policy", "tests.unit.rig", "tests.unit.agent.replica")


def pytest_collection_modifyitems(items):
    """This file waits for a minute. In its own place it would run alone, after all the others."""
    first = ROOT / "tests/unit/transport/test_misbehaviour.py"
    items.sort(key=lambda item: item.path != first)


# Files for the scripted models of tests.apps.scripted.


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()
