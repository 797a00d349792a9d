"""The shipping worker's tests: hours of retries and outages, with no broker and no real time."""

import pytest
import shipping
import trio

import moonlink
from moonlink import nats

pytestmark = pytest.mark.nats_peer(jetstream=True)


class Courier:
    """Takes ten seconds over a booking, and fails as often as it is told to."""

    def __init__(self):
        self.failures = 0
        self.calls, self.booked = [], []

    async def book(self, order_id):
        self.calls.append(round(trio.current_time()))
        await trio.sleep(10)
        if len(self.calls) <= self.failures:
            raise ConnectionError("the courier is away")
        self.booked.append(order_id)


@pytest.fixture
def courier():
    return Courier()


@pytest.fixture
async def nc(nats_peer, courier):
    """The client that the worker runs on."""
    async with (
        nats.connect(dial=nats_peer.dial, reconnect=moonlink.Reconnect(max_delay=30)) as nc,
        trio.open_nursery() as nursery,
    ):
        await nursery.start(shipping.serve, nc, courier.book)
        yield nc
        nursery.cancel_scope.cancel()


async def pay(nc, order):
    await nats.JetStream(nc).publish("shipping.paid", order)


async def test_a_failed_booking_is_retried_after_a_minute(nc, courier, autojump_clock):
    courier.failures = 1
    await pay(nc, b'{"id": 7}')
    await trio.sleep(100)
    assert (courier.calls, courier.booked) == ([0, 70], [7])


async def test_an_order_that_keeps_failing_becomes_a_dead_letter(nc, courier, autojump_clock):
    courier.failures = 3
    await pay(nc, b'{"id": 7}')
    await trio.sleep(4000)
    dead = await nats.JetStream(nc).get_message("SHIPPING", subject="shipping.dead")
    assert courier.calls == [0, 70, 3680]
    assert "the courier is away" in dead.headers["Moonlink-Dead-Reason"]


async def test_an_order_is_shipped_once_through_an_outage(nc, nats_peer, courier, autojump_clock):
    await pay(nc, b'{"id": 7}')
    await trio.sleep(5)
    nats_peer.refuse()
    nats_peer.restart()
    await trio.sleep(10)
    nats_peer.resume()
    await trio.sleep(600)
    assert (courier.calls, courier.booked) == ([0], [7])


async def test_a_drain_waits_for_the_booking_under_way(nc, courier, autojump_clock):
    await pay(nc, b'{"id": 7}')
    await trio.sleep(1)
    await nc.drain()
    assert (courier.booked, round(trio.current_time())) == ([7], 10)
