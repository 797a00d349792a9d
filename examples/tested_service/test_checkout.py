"""The checkout service's tests, which need no broker, no socket and no real time.

Install pytest-trio, and run ``pytest`` in this directory. ``nats_peer`` comes with moonlink.
``autojump_clock`` skips every wait, but only in a test that names it among its own arguments.
"""

import checkout
import pytest
import trio

import moonlink
from moonlink import nats

HOUR = 3600


@pytest.fixture
async def nc(nats_peer):
    """A client for the test, and the service running on one of its own."""
    options = {"dial": nats_peer.dial, "reconnect": moonlink.Reconnect(max_delay=30)}
    async with (
        nats.connect(**options) as services_client,
        nats.connect(**options) as tests_client,
        trio.open_nursery() as nursery,
    ):
        await nursery.start(checkout.serve, services_client)
        yield tests_client
        nursery.cancel_scope.cancel()


async def place_order(nc):
    reply = await nc.request("checkout.order", b"order 42", timeout=2 * HOUR)
    reply.raise_for_error()
    return reply.data


async def approve_payments(nc, *, task_status):
    async with nc.subscribe("payments.approve") as payments:
        task_status.started()
        async for payment in payments:
            await payment.respond(b"approved " + payment.data)


async def test_an_approved_order(nc, nursery, autojump_clock):
    await nursery.start(approve_payments, nc)
    assert await place_order(nc) == b"approved order 42"


async def test_with_no_payment_service_it_is_safe_to_try_again(nc, autojump_clock):
    with pytest.raises(nats.ServiceError, match="nothing was paid"):
        await place_order(nc)


async def test_it_waits_an_hour_for_an_approval(nc, autojump_clock):
    async with nc.subscribe("payments.approve"):
        with pytest.raises(nats.ServiceError, match="may have been taken"):
            await place_order(nc)
    assert trio.current_time() == HOUR


async def test_it_serves_again_after_an_outage(nc, nats_peer, nursery, autojump_clock):
    await nursery.start(approve_payments, nc)

    nats_peer.refuse()
    nats_peer.cut()
    await trio.sleep(600)
    assert nc.state is moonlink.State.RECONNECTING

    nats_peer.resume()
    await trio.sleep(60)  # Longer than either client waits between attempts.
    assert await place_order(nc) == b"approved order 42"
