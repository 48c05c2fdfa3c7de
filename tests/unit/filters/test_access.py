import pytest

from tests.unit.agent.replica import on_a_loop
from tests.unit.rig import ADMITTED, TRICKLE, Plane, verdict

ONE_EACH = {"per_address": {"requests_per_second": TRICKLE}}


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("10.1.2.3", ADMITTED),
        ("::ffff:10.1.2.3", ADMITTED),
        ("2001:db8::1", ADMITTED),
        ("11.0.0.1", 403),
        ("2001:db9::1", 403),
        ("unknown", 403),
    ],
)
@on_a_loop
async def test_allow(address, expected):
    plane = Plane({"apps": {"app": {"allow": ["10.0.0.0/8", "2001:db8::/32"]}}})
    assert verdict(plane, address=address) == expected


@on_a_loop
async def test_only_a_trusted_proxy_can_say_who_the_client_is():
    plane = Plane({"apps": {"app": {"allow": ["10.0.0.1"]}}, "trusted_proxies": ["192.0.2.1"]})
    assert verdict(plane, {"x-forwarded-for": "10.0.0.1"}, address="192.0.2.1") == ADMITTED
    assert verdict(plane, {"x-forwarded-for": "10.0.0.1"}, address="192.0.2.2") == 403
    assert verdict(plane, {"x-forwarded-for": "10.0.0.1, 11.0.0.1"}, address="192.0.2.1") == 403


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("10.0.0.1", "10.0.0.1", 429),
        ("10.0.0.1", "::ffff:10.0.0.1", 429),
        ("10.0.0.1", "10.0.0.2", ADMITTED),
        ("2001:db8:0:1::1", "2001:db8:0:1:ffff::2", 429),
        ("2001:db8:0:1::1", "2001:db8:0:2::1", ADMITTED),
    ],
)
@on_a_loop
async def test_what_counts_as_one_address(first, second, expected):
    plane = Plane({"apps": {"app": ONE_EACH}})
    assert (verdict(plane, address=first), verdict(plane, address=second)) == (ADMITTED, expected)


@on_a_loop
async def test_each_application_has_its_own_limit_or_turns_it_off():
    plane = Plane({"apps": {"*": ONE_EACH, "c": {"per_address": "off"}}}, ("a", "b", "c"))
    statuses = [verdict(plane, path=f"/{app}") for app in "aabbcc"]
    assert statuses == [ADMITTED, 429, ADMITTED, 429, ADMITTED, ADMITTED]
