import os
import pickle

from gateway.ray_compat.driver.llm_apps import Outline, describe


def test_a_pickle_is_read_without_running_what_it_names(tmp_path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert Outline(pickle.dumps([Folder()])).root[0].arguments == (str(tmp_path / "made"),)
    assert not (tmp_path / "made").exists()


def test_an_unreadable_application_counts_as_customised_and_says_why():
    found = describe("app", "Ingress", b"", {"Ingress": b"not a pickle"}, {})
    assert found.customised
    assert found.error
