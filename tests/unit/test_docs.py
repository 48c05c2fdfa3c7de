import re

import pytest

from tests.support.process import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_promise_names_a_test_that_exists():
    named = set(re.findall(r"\btest_\w+", (ROOT / "docs/testing.md").read_text()))
    files = list((ROOT / "tests").rglob("test_*.py"))
    sources = "\n".join(path.read_text() for path in files)
    assert named
    assert named <= {*re.findall(r"def (test_\w+)", sources), *(path.stem for path in files)}


def test_the_readme_quotes_its_ratios_from_the_performance_page():
    speed = (ROOT / "README.md").read_text().partition("## Speed")[2].partition("\n## ")[0]
    quoted = set(re.findall(r"\d+\.\d+", speed))
    measured = re.findall(r"(\d+\.\d+) \(", (ROOT / "docs/performance.md").read_text())
    assert quoted
    assert quoted - set(measured) == set()
