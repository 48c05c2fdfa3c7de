import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping

_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_VALUE = re.compile(r"[\t -~\x80-\xff]*")
# Serve reads these with `_` for any `-`, so a plug-in must find them in every spelling.
_STEERING = ("serve-multiplexed-model-id", "x-session-id")


class Headers(MutableMapping[str, str]):
    """Headers, or gRPC metadata. Names ignore case, and values are Latin-1, as in ASGI servers."""

    def __init__(self, headers: Mapping[str, str] | Iterable[tuple[str, str]] = ()) -> None:
        if isinstance(headers, Headers):
            headers = headers._pairs
        pairs = headers.items() if isinstance(headers, Mapping) else headers
        self._pairs: list[tuple[str, str]] = [_checked(name, value) for name, value in pairs]

    def __getitem__(self, name: str) -> str:
        """All of the name's values, joined by commas, so that a second one cannot go unseen."""
        if values := self.get_all(name):
            return ", ".join(values)
        raise KeyError(name)

    def __setitem__(self, name: str, value: str) -> None:
        pair = _checked(name, value)
        self._remove(name)
        self._pairs.append(pair)

    def __delitem__(self, name: str) -> None:
        if not self._remove(name):
            raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(dict(self._pairs))

    def __len__(self) -> int:
        return len(dict(self._pairs))

    def __repr__(self) -> str:
        # Without the values, which may be credentials.
        return f"<Headers {', '.join(self)}>"

    def get_all(self, name: str) -> list[str]:
        name = name.lower()
        if (dashed := name.replace("_", "-")) in _STEERING:
            return [value for key, value in self._pairs if key.replace("_", "-") == dashed]
        return [value for key, value in self._pairs if key == name]

    def add(self, name: str, value: str) -> None:
        """Keeps the name's other values."""
        self._pairs.append(_checked(name, value))

    def _remove(self, name: str) -> bool:
        """Also where `_` stands for `-`, because many frameworks read the two alike."""
        name, before = name.lower().replace("_", "-"), len(self._pairs)
        self._pairs = [pair for pair in self._pairs if pair[0].replace("_", "-") != name]
        return len(self._pairs) < before


def from_wire(pairs: Iterable[tuple[bytes, bytes]]) -> Headers:
    headers = Headers()
    headers._pairs = [(n.decode("latin-1").lower(), v.decode("latin-1")) for n, v in pairs]
    return headers


def to_wire(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers._pairs]


def _checked(name: str, value: str) -> tuple[str, str]:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a header's name")
    if not _VALUE.fullmatch(value):
        raise ValueError(f"the value of {name} has a control character, or is not Latin-1")
    return name.lower(), value
