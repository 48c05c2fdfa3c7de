"""An ingress that calls a child, and tells which agent ran the request and which the call."""

import logging
import traceback

from tests.apps.probe import Probe, deployment

errors = []  # what the replica has logged since they were last taken


def build():
    scaling = {"max_replicas": 1, "look_back_period_s": 1, "metrics_interval_s": 0.2}
    ingress = deployment(ServedBy, autoscaling_config=scaling, logging_config={})
    return ingress.bind(deployment(Child).bind())


def agent():
    """The package of the agent whose call this is, or None if Serve made the call."""
    modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None))
    return next((name.partition(".")[0] for name in modules if name.endswith(".agent.call")), None)


def note_errors():
    def note(message, *_, **__):
        errors.append(f"{message}\n{traceback.format_exc()}")

    logging.getLogger("ray.serve").error = logging.getLogger("asyncio").error = note


def take_errors():
    return [errors.pop() for _ in range(len(errors))]


class ServedBy(Probe):
    def __init__(self, child):
        super().__init__("")
        self.child, self.streaming = child, child.options(stream=True)
        note_errors()

    async def describe(self, _request):
        request = agent()
        call, logged = await self.child.remote()
        items = [item async for item in self.streaming.count.remote()]
        return {"request": request, "call": call, "items": items, "errors": logged + take_errors()}


class Child:
    def __init__(self):
        note_errors()

    async def __call__(self):
        # A tuple is pickled, which takes more of Ray's names than a plain value does.
        return agent(), take_errors()

    async def count(self):
        yield 1
        yield 2
