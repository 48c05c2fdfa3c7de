"""A deployment that calls itself through a handle, and tells which agent ran each of the two."""

import logging
import traceback

from ray import serve

from tests.apps.probe import Probe, deployment


def build():
    scaling = {"min_replicas": 1, "max_replicas": 1, "look_back_period_s": 1}
    options = {"autoscaling_config": scaling | {"metrics_interval_s": 0.2}, "logging_config": {}}
    return deployment(ServedBy, **options).bind()


def agent():
    """The package of the agent whose call this is, or None if Serve made the call."""
    modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None))
    return next((name.partition(".")[0] for name in modules if name.endswith(".agent.call")), None)


class ServedBy(Probe):
    def __init__(self):
        super().__init__("")
        self.errors = []
        self.handle = None
        logging.getLogger("ray.serve").error = logging.getLogger("asyncio").error = self.note_error

    def note_error(self, message, *_, **__):
        self.errors.append(f"{message}\n{traceback.format_exc()}")

    async def describe(self, _request):
        self.handle = self.handle or serve.get_app_handle(serve.get_replica_context().app_name)
        request = agent()
        # A set is pickled, which takes more of Ray's names than a plain value does.
        (call,) = await self.handle.call.remote()
        items = [item async for item in self.handle.options(stream=True).count.remote()]
        errors, self.errors = self.errors, []
        return {"request": request, "call": call, "items": items, "errors": errors}

    async def call(self):
        return {agent()}

    async def count(self):
        yield 1
        yield 2
