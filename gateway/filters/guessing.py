"""Throttles wrong credentials by address, without locking out the others behind that address.

A refusal slows a guesser only if a right guess is refused too. So once an address has tried too
many different keys, it gets no verdict on any that it has not tried before. Keys that it has used
go on working, and a client that repeats one stale key is not guessing.
"""

from gateway.base.rates import Buckets
from gateway.base.shared import fingerprint
from gateway.filters.per_address import address_limit
from gateway.proxy.client_address import subscriber

PER_SECOND = 1
BURST = 20


class Guessing:
    def __init__(self, buckets: Buckets, keys_version: int) -> None:
        """A change to the keys forgives everyone, as their clients may have been early."""
        self._buckets = buckets
        self._refusals = f"refusals {keys_version}"
        # Apart, because on an open application an unknown credential is often the application's.
        self._guesses = {guarded: f"guesses {guarded} {keys_version}" for guarded in (False, True)}

    def try_key(self, host: str, digest: bytes, is_right: bool, guarded: bool) -> float:
        """Returns 0 if this address may learn whether the key is right, or the seconds to wait."""
        mark = fingerprint(subscriber(host).encode() + digest)
        if not self._buckets.is_marked(mark):
            limit = address_limit(self._buckets, self._guesses[guarded], PER_SECOND, BURST, host)
            if wait := limit.time_until_room() if is_right else limit.take():
                return wait
            self._buckets.mark(mark)
        return 0.0

    def count_refusal(self, host: str) -> float:
        """Returns 0, or the seconds that this address should wait before it tries again."""
        return address_limit(self._buckets, self._refusals, PER_SECOND, BURST, host).take()
