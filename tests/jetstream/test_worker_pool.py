"""The example's pool, under the faults that it claims to ride out."""

import runpy
import signal

import pytest
import trio

from moonlink import State, nats
from tests.jetstream.helpers import durable, newest, reaches, store
from tests.support import eventually
from tests.support.run_examples import EXAMPLES

pytestmark = newest


@pytest.fixture
def serve():
    return runpy.run_path(str(EXAMPLES / "worker_pool.py"))["serve"]


@pytest.mark.parametrize("fault", ["cut", "restart"])
async def test_it_survives_a_fault_and_a_failing_job(serve, js, server, proxy, fault):
    done, failed, paused = set(), set(), trio.Event()

    async def handle(job):
        if job == b"3" and not failed:
            failed.add(job)
            raise KeyError
        done.add(int(job))
        if len(done) == 10 and not paused.is_set():
            proxy.pause()  # so that this job's ack is cut off
            paused.set()

    await durable(js, ack_wait=0.5, max_deliver=50)
    await store(js, 30)
    async with nats.connect(proxy.url) as nc, trio.open_nursery() as nursery:
        consumer = await nats.JetStream(nc).consumer("S", "c")
        nursery.start_soon(serve, consumer, handle)
        await paused.wait()
        await trio.testing.wait_all_tasks_blocked()
        if fault == "restart":
            await server.restart()
        proxy.cut()
        proxy.resume()
        await eventually(lambda: len(done) == 30)
        await reaches(consumer, num_pending=0, num_ack_pending=0)
        signal.raise_signal(signal.SIGINT)
    assert done == set(range(30))


async def test_it_stops_in_an_outage_and_the_client_exits_cleanly(serve, js, proxy, caplog):
    async def handle(job):
        proxy.refuse()
        proxy.cut()
        await nc.wait_state(State.RECONNECTING)
        signal.raise_signal(signal.SIGTERM)

    serve.__globals__["SHUTDOWN_TIMEOUT"] = 0.2
    observer = await durable(js, max_deliver=5)
    await store(js, 1)
    async with nats.connect(proxy.url) as nc:
        await serve(await nats.JetStream(nc).consumer("S", "c"), handle)
    assert "out of time" in caplog.text
    assert (await observer.info()).num_ack_pending == 1
