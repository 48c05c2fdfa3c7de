"""The status page, as one document that may load nothing but /status."""

import base64
import functools
import hashlib
from importlib.resources import files

_FILES = ("page.html", "page.css", "elements.js", "charts.js", "graph.js", "page.js")


@functools.cache
def load() -> tuple[bytes, dict[str, str]]:
    """The response's body and headers."""
    html, style, *scripts = (files(__name__).joinpath(name).read_text("utf-8") for name in _FILES)
    script = "\n".join(scripts)
    html = html.replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
    policy = (
        f"default-src 'none'; style-src {_source(style)}; script-src {_source(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
    headers = {"content-type": "text/html; charset=utf-8", "content-security-policy": policy}
    return html.encode(), headers


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
