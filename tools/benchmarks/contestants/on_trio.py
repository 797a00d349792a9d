"""What moonlink's two clients share."""

from contextlib import asynccontextmanager

import trio


class _StepCounter(trio.abc.Instrument):
    """Counts the times that any task but its maker's is run."""

    def __init__(self):
        self.steps = 0
        self._own_task = trio.lowlevel.current_task()

    def before_task_step(self, task):
        self.steps += task is not self._own_task


class OnTrio:
    def run(self, scenario, job, meter):
        trio.run(scenario, job, meter)

    async def in_tasks(self, count, function):
        async with trio.open_nursery() as nursery:
            for _ in range(count):
                nursery.start_soon(function)

    @asynccontextmanager
    async def in_background(self, function, *args):
        ready = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(function, *args, ready.set)
            await ready.wait()
            yield
            nursery.cancel_scope.cancel()

    async def count_wake_ups(self, meter):
        await trio.sleep(3)  # nats-server sends its first PING a little after two seconds.
        counter = _StepCounter()
        trio.lowlevel.add_instrument(counter)
        with meter:
            await trio.sleep(5)
        trio.lowlevel.remove_instrument(counter)
        meter.figures["wake-ups"] = counter.steps
