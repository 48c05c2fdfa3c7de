"""The schema, the reference and the guides say what the code does."""

import json
import re
import runpy

import jsonschema
import pytest
import yaml
from click.testing import CliRunner
from PIL import Image

from gateway import cli
from gateway.config.load import load
from gateway.config.settings import TOKEN_VARIABLES
from tests.support.authority import Authority
from tests.support.process import ROOT

SCHEMA = json.loads((ROOT / "docs/gateway.schema.json").read_text())
GENERATOR = runpy.run_path(str(ROOT / "docs/generate.py"))
REFERENCE = "".join(page.read_text() for page in GENERATOR["PAGES"])
GUIDES = ("access", "traffic", "network", "sessions", "clusters", "llm")
RECIPES = [
    recipe
    for guide in GUIDES
    for recipe in re.findall(r"```yaml\n(.*?)```", (ROOT / f"docs/{guide}.md").read_text(), re.S)
]


@pytest.mark.parametrize("page", GENERATOR["PAGES"], ids=lambda page: page.name)
def test_the_generated_tables_are_current(page):
    assert page.read_text() == GENERATOR["updated"](page), "run: python docs/generate.py"


def test_the_readmes_chart_is_current():
    with Image.open(GENERATOR["README_CHART"]) as published:
        is_current = published.tobytes() == GENERATOR["readme_chart"]().tobytes()
    assert is_current, "run: python docs/generate.py"


def test_the_published_schema_is_current():
    printed = CliRunner().invoke(cli.commands, ["check", "--schema"]).output
    assert json.loads(printed) == SCHEMA, "run: gateway check --schema > docs/gateway.schema.json"


@pytest.mark.parametrize(
    "path",
    [
        "examples/gateway.yaml",
        "examples/plugins/gateway.yaml",
        "tests/unit/config/data/gateway-v1.yaml",
        "tests/unit/config/data/guards.yaml",
    ],
)
def test_the_schema_accepts_the_samples(path):
    jsonschema.validate(yaml.safe_load((ROOT / path).read_text()), SCHEMA)


def test_the_schema_takes_off_as_editors_read_it():
    jsonschema.validate({"tls": "off"}, SCHEMA)
    jsonschema.validate({"apps": {"a": {"cors": "off", "timeout": "off"}}}, SCHEMA)


@pytest.mark.parametrize(
    "text",
    [
        "aps: {}",
        "tls:",
        "apps: {a: {via: air}}",
        "apps: {a: {timeout: soon}}",
        "keys: [{burst: 1}]",
    ],
)
def test_the_schema_marks_mistakes(text):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(text), SCHEMA)


def test_the_reference_has_every_name_option_and_variable():
    sections = [SCHEMA, *SCHEMA["$defs"].values()]
    names = {name for section in sections for name in section["properties"]}
    for command in cli.commands.commands.values():
        for option in command.params:
            names.update(flag for flag in option.opts if flag.startswith("--"))
            names.update(filter(None, [option.envvar]))
    documented = set(re.findall(r"`([\w-]+)[` ]", REFERENCE))
    assert {*names, *TOKEN_VARIABLES} - documented == set()


@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
def test_a_recipe_loads(recipe, tmp_path, monkeypatch):
    for variable in re.findall(r"secret_env: (\w+)", recipe):
        monkeypatch.setenv(variable, f"secret of {variable}")
    Authority(tmp_path, "clients").issue("tls")
    (tmp_path / "gateway.yaml").write_text(recipe)
    load(tmp_path / "gateway.yaml")
    jsonschema.validate(yaml.safe_load(recipe), SCHEMA)
