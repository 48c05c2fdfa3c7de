"""Probes that start slowly, fail to start, scale by themselves, or lose an actor."""

import itertools
import sys
import time
from pathlib import Path

import ray

from tests.apps.probe import Probe, deployment

# Serve's autoscaler, hurried.
QUICK_SCALING = {
    "min_replicas": 0,
    "initial_replicas": 0,
    "max_replicas": 1,
    "target_ongoing_requests": 2,
    "metrics_interval_s": 0.5,
    "look_back_period_s": 2,
    "upscale_delay_s": 0.5,
    "downscale_delay_s": 2,
}


def fragile(version="", needs=None, broken=False, **options):
    """For `Cluster.deploy`. A replica does not start until the file `needs` exists."""
    return lambda: deployment(Fragile, **options).bind(version, needs and str(needs), broken)


class Fragile(Probe):
    def __init__(self, version, needs, broken):
        if broken:
            raise ValueError("this version cannot start")
        while needs and not Path(needs).exists():
            time.sleep(0.05)
        super().__init__(version)

    async def do_bereaved(self, _request):
        """Raises the death error of an actor that it called."""
        helper = ray.remote(num_cpus=0)(_Helper).remote()
        ray.kill(helper)
        await helper.work.remote()


class _Helper:
    def work(self):
        time.sleep(60)


# For `Cluster.in_replica`.


def shut_out(actor):
    """Have the replica's agents turn down every new link, and note when each was tried."""
    actor.knocks = []
    for agent in _agents():
        agent._listener._keys = lambda: actor.knocks.append(time.monotonic()) or []


def let_in(_actor):
    for agent in _agents():
        agent._listener._keys = lambda agent=agent: agent._keys


def gaps_between_knocks(actor):
    return [later - earlier for earlier, later in itertools.pairwise(list(actor.knocks))]


def _agents():
    installers = [m for name, m in sys.modules.copy().items() if name.endswith(".agent.install")]
    return [agent for installer in installers for agent in installer._agents.values()]
