"""A broker that answers nothing, as Spring's simple broker does."""

import pytest
import trio

from moonlink import Outcome, Timeout, Unconfirmed
from tests.stomp.helpers import connect, leftovers, on_real_brokers

T = "/topic/a"


@pytest.fixture
def script(script):
    script.ignored = {"SEND", "SUBSCRIBE", "UNSUBSCRIBE", "ABORT", "COMMIT", "ACK"}
    script.reactions["DISCONNECT"] = lambda _: script.line.hang_up()
    return script


async def test_nothing_waits_for_a_receipt_and_nothing_is_confirmed(script, clock):
    async with script.connect(receipts=False) as client, client.subscribe(T) as subscription:
        script.line.deliver(subscription, b"1", **{"reply-to": "/topic/b"})
        message = await subscription.receive()
        tickets = [
            await client.send(T, b""),
            await client.submit(T, b""),
            await message.respond(b""),
            await client.forward(message, T),
        ]
        async with client.transaction() as transaction:
            tickets.append(await transaction.send(T, b""))
        await message.ack()
        await client.flush()
        await subscription.drain()
    assert {ticket.outcome for ticket in tickets} == {Outcome.WRITTEN}
    assert not any("receipt" in frame.headers for frame in script.line.frames)
    assert (script.line.frames[-1].command, trio.current_time()) == ("DISCONNECT", 0)


async def test_a_request_needs_only_its_reply(script, clock):
    names = {"subscription": "reply-to", "correlation-id": "correlation-id"}
    script.reactions["SEND"] = lambda request: script.line.say(
        "MESSAGE", {ours: request.headers[its] for ours, its in names.items()}, b"reply"
    )
    async with script.connect(receipts=False) as client:
        assert (await client.request(T, b"")).data == b"reply"


async def test_what_needs_a_receipt_is_refused(script, clock):
    async with script.connect(receipts=False) as client:
        for call in (
            lambda: client.send(T, b"", receipt=True),
            lambda: client.submit(T, b"", receipt=True),
            client.rtt,
            client.publisher().__aenter__,
        ):
            with pytest.raises(ValueError, match="receipts=False"):
                await call()
    assert script.line.bodies == []


async def test_a_lost_link_leaves_all_in_doubt(script, clock):
    async def produce():
        async with script.connect(receipts=False) as client:
            await client.send(T, b"")
            await client.flush()
            script.line.hang_up()
            await trio.sleep(1)

    with pytest.raises(Unconfirmed, match="1 in doubt"):
        await produce()


async def test_without_the_option_each_timeout_points_to_it(script, clock):
    async def produce():
        async with script.connect() as client:
            with pytest.raises(Timeout, match=r"connect\(receipts=False\)"):
                await client.subscribe(T).__aenter__()
            assert trio.current_time() == 30
            with pytest.raises(Timeout, match=r"connect\(receipts=False\)"):
                await client.send(T, b"", receipt=True)
            await client.send(T, b"")

    with pytest.raises(Unconfirmed, match=r"close_timeout.*connect\(receipts=False\)"):
        await produce()


async def test_a_broker_that_has_answered_before_is_not_suspected(script, clock):
    script.ignored = {"SEND"}
    async with script.connect() as client:
        await client.flush()
        with pytest.raises(Timeout) as caught:
            await client.send(T, b"", receipt=True)
    assert "receipts=False" not in str(caught.value)


@on_real_brokers
async def test_leaving_loses_nothing_that_was_written(broker, queue):
    async with connect(broker, receipts=False) as client:
        for number in range(150):
            await client.submit(queue, b"%d" % number)
    assert len(await leftovers(broker, queue, 150)) == 150
