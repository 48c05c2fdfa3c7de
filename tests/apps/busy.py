"""A probe that can also compute."""

import time

from tests.apps.probe import Probe


class Busy(Probe):
    async def do_compute(self, request):
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass
        return await self.describe(request)
