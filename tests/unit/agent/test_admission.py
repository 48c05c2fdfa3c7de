"""Who gets a freed slot: workers in line, in order, and Serve's routers in turns with them."""

from gateway.agent.admission import Admission
from tests.unit.agent.replica import Slots, on_a_loop, turns, until


class Claimant:
    limit = 0

    def __init__(self):
        self.grants = []

    def grant(self, more_room):
        self.grants.append(more_room)


def full(capacity):
    slots = Slots(capacity)
    admission = Admission(slots, lambda: None)
    assert [admission.try_acquire() for _ in range(capacity + 1)] == [True] * capacity + [False]
    return slots, admission


@on_a_loop
async def test_freed_slots_go_to_the_line_in_order():
    slots, admission = full(2)
    first, second = Claimant(), Claimant()
    for claimant in (first, second, first):
        admission.join_line(claimant)
    admission.release()
    await turns()
    assert (first.grants, second.grants) == ([False], [])
    admission.release()
    await turns()
    assert (first.grants, second.grants, slots.load) == ([False], [False], 2)


@on_a_loop
async def test_nobody_gets_a_slot_while_the_replica_is_reconfigured():
    slots, admission = full(1)
    with admission.reconfiguring():
        admission.release()
        assert not admission.try_acquire()
        admission.join_line(claimant := Claimant())
        await turns()
        assert (claimant.grants, slots.load) == ([], 0)
    await until(lambda: claimant.grants)


@on_a_loop
async def test_a_newcomer_does_not_pass_the_line():
    _, admission = full(2)
    admission.join_line(claimant := Claimant())
    admission.release()
    admission.release()
    assert not admission.try_acquire()
    await turns()
    assert claimant.grants == [True]
    assert admission.try_acquire()


@on_a_loop
async def test_a_slot_is_not_kept_for_a_claimant_that_left():
    slots, admission = full(1)
    admission.join_line(claimant := Claimant())
    await turns()
    admission.leave_line(claimant)
    admission.release()
    await turns()
    assert (claimant.grants, slots.load) == ([], 0)


@on_a_loop
async def test_a_waiting_router_and_the_line_take_the_last_slot_in_turns():
    slots, admission = full(1)
    admission.join_line(claimant := Claimant())
    for turn in range(3):
        admission.on_router_waiting(60)
        admission.release()
        await turns()
        assert len(claimant.grants) == turn
        assert slots.try_acquire()
        admission.on_router_admitted()
        admission.on_router_waiting(60)  # another router, whose turn it is not
        slots.release()
        await until(lambda turn=turn: len(claimant.grants) == turn + 1)
        admission.join_line(claimant)


@on_a_loop
async def test_only_the_last_slot_is_kept_for_a_router():
    _, admission = full(2)
    admission.on_router_waiting(60)
    admission.release()
    admission.release()
    assert [admission.try_acquire(), admission.try_acquire()] == [True, False]


@on_a_loop
async def test_a_router_that_stops_asking_loses_its_turn():
    _, admission = full(1)
    admission.on_router_waiting(0)
    admission.join_line(claimant := Claimant())
    admission.release()
    await until(lambda: claimant.grants)
