"""A failed commit says whether its outcome is known."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    BrokerError,
    ClientClosed,
    Disconnected,
    MoonlinkError,
    Outcome,
    Reconnect,
    State,
    Timeout,
)
from tests.stomp.helpers import take
from tests.stomp.scripted import Script

Q = "/queue/a"


def commands(line):
    """The frames of transactions, which the markers of flush are not."""
    return [f.command for f in line.frames if f.headers.get("transaction", "").startswith("tx")]


async def failure_of(client, body=None):
    """Commit one send and whatever ``body`` adds, and return the error that this must raise."""

    async def transact():
        async with client.transaction(timeout=2) as transaction:
            await transaction.send(Q, b"")
            if body is not None:
                await body(transaction)

    with pytest.raises(MoonlinkError) as caught:
        await transact()
    return caught.value


async def test_an_unknown_broker_is_asked_for_the_commits_receipt_only(script, clock):
    async with script.connect() as client:
        async with client.transaction() as transaction:
            assert (await transaction.send(Q, b"")).outcome is Outcome.WRITTEN
        with pytest.raises(ClientClosed, match="block has ended"):
            await transaction.send(Q, b"")
    frames = script.line.frames[1:4]
    assert [(frame.command, "receipt" in frame.headers) for frame in frames] == [
        ("BEGIN", False),
        ("SEND", False),
        ("COMMIT", True),
    ]


async def test_a_cancelled_block_aborts(script, clock):
    async with script.connect() as client:
        with trio.CancelScope() as scope:
            async with client.transaction() as transaction:
                await transaction.send(Q, b"")
                scope.cancel()
    assert commands(script.line) == ["BEGIN", "SEND", "ABORT"]


@pytest.mark.parametrize(
    ("reaction", "kind", "unknown"),
    [
        (lambda line, frame: line.refuse(frame), BrokerError, False),
        (lambda line, frame: line.say("ERROR"), BrokerError, True),
        (lambda line, frame: line.hang_up(), Disconnected, True),
        (lambda line, frame: None, Timeout, True),
    ],
)
async def test_a_commit_that_was_sent(script, clock, reaction, kind, unknown):
    script.reactions["COMMIT"] = lambda frame: reaction(script.line, frame)
    async with script.connect() as client:
        error = await failure_of(client)
        assert (type(error), error.outcome_unknown) == (kind, unknown)
        await client.aclose()
    assert commands(script.line) == ["BEGIN", "SEND", "COMMIT"]


async def test_a_commit_that_never_left_is_aborted(script, clock):
    async def jam(_):
        script.line.allow(10)
        await client.submit(Q, b"", timeout=100)
        await wait_all_tasks_blocked()

    async with script.connect() as client:
        assert (await failure_of(client, jam)).outcome is Outcome.NOT_SENT
        script.line.allow()
    assert commands(script.line) == ["BEGIN", "SEND", "ABORT"]


async def test_a_transaction_does_not_survive_its_link(script, clock):
    async def outlast(transaction):
        script.line.hang_up()
        await client.wait_state(State.RECONNECTING)
        await client.wait_state(State.CONNECTED)
        with pytest.raises(Disconnected) as caught:
            await transaction.send(Q, b"")
        assert caught.value.outcome is Outcome.NOT_SENT

    async with script.connect(reconnect=Reconnect()) as client:
        error = await failure_of(client, outlast)
        assert (type(error), error.outcome) == (Disconnected, Outcome.NOT_SENT)
    assert commands(script.line) == []


@pytest.mark.parametrize(
    ("reaction", "outcome"),
    [(lambda line, frame: line.refuse(frame), "REJECTED"), (lambda line, frame: None, "NOT_SENT")],
)
async def test_activemq_is_not_asked_to_commit_what_is_left(script, clock, reaction, outcome):
    script.reactions["SEND"] = lambda frame: reaction(script.line, frame)
    async with script.connect(server="ActiveMQ/5") as client:
        assert (await failure_of(client)).outcome is Outcome[outcome]
        script.line.refuse(script.line.of("SEND")[0])
    assert commands(script.line) == ["BEGIN", "SEND", "ABORT"]


async def test_a_send_that_never_left_is_not_waited_for(script, clock):
    async with script.connect(server="ActiveMQ/5") as client, client.transaction() as transaction:
        script.line.allow(0)
        await wait_all_tasks_blocked()
        with pytest.raises(Timeout):
            await transaction.send(Q, b"")
        script.line.allow()
    assert commands(script.line) == ["BEGIN", "COMMIT"]


@pytest.mark.parametrize("then", [lambda line: line.say("ERROR"), lambda line: line.hang_up()])
async def test_rabbitmqs_commit_receipt_is_not_the_last_word(script, clock, then):
    script.ignored = {"SEND"}
    script.reactions["COMMIT"] = lambda frame: (script.line.confirm(frame), then(script.line))
    async with script.connect(server="RabbitMQ/4") as client:
        assert (await failure_of(client)).outcome_unknown
        assert trio.current_time() == 0
        await client.aclose()


async def test_an_anonymous_error_aborts_an_open_transaction(script, clock):
    async def complain(_):
        script.line.say("ERROR", {"message": "something"})
        await wait_all_tasks_blocked()

    async with script.connect() as client:
        assert not (await failure_of(client, complain)).outcome_unknown
        await client.aclose()
    assert commands(script.line) == ["BEGIN", "SEND", "ABORT"]


async def test_an_ack_whose_subscription_has_ended_is_not_committed(script, clock):
    async def acknowledge(transaction):
        async with client.subscribe(Q) as subscription:
            script.line.deliver(subscription, b"1")
            await transaction.ack(await subscription.receive())

    async with script.connect() as client:
        assert (await failure_of(client, acknowledge)).outcome is Outcome.NOT_SENT
    assert commands(script.line) == ["BEGIN", "SEND", "ACK", "ABORT"]


async def test_an_abort_does_not_reopen_what_a_later_ack_covered(script, clock):
    async def acknowledge(transaction):
        await transaction.ack(first)
        await second.ack()
        raise MoonlinkError

    async with (
        script.connect(server="ActiveMQ/5") as client,
        client.subscribe(Q, ack="client") as subscription,
    ):
        script.line.deliver(subscription, b"1", b"2", b"3")
        first, second, third = await take(subscription, 3)
        await failure_of(client, acknowledge)
        await first.ack()
        async with client.transaction() as transaction:
            await transaction.ack(third)
        await third.ack()
    assert [frame.headers["id"] for frame in script.line.of("ACK")] == ["1", "2", "3"]


async def test_another_clients_message_is_refused(script, clock):
    async with script.connect() as client, client.subscribe(Q) as subscription:
        script.line.deliver(subscription, b"1")
        async with Script().connect() as other, other.transaction() as transaction:
            with pytest.raises(ValueError, match="another client"):
                await transaction.ack(await subscription.receive())


async def test_a_message_is_settled_either_in_one_transaction_or_outside_any(script, clock):
    async with script.connect() as client, client.subscribe(Q) as subscription:
        script.line.deliver(subscription, b"1", b"2")
        consumed, held = await take(subscription, 2)
        await consumed.ack()
        async with client.transaction() as transaction, client.transaction() as other:
            with pytest.raises(ValueError, match="already been settled"):
                await transaction.ack(consumed)
            await transaction.ack(held)
            await transaction.ack(held)
            with pytest.raises(ValueError, match="open transaction"):
                await held.ack(receipt=True)
            with pytest.raises(ValueError, match="open transaction"):
                await other.ack(held)
        await held.ack()
    assert [frame.headers["id"] for frame in script.line.of("ACK")] == ["1", "2"]
