"""Every guard, against every way round it. tests/unit/filters has the ways through /v1."""

import pytest

from tests.support.policy import check_that_no_way_gets_round

GUARDS = ["key", "jwt", "allow", "per_address", "forward_auth", "plug-in"]


@pytest.mark.parametrize("guard", GUARDS)
def test_no_way_gets_round_a_guard(door, configure, provider, journal, guard, via):
    check_that_no_way_gets_round(guard, door, configure, provider, journal, via)
