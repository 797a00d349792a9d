"""The publisher, which sends again what was not confirmed."""

from collections import Counter

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    ClientClosed,
    Disconnected,
    Outcome,
    PermissionDenied,
    Reconnect,
    SendBudget,
    State,
    Timeout,
    Unconfirmed,
)
from tests.stomp import brokers
from tests.stomp.helpers import connect, on

Q = "/queue/a"


async def test_what_was_not_confirmed_goes_again_in_order_and_says_so(script, clock):
    policy = Reconnect(when_down="reject")
    async with script.connect(reconnect=policy) as client, client.publisher() as publisher:
        confirmed = await publisher.send(Q, b"confirmed")
        await confirmed.confirmed()
        script.ignored = {"SEND"}
        written = await publisher.send(Q, b"written")
        await written.written()
        script.line.allow(10)
        torn = await publisher.send(Q, b"torn")
        await wait_all_tasks_blocked()
        queued = await publisher.send(Q, b"queued")
        await wait_all_tasks_blocked()
        script.ignored = set()
        script.line.hang_up()
        await client.wait_state(State.RECONNECTING)
        later = await publisher.send(Q, b"later")
        assert publisher.pending == 4
    tickets = confirmed, written, torn, queued, later
    assert script.line.bodies == [b"written", b"torn", b"queued", b"later"]
    assert {ticket.outcome for ticket in tickets} == {Outcome.CONFIRMED}
    assert [ticket.repeated for ticket in tickets] == [False, True, True, False, False]
    assert (publisher.repeated, script.line.of("SEND")[0].headers["persistent"]) == (2, "true")


async def test_the_window_bounds_what_is_out_whatever_the_budget(script, clock):
    script.ignored = {"SEND"}
    budget = SendBudget(max_items=1, when_full="reject")
    async with script.connect(budget=budget) as client, client.publisher(window=3) as publisher:
        for _ in range(3):
            await publisher.send(Q, b"")
        with trio.move_on_after(1) as waiting:
            await publisher.send(Q, b"never")
        assert (waiting.cancelled_caught, script.line.bodies) == (True, [b""] * 3)
        for frame in script.line.of("SEND"):
            script.line.confirm(frame)
    assert len(script.line.bodies) == 3


async def failure_of(client, *bodies, **options):
    tickets = []

    async def publish():
        async with client.publisher(**options) as publisher:
            tickets.extend([await publisher.send(Q, body) for body in bodies])

    with pytest.raises(Unconfirmed) as caught:
        await publish()
    return caught.value, [ticket.outcome.name for ticket in tickets]


async def test_a_refusal_is_not_sent_again_and_fails_the_exit_once(script, clock):
    script.reactions["SEND"] = lambda frame: (
        script.line.refuse(frame, "not authorized") if frame.body else script.line.confirm(frame)
    )
    async with script.connect(reconnect=Reconnect()) as client:
        error, outcomes = await failure_of(client, b"", b"bad", b"worse", b"")
    assert outcomes == ["CONFIRMED", "REJECTED", "REJECTED", "CONFIRMED"]
    assert (type(error.__cause__), "2 message(s) refused" in str(error)) == (PermissionDenied, True)


async def test_a_stopped_publisher_takes_nothing_more_and_its_exit_still_raises(script, clock):
    async def publish(client):
        async with client.publisher() as publisher:
            await (await publisher.send(Q, b"bad")).wait()
            with pytest.raises(PermissionDenied) as caught:
                await publisher.send(Q, b"next")
            assert caught.value.outcome is Outcome.NOT_SENT

    script.reactions["SEND"] = lambda _: script.line.say("ERROR", {"message": "access refused"})
    async with script.connect() as client:
        with pytest.raises(Unconfirmed, match="1 in doubt"):
            await publish(client)
    assert script.line.bodies == [b"bad"]


async def test_a_message_that_ends_every_link_is_given_up(script, clock):
    script.reactions["SEND"] = lambda _: script.line.hang_up()
    async with script.connect(reconnect=Reconnect()) as client:
        error, outcomes = await failure_of(client, b"poison")
    assert (outcomes, "5 links in a row" in str(error)) == (["WRITTEN"], True)
    assert sum(len(line.bodies) for line in script.lines) == 5


async def test_receipts_that_overtake_it_do_not_keep_it_going(script, clock):
    async def publish(client):
        async with client.publisher() as publisher:
            await publisher.send(Q, b"poison")
            while True:
                await publisher.send(Q, b"")
                await trio.sleep(1)

    def react(frame):
        if not frame.body:
            script.line.confirm(frame)
            script.line.hang_up()

    script.reactions["SEND"] = react
    async with script.connect(reconnect=Reconnect()) as client:
        with pytest.raises(Disconnected, match="5 links in a row"):
            await publish(client)


async def test_the_clients_flush_and_drain_cover_its_messages(script, clock):
    async with script.connect() as client, client.publisher() as publisher:
        first = await publisher.send(Q, b"")
        await client.flush()
        assert first.outcome is Outcome.CONFIRMED
        for _ in range(200):
            await publisher.send(Q, b"")
        await client.drain()
    assert len(script.line.bodies) == 201


async def test_it_waits_for_a_receipt_no_longer_than_its_timeout(script, clock):
    script.ignored = {"SEND"}
    async with script.connect() as client:
        async with client.publisher(timeout=10):
            await trio.sleep(100)  # With nothing to confirm, no time runs.
        error, outcomes = await failure_of(client, b"", timeout=10)
        assert (type(error.__cause__), outcomes, trio.current_time()) == (Timeout, ["WRITTEN"], 110)


async def test_it_ends_with_a_client_that_does_not_reconnect(script, clock):
    script.reactions["SEND"] = lambda _: script.line.hang_up()
    async with script.connect() as client:
        error, _ = await failure_of(client, b"")
        assert (error.in_doubt, trio.current_time()) == (1, 0)
        await client.aclose()


async def test_leaving_by_cancellation_ends_the_tickets_and_the_task(script, clock, caplog):
    async with script.connect() as client:
        script.ignored = {"SEND"}
        with trio.move_on_after(1):
            async with client.publisher() as publisher:
                ticket = await publisher.send(Q, b"")
        assert (ticket.done, ticket.error.outcome_unknown) == (True, True)
        assert "1 in doubt" in caplog.text
        with pytest.raises(ClientClosed, match="block has ended"):
            await publisher.send(Q, b"")
        [supervisor] = trio.lowlevel.current_task().child_nurseries[-1].child_tasks
        assert supervisor.name == "moonlink.supervisor"


@on("activemq", real=True)
async def test_a_denied_message_is_rejected_by_the_real_broker(broker):
    async with connect(broker, user="reader", reconnect=Reconnect()) as client:
        _, outcomes = await failure_of(client, b"")
    assert outcomes == ["REJECTED"]


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", brokers.LAUNCHERS)
def test_ten_thousand_messages_survive_three_restarts(name):
    async def main(broker):
        tickets = []
        async with (
            # A RabbitMQ that has only just started may be too busy for a first handshake.
            connect(broker, reconnect=Reconnect(initial=True)) as client,
            client.publisher(timeout=120) as publisher,
        ):
            for number in range(10_000):
                tickets.append(await publisher.send(Q, b"%d" % number))
                if number in (2500, 5000, 7500):
                    # The clean stop comes first, so that the new queue itself is on the disk.
                    broker.process.terminate() if number == 2500 else broker.process.kill()
                    while broker.process.poll() is None:
                        await trio.sleep(0.05)
                    broker.start()  # In this thread, as a broker dies with the one that started it.
        arrived = Counter()
        async with connect(broker) as client, client.subscribe(Q, prefetch=2000) as subscription:
            await client.send(Q, b"-1", persistent=True)
            while not arrived[-1]:
                message = await subscription.receive()
                arrived[int(message.data)] += 1
                await message.ack()
        return tickets, arrived

    try:
        with brokers.LAUNCHERS[name]() as broker:
            tickets, arrived = trio.run(main, broker)
    except brokers.BrokerMissing as missing:
        pytest.skip(str(missing))
    assert set(arrived) == set(range(-1, 10_000))
    assert all(tickets[number].repeated for number, count in arrived.items() if count > 1)
    assert any(ticket.repeated for ticket in tickets)
