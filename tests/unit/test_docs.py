import importlib
import re

import pytest

from tests.support.process import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"]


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


def marks_of(thing):
    marks = getattr(thing, "pytestmark", [])
    return {mark.name for mark in (marks if isinstance(marks, list) else [marks])}


def test_every_promise_names_a_test_that_ci_runs():
    script = (ROOT / ".ci/run").read_text()
    assert {"test", "test-ci"} <= {*re.findall(r"^make (\S+)$", script, re.MULTILINE)}
    named = set(re.findall(r"\btest_\w+", (ROOT / "docs/testing.md").read_text()))
    run = set()
    for path in (ROOT / "tests").rglob("test_*.py"):
        tests = set(re.findall(r"def (test_\w+)", path.read_text()))
        for name in named & (tests | {path.stem}):
            module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            marks = marks_of(module) | marks_of(getattr(module, name, None))
            if "skip" not in marks and ("ci" in marks or not marks & {"slow", "kubernetes", "llm"}):
                run.add(name)
    assert named
    assert named - run == set(), "These do not exist, or lack the mark `ci`."


def test_the_readme_quotes_its_figures_from_the_measurements():
    speed = (ROOT / "README.md").read_text().partition("## Speed")[2].partition("\n## ")[0]
    page = (ROOT / "docs/performance.md").read_text()
    figure = r"\d+[.,]\d+(?:\N{MULTIPLICATION SIGN}| ms)?"
    quoted = set(re.findall(figure, speed))
    assert quoted
    assert quoted - set(re.findall(rf"\| ({figure})(?= [(|])", page)) == set()


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text())
    assert {page.name for page in ROOT.glob("docs/*.md")} - set(linked) == set()
