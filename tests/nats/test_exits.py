"""Every way out of a client's block."""

import logging
from contextlib import aclosing

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    ClientClosed,
    Disconnected,
    Outcome,
    Reconnect,
    SendBudget,
    State,
    SubscriptionClosed,
    Unconfirmed,
    nats,
    testing,
)
from tests.nats.scripted import msg, scripted


async def outcome_of(body, **options):
    """Run a body against a server that answers only if told to. Gives what its block raised."""
    nurseries = trio.lowlevel.current_task().child_nurseries
    try:
        async with scripted(polite=False, **options) as (nc, server):
            await body(nc, server)
    except trio.Cancelled:
        raise
    except BaseException as error:
        return error
    finally:
        assert nc.state is State.CLOSED
        assert trio.lowlevel.current_task().child_nurseries == nurseries
    return None


async def test_leaving_normally_flushes_and_only_then_hangs_up(autojump_clock):
    async def answer_late():
        await server.expect("PUB a 0", "PING")
        await trio.sleep(3)
        await server.pong()

    async with scripted(polite=False) as (nc, server):
        server.spawn(answer_late)
        ticket = await nc.publish("a")
    assert (ticket.outcome, trio.current_time()) == (Outcome.CONFIRMED, 3)
    assert await server.read() is None


async def test_leaving_normally_waits_for_close_timeout_at_most_and_raises_what_was_lost(
    autojump_clock,
):
    async def body(nc, server):
        await server.block_writer(nc)
        await nc.publish_many("a", [b"", b""])

    error = await outcome_of(body, buffer_size=64, close_timeout=2)
    assert isinstance(error, Unconfirmed)
    assert (error.not_sent, error.in_doubt, trio.current_time()) == (2, 1, 2)
    assert "close_timeout=2" in str(error)


async def test_a_silent_server_costs_no_error_if_nothing_was_lost(autojump_clock):
    assert await outcome_of(lambda nc, server: trio.lowlevel.checkpoint()) is None
    assert trio.current_time() == 5


@pytest.mark.parametrize(
    "error",
    [KeyError(), SystemExit(3), KeyboardInterrupt(), ExceptionGroup("mine", [KeyError()])],
    ids=repr,
)
@pytest.mark.parametrize("link_lost", [False, True])
async def test_the_bodys_own_exception_wins_and_comes_out_bare(autojump_clock, error, link_lost):
    context = OSError()

    async def body(nc, server):
        await nc.publish("a")
        if link_lost:
            server.cut()
            await nc.wait_state(State.CLOSED)
        try:
            raise context
        except OSError:
            raise error  # noqa: B904

    assert await outcome_of(body) is error
    assert error.__context__ is context


async def test_the_bodys_exception_also_wins_over_a_cancellation(autojump_clock):
    async def body(nc, server):
        scope.cancel()
        raise KeyError

    with trio.CancelScope() as scope:
        error = await outcome_of(body)
    assert isinstance(error, KeyError)


@pytest.mark.parametrize("way", ["exception", "cancellation", "cancellation at the very end"])
@pytest.mark.parametrize("answers", [True, False])
async def test_leaving_hastily_tries_for_a_quarter_second_and_logs_the_rest(
    autojump_clock, way, answers, caplog
):
    tickets = []

    async def body(nc, server):
        if answers:
            server.serve()
        tickets.append(await nc.publish("a"))
        if way == "exception":
            raise KeyError
        scope.cancel()
        if way == "cancellation":
            await trio.lowlevel.checkpoint()

    with trio.CancelScope() as scope:
        assert isinstance(await outcome_of(body), KeyError)
    assert scope.cancelled_caught == (way != "exception")
    assert tickets[0].outcome is (Outcome.CONFIRMED if answers else Outcome.WRITTEN)
    assert trio.current_time() == (0 if answers else 0.25)
    assert ("abandoned" in caplog.text and "1 in doubt" in caplog.text) == (not answers)


@pytest.mark.parametrize(("cancelled_at", "left_at"), [(1, 1.25), (4.9, 5)])
async def test_a_cancelled_exit_gets_its_quarter_second_within_close_timeout(
    autojump_clock, cancelled_at, left_at
):
    with trio.move_on_at(cancelled_at) as scope:
        await outcome_of(lambda nc, server: nc.publish("a"))
    assert scope.cancelled_caught
    assert trio.current_time() == left_at


async def test_a_short_close_timeout_also_bounds_a_hasty_exit(autojump_clock):
    async def body(nc, server):
        raise KeyError

    assert isinstance(await outcome_of(body, close_timeout=0.1), KeyError)
    assert trio.current_time() == 0.1


async def test_shielded_clean_up_in_a_cancelled_body_can_still_send_and_receive(autojump_clock):
    with trio.move_on_after(1):
        async with scripted() as (nc, server), server.entering(nc.subscribe("a")) as (sub, sid):
            try:
                await trio.sleep_forever()
            finally:
                with trio.CancelScope(shield=True):
                    await trio.sleep(100)
                    await nc.publish("goodbye")
                    await server.expect("PUB goodbye 0")
                    await server.send(msg("a", sid, b"farewell"))
                    heard = await sub.receive()
    assert heard.data == b"farewell"


async def test_aclose_ends_queued_sends_as_not_sent_and_the_exit_is_quiet(autojump_clock):
    async with scripted(buffer_size=64, budget=SendBudget(max_items=3), polite=False) as (
        nc,
        server,
    ):
        torn = await server.block_writer(nc)
        queued = await nc.publish("a")
        request = server.spawn(nc.request, "a")
        await wait_all_tasks_blocked()
        unadmitted = server.spawn(nc.publish, "a")
        await wait_all_tasks_blocked()
        await nc.aclose()
        assert (torn.outcome, queued.outcome) == (Outcome.UNKNOWN, Outcome.NOT_SENT)
        for call in (request, unadmitted):
            with pytest.raises(ClientClosed) as caught:
                await call.result()
            assert caught.value.outcome is Outcome.NOT_SENT
        await nc.aclose()
    assert trio.current_time() <= 0.25


async def test_aclose_sends_nothing_more_though_the_server_would_read_it(autojump_clock):
    async with scripted() as (nc, server):
        server.serve()
        ticket = nc.publish_nowait("a")
        await nc.aclose()
    assert ticket.outcome is Outcome.NOT_SENT
    assert [op.line for op in server.seen] == ["PING"]


async def test_aclose_confirms_what_was_written_and_ends_subscriptions_cleanly(autojump_clock):
    async with scripted() as (nc, server), server.entering(nc.subscribe("a")) as (sub, sid):
        await server.send(msg("a", sid, b"1"))
        ticket = await nc.publish("a")
        await ticket.written()
        server.serve()
        await nc.aclose()
        assert ticket.outcome is Outcome.CONFIRMED
        assert [message.data async for message in sub] == [b"1"]


@pytest.mark.parametrize("closing", ["drain", "aclose"])
async def test_leaving_does_not_cut_short_another_tasks_goodbye(autojump_clock, closing):
    async def answer_late():
        await trio.sleep(1)
        server.serve()

    async with scripted(polite=False) as (nc, server):
        ticket = await nc.publish("a")
        await ticket.written()
        server.spawn(getattr(nc, closing))
        server.spawn(answer_late)
        await wait_all_tasks_blocked()
    assert (ticket.outcome, trio.current_time()) == (Outcome.CONFIRMED, 1)


async def test_a_cancelled_aclose_closes_all_the_same(autojump_clock):
    async with scripted(polite=False) as (nc, server):
        with trio.move_on_after(0):
            await nc.aclose()
        assert nc.state is State.CLOSED
        await server.read_available()
        assert await server.read() is None


async def test_no_waiter_in_another_task_outlives_the_block(autojump_clock):
    async with scripted() as (nc, server):
        server.serve()
        sub = await nc.subscribe("a").__aenter__()
        waiting = {
            SubscriptionClosed: server.spawn(sub.receive),
            ClientClosed: server.spawn(nc.request, "a"),
        }
        await wait_all_tasks_blocked()
        await nc.aclose()
        for kind, call in waiting.items():
            with pytest.raises(kind):
                await call.result()
        assert trio.current_time() == 0


def every_call(nc):
    async def publish_nowait():
        nc.publish_nowait("a")

    return [
        lambda: nc.publish("a"),
        lambda: nc.publish("a", bytes(2**21)),
        lambda: nc.publish_many("a", [b""]),
        lambda: nc.request("a"),
        lambda: nc.submit_request("a"),
        lambda: nc.request_many("a").__aenter__(),
        lambda: nc.subscribe("a").__aenter__(),
        lambda: nc.wait_state(State.CONNECTED),
        *[publish_nowait, nc.flush, nc.rtt, nc.drain],
    ]


@pytest.mark.parametrize("ending", ["drain", "aclose", "exit"])
async def test_every_call_on_a_closed_client_is_client_closed(autojump_clock, ending):
    async with scripted() as (nc, server):
        server.serve()
        if ending != "exit":
            await getattr(nc, ending)()
    for call in every_call(nc):
        with pytest.raises(ClientClosed):
            await call()
    assert repr(nc) == "<Client CLOSED scripted:4222>"


async def test_a_link_lost_for_good_fails_every_call_and_then_the_block(autojump_clock):
    async def body(nc, server):
        server.cut()
        await nc.wait_state(State.CLOSED)
        for call in every_call(nc):
            with pytest.raises(Disconnected):
                await call()

    error = await outcome_of(body)
    assert isinstance(error, Disconnected)
    assert "scripted:4222 closed the connection" in str(error)


async def test_a_body_that_goes_on_after_the_loss_is_cancelled_close_timeout_later(autojump_clock):
    async def body(nc, server):
        await trio.sleep(10)
        server.cut()
        await trio.sleep_forever()

    assert isinstance(await outcome_of(body, close_timeout=2), Disconnected)
    assert trio.current_time() == 12


async def test_a_link_lost_during_the_goodbye_is_reported(autojump_clock):
    async def body(nc, server):
        server.cut()

    assert isinstance(await outcome_of(body), Disconnected)


async def test_a_body_that_calls_aclose_has_dealt_with_the_loss(autojump_clock):
    async def body(nc, server):
        await nc.publish("a")
        server.cut()
        await nc.wait_state(State.CLOSED)
        await nc.aclose()

    assert await outcome_of(body) is None


async def test_wait_state_takes_several_states_and_says_which_came(autojump_clock):
    async with scripted(reconnect=Reconnect()) as (nc, server):
        assert await nc.wait_state(State.DRAINING, State.CONNECTED) is State.CONNECTED
        with pytest.raises(ValueError, match="State"):
            await nc.wait_state(State.CONNECTED, "closed")
        trouble = server.spawn(nc.wait_state, State.CLOSED, State.RECONNECTING)
        never = server.spawn(nc.wait_state, State.DRAINING)
        await wait_all_tasks_blocked()
        server.cut()
        assert await trouble.result() is State.RECONNECTING
        await nc.aclose()
        with pytest.raises(ClientClosed):
            await never.result()


async def test_a_body_that_closes_a_lost_client_runs_to_its_end(autojump_clock):
    finished = False
    async with testing.nats_peer() as peer, nats.connect(dial=peer.dial, reconnect=None) as nc:
        peer.cut()
        await nc.wait_state(State.CLOSED)
        await nc.aclose()
        await trio.sleep(3600)
        finished = True
    assert finished


async def test_closing_a_generator_that_holds_the_block_is_an_exit_like_any_other(autojump_clock):
    async def publishing(peer):
        async with nats.connect(dial=peer.dial) as nc:
            yield nc.publish_nowait("a")

    async with testing.nats_peer() as peer, aclosing(publishing(peer)) as tickets:
        ticket = await anext(tickets)
    assert ticket.outcome is Outcome.CONFIRMED


@pytest.mark.parametrize("reconnect", [None, Reconnect()], ids=["once", "reconnecting"])
@pytest.mark.parametrize("trigger", ["complaint", "loss"])
async def test_a_crash_in_the_background_loses_the_link_for_good(
    autojump_clock, monkeypatch, reconnect, trigger
):
    fault = RuntimeError("the log is broken")

    class Broken(logging.Handler):
        def emit(self, record):
            raise fault

    async def body(nc, server):
        request = server.spawn(nc.request, "rpc")
        await server.read_available()
        if trigger == "loss":
            server.cut()
        else:
            await server.send("-ERR 'anything'")
        with pytest.raises(Disconnected):
            await request.result()
        with pytest.raises(Disconnected, match="the log is broken"):
            await nc.publish("a")

    monkeypatch.setattr(logging.getLogger("moonlink"), "handlers", [Broken()])
    error = await outcome_of(body, reconnect=reconnect)
    assert isinstance(error, Disconnected)
    assert error.__cause__ is fault
    assert trio.current_time() == 0
