"""The -ERRs that a real server cannot be made to send on cue, and the timing of the others."""

import enum

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    AuthenticationFailed,
    ConnectFailed,
    Disconnected,
    Outcome,
    PermissionDenied,
    Reconnect,
    State,
    nats,
)
from tests.nats.scripted import listening, msg, scripted


def denial(subject):
    return f"-ERR 'Permissions Violation for Publish to \"{subject}\"'"


@pytest.mark.parametrize(
    "text",
    [
        "Secure Connection - TLS Required",
        "Connection throttling is active. Please try again later.",
        "Failed Account Registration",
        "maximum subscriptions exceeded",
    ],
)
async def test_a_refusal_in_the_handshake_is_no_verdict_on_the_credentials(text, autojump_clock):
    async def refuse():
        server = await listener.accept()
        await server.info()
        await server.send(f"-ERR '{text}'")

    async with listening() as listener:
        listener.spawn(refuse)
        with pytest.raises(ConnectFailed, match=text) as caught:
            await nats.connect(dial=listener.dial).__aenter__()
        assert not isinstance(caught.value, AuthenticationFailed)


@pytest.mark.parametrize("text", ["Something New", "maximum subscriptions exceeded"])
async def test_an_error_is_fatal_if_the_end_follows(text, autojump_clock):
    async with scripted(reconnect=Reconnect()) as (nc, server):
        ticket = await nc.publish("a")
        await server.expect("PUB a 0")
        await server.send(f"-ERR '{text}'")
        server.cut()
        with pytest.raises(Disconnected, match=text):
            await ticket.confirmed()
        await nc.aclose()


async def test_an_error_that_the_link_survived_is_not_blamed_later(autojump_clock):
    async with scripted() as (nc, server):
        server.serve()
        await server.send("-ERR 'Something New'")
        await (await nc.publish("a")).confirmed()
        server._serving.cancel()
        server.cut()
        await nc.wait_state(State.CLOSED)
        with pytest.raises(Disconnected) as caught:
            await nc.flush()
        assert "Something New" not in str(caught.value)
        await nc.aclose()


@pytest.mark.parametrize("attempt", range(8))  # trio varies the order of reader and writer.
async def test_last_words_are_heard_even_if_the_writer_meets_the_end_first(attempt, autojump_clock):
    async with scripted(buffer_size=1000) as (nc, server):
        async with server.entering(nc.subscribe("a")) as (sub, sid):
            ticket = await nc.publish("a", bytes(5000))
            await wait_all_tasks_blocked()
            server.spawn(server.send, msg("a", sid, b"last"), "-ERR 'Maximum Payload Violation'")
            while not server.stream._outgoing.data and not sub.pending:
                await trio.lowlevel.checkpoint()
            server.cut()
            with pytest.raises(Disconnected, match="Maximum Payload Violation"):
                await ticket.confirmed()
            assert (await sub.receive()).data == b"last"
        await nc.aclose()


async def test_capitalisation_does_not_matter(autojump_clock):
    async with scripted() as (nc, server):
        ticket = await nc.publish("A")
        await server.expect("PUB A 0")
        await server.send("-ERR 'permissions violation for publish to \"A\"'")
        assert await ticket.wait() is Outcome.REJECTED
        server.serve()
        await nc.aclose()


async def test_a_denial_belongs_to_the_publishes_before_the_next_pong(autojump_clock):
    async with scripted() as (nc, server):
        tickets = []
        for _ in range(3):
            tickets.append(await nc.publish("a"))
            await server.expect("PUB a 0", "PING")
        await server.pong()
        await server.send(denial("a"))
        server.serve()
        flushes = [server.spawn(nc.flush) for _ in range(2)]
        for flush in flushes:
            with pytest.raises(PermissionDenied):
                await flush.result()
        outcomes = [ticket.outcome for ticket in tickets]
        assert outcomes == [Outcome.CONFIRMED, Outcome.REJECTED, Outcome.CONFIRMED]


async def test_when_only_some_were_denied_neither_outcome_is_claimed(autojump_clock):
    async with scripted() as (nc, server):
        tickets = [nc.publish_nowait("a") for _ in range(3)]
        await server.expect("PUB a 0", "PUB a 0", "PUB a 0")
        await server.send(denial("a"))
        server.serve()
        with pytest.raises(PermissionDenied) as caught:
            await nc.flush()
        assert caught.value.outcome_unknown
        assert {(ticket.done, ticket.outcome) for ticket in tickets} == {(True, Outcome.WRITTEN)}


async def test_a_request_denied_just_after_one_was_answered_raises_at_once(autojump_clock):
    async with scripted() as (nc, server):
        answered = server.spawn(nc.request, "rpc")
        sid = (await server.expect("SUB .*")).args[-1]
        inbox = (await server.expect("PING", "PUB rpc .*")).args[1]
        await server.pong()
        await server.send(msg(inbox, sid))
        await answered.result()
        denied = server.spawn(nc.request, "rpc")
        await server.expect("PUB rpc .*")
        await server.send(denial("rpc"))
        with pytest.raises(PermissionDenied), trio.fail_after(0.001):
            await denied.result()


async def test_a_rejection_outlasts_the_link_and_is_not_counted_as_in_doubt(autojump_clock):
    async with scripted(reconnect=Reconnect()) as (nc, server):
        denied, other = nc.publish_nowait("no"), nc.publish_nowait("a")
        await server.expect("PUB no 0", "PUB a 0")
        await server.send(denial("no"))
        await wait_all_tasks_blocked()
        server.cut()
        with pytest.raises(Disconnected) as caught:
            await nc.flush()
        assert caught.value.in_doubt == 1
        assert "Permissions Violation" in caught.value.__notes__[0]
        assert (denied.outcome, other.outcome) == (Outcome.REJECTED, Outcome.WRITTEN)


async def test_a_denial_finds_a_subject_that_is_a_member_of_an_enum(autojump_clock):
    subjects = enum.Enum("Subjects", {"SECRET": "no"}, type=str)
    async with scripted() as (nc, server):
        denied, other = nc.publish_nowait(subjects.SECRET), nc.publish_nowait("a")
        await server.expect("PUB no 0", "PUB a 0")
        await server.send(denial("no"))
        server.serve()
        with pytest.raises(PermissionDenied):
            await nc.flush()
        assert (denied.outcome, other.outcome) == (Outcome.REJECTED, Outcome.CONFIRMED)


@pytest.mark.parametrize(
    ("denied", "outcomes"),
    [
        (["x"], [Outcome.WRITTEN, Outcome.WRITTEN]),
        (["x", "y"], [Outcome.REJECTED, Outcome.REJECTED]),
        (["a", "x"], [Outcome.REJECTED, Outcome.REJECTED]),
        (["a", "a"], [Outcome.REJECTED, Outcome.REJECTED]),
    ],
)
async def test_a_denial_that_fits_no_message_lets_none_be_confirmed(
    autojump_clock, denied, outcomes
):
    async with scripted() as (nc, server):
        tickets = [nc.publish_nowait("a"), nc.publish_nowait("b")]
        await server.expect("PUB a 0", "PUB b 0")
        await server.send(*map(denial, denied))
        server.serve()
        with pytest.raises(PermissionDenied):
            await nc.flush()
        assert [ticket.outcome for ticket in tickets] == outcomes
        assert await nc.publish_nowait("b").wait() is Outcome.CONFIRMED
