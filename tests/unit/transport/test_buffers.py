from gateway.config.schema import Limits
from gateway.transport.memory import BufferAccount

MIB = 2**20


class Holder:
    failure = None

    def shed(self, failure):
        assert self.failure is None
        self.failure = failure


def test_the_largest_queued_body_is_shed_and_not_the_newcomer():
    account, (small, large, new) = BufferAccount(Limits(max_queued_bytes=100)), holders(3)
    for holder, size in ((small, 20), (large, 70), (new, 15)):
        account.hold_request(holder, size, queued=True)
    assert shed(small, large, new) == [large]
    assert (account.queued_bytes, account.request_bytes) == (35, 35)


def test_among_equals_the_newcomer_is_shed():
    account, everyone = BufferAccount(Limits(max_queued_bytes=100)), holders(3)
    for holder in everyone:
        account.hold_request(holder, 50, queued=True)
    assert shed(*everyone) == everyone[2:]


def test_a_body_that_has_left_the_queue_counts_only_among_all_requests():
    limits = Limits(max_queued_bytes=100, max_grpc_message=MIB, max_websocket_message=2 * MIB)
    account, (first, second) = BufferAccount(limits), holders(2)
    account.hold_request(first, 100, queued=True)
    account.hold_request(first, 6 * MIB)
    assert (account.queued_bytes, shed(first)) == (0, [])
    account.hold_request(second, 5 * MIB)
    assert (account.request_bytes, shed(first, second)) == (5 * MIB, [first])


def test_a_response_over_the_budget_stays_only_while_it_is_alone():
    account, (large, small) = BufferAccount(Limits(total_response_buffer=100)), holders(2)
    account.hold_response(large, 500)
    assert shed(large) == []
    account.hold_response(small, 1)
    assert (account.response_bytes, shed(large, small)) == (1, [large])


def test_a_release_sheds_nobody_after_the_limit_was_lowered():
    account, everyone = BufferAccount(Limits()), holders(3)
    for holder in everyone:
        account.hold_request(holder, 50, queued=True)
    account.limits = Limits(max_queued_bytes=10)
    account.hold_request(everyone[0], 0)
    assert (account.queued_bytes, shed(*everyone)) == (100, [])


def holders(count):
    return [Holder() for _ in range(count)]


def shed(*holders):
    return [holder for holder in holders if holder.failure]
