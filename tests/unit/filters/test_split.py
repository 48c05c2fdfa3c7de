import random
from collections import Counter

import pytest

from gateway.filters.split import Split

SESSIONS = [f"user-{number}" for number in range(4000)]


def split(**percentages):
    return Split("app", percentages, random.Random(1).random)


@pytest.mark.parametrize("sessions", [SESSIONS, [""] * 4000], ids=["sessions", "no sessions"])
def test_a_split_follows_its_percentages(sessions):
    counts = Counter(map(split(a=70, b=25, c=5, never=0).choose, sessions))
    assert counts == pytest.approx({"a": 2800, "b": 1000, "c": 200}, abs=80)


def test_widening_a_canary_moves_no_session_back():
    def on_canary(split):
        return {session for session in SESSIONS if split.choose(session) == "next"}

    assert on_canary(split(app=95, next=5)) < on_canary(split(next=20, app=80))


def test_every_release_sends_a_session_to_the_same_application():
    assert "".join(map(split(a=50, b=50).choose, SESSIONS[:16])) == "bbabbabaaaababbb"


def test_shares_that_were_rounded_leave_no_gap():
    assert Split("app", dict.fromkeys("abc", 33.33), lambda: 0.99999).choose("") == "c"
