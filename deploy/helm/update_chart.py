"""Writes the chart's files that come from others: Helm reads nothing outside a chart's folder."""

import json
from pathlib import Path
from typing import Any

import yaml

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

# The gateway reads every scalar as text, so it takes `burst: "10"` and `name: 2024` too.
_ALSO_WRITTEN_AS = {
    "string": {"type": ["string", "number", "boolean"]},
    "integer": {"type": ["integer", "string"], "pattern": r"^\s*\+?[0-9_]+(\.0+)?\s*$"},
    "number": {"type": ["number", "string"], "pattern": r"^\s*\+?[0-9_.]+([eE][-+]?[0-9]+)?\s*$"},
    "boolean": {
        "type": ["boolean", "string", "integer"],
        "pattern": "(?i)^(true|false|yes|no|on|off|[01tfyn])$",
    },
}
_OFF = {"anyOf": [{"enum": [False]}, {"type": "string", "pattern": "(?i)^(off|false|no)$"}]}


def _as_the_gateway_reads(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("enum") == ["off", False]:
        return _OFF
    kind = schema.get("type")
    if isinstance(kind, str) and "enum" not in schema:
        return schema | _ALSO_WRITTEN_AS.get(kind, {})
    return schema


def files() -> dict[str, str]:
    """Their contents, by their paths in the chart."""
    published = (ROOT / "docs/gateway.schema.json").read_text()
    config = json.loads(published, object_hook=_as_the_gateway_reads)
    values = yaml.safe_load((HERE / "values.schema.yaml").read_text())
    values["$comment"] = "Written by deploy/helm/update_chart.py."
    values["$defs"] = config.pop("$defs")
    values["$defs"]["Key"]["oneOf"] = [{"required": [name]} for name in ("secret_env", "sha256")]
    values["properties"]["config"] = config
    return {
        "values.schema.json": json.dumps(values, indent=2) + "\n",
        "files/alerts.yaml": (ROOT / "deploy/monitoring/alerts.yaml").read_text(),
    }


if __name__ == "__main__":
    for name, text in files().items():
        (HERE / "serve-gateway" / name).write_text(text)
