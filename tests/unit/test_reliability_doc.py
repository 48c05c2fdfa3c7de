import re

from tests.support.process import ROOT


def test_every_promise_names_a_test_that_exists():
    named = set(re.findall(r"\btest_\w+", (ROOT / "docs/reliability.md").read_text()))
    sources = "\n".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert named
    assert named - set(re.findall(r"def (test_\w+)", sources)) == set()
