import re

from click.testing import CliRunner

from loadtest.__main__ import main
from tests.support.process import ROOT


def test_the_command_lists_exactly_the_benchmarks_that_the_docs_name():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    text = "\n".join(page.read_text() for page in pages)
    listing = CliRunner().invoke(main, ["--help"]).stdout.partition("Commands:")[2]
    listed = set(re.findall(r"^  (\w+)", listing, re.MULTILINE))
    assert "compare" in listed
    assert listed == set(re.findall(r"-m loadtest (\w+)", text))
