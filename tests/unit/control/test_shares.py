"""What a gateway reports of the demand for its rate limits."""

from gateway.config.schema import Key
from gateway.control import shares


def test_keys_always_share_their_limits_and_tokens_only_while_among_the_busiest(monkeypatch):
    monkeypatch.setattr(shares, "MAX_JWT_LIMITS", 2)
    keys, asked = [Key(name="a", sha256="1" * 64, requests_per_second=1)], shares.DemandMeter()
    asked.add({"jwt 1": 1, "jwt 2": 2, "jwt 3": 3, "requests removed": 9})
    asked.advance(keys)
    assert asked.recent == {"requests a": 0, "jwt 2": 2, "jwt 3": 3}
    for _ in range(10):
        asked.advance(keys)
    assert asked.recent == {"requests a": 0}
