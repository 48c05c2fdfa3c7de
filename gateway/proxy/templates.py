"""Names a path by the route template that it matches, so that labels stay few."""

import re
from collections.abc import Iterable, Sequence

_PARAMETER = re.compile(r"\{\w+(?::(\w+))?\}")
_CONVERTERS = {"path": ".*", "int": "[0-9]+", "float": r"[0-9]+(?:\.[0-9]+)?"}


class Templates:
    def __init__(self, patterns: Iterable[tuple[Sequence[str] | None, str]]) -> None:
        self._fixed: set[str] = set()
        self._variable: list[tuple[re.Pattern[str], Sequence[str] | None, str]] = []
        for methods, template in patterns:
            if _PARAMETER.search(template):
                self._variable.append((_compile(template), methods, template))
            else:
                self._fixed.add(template)

    def match(self, method: str, path: str) -> str | None:
        """`path` is what follows the application's prefix."""
        if path in self._fixed:
            return path
        other_method = None
        for pattern, methods, template in self._variable:
            if pattern.fullmatch(path):
                if methods is None or method in methods:
                    return template
                other_method = other_method or template
        return other_method


def _compile(template: str) -> re.Pattern[str]:
    # Literal text and converter names alternate.
    parts = _PARAMETER.split(template)
    return re.compile(
        "".join(
            _CONVERTERS.get(part, "[^/]+") if index % 2 else re.escape(part)
            for index, part in enumerate(parts)
        )
    )
