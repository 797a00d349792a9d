"""Tickets, the send budget and flush, against a server that reads only when told to."""

import gc
import itertools
import sys
import tracemalloc

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import MockClock, assert_checkpoints, wait_all_tasks_blocked

from moonlink import (
    BudgetExceeded,
    Disconnected,
    MessageTooLarge,
    Outcome,
    Reconnect,
    SendBudget,
    Unconfirmed,
)
from moonlink.nats import wire
from tests.nats.scripted import msg, scripted


def facts(ticket):
    return ticket.outcome, ticket.done, ticket.local_write_complete, ticket.broker_receipt


async def published(server):
    return [op.args[0] for op in await server.read_available() if op.verb == "PUB"]


async def test_a_ticket_goes_from_pending_to_written_to_confirmed(autojump_clock):
    async with scripted() as (nc, server):
        ticket = await nc.publish("a", b"x")
        assert facts(ticket) == (Outcome.PENDING, False, False, False)
        await ticket.written()
        assert facts(ticket) == (Outcome.WRITTEN, False, True, False)
        await server.expect("PUB a 1", "PING")
        assert not ticket.done
        await server.pong()
        await ticket.confirmed()
    assert facts(ticket) == (Outcome.CONFIRMED, True, True, True)
    assert (ticket.error, repr(ticket)) == (None, "<Ticket CONFIRMED>")


async def test_a_ping_follows_within_100_ms_of_any_publish_and_not_without_one(autojump_clock):
    async with scripted() as (nc, server):
        for _ in range(2):
            started = trio.current_time()
            for _ in range(3):
                await nc.publish("a")
                await trio.sleep(0.03)
            await server.expect("PUB a 0", "PUB a 0", "PUB a 0", "PING")
            assert trio.current_time() - started == pytest.approx(0.1)
            await server.pong()
            await trio.sleep(100)
            assert await server.lines() == []


@pytest.mark.parametrize("already_written", [False, True])
async def test_waiting_for_a_ticket_brings_its_ping_forward(autojump_clock, already_written):
    async with scripted() as (nc, server):
        server.serve()
        ticket = await nc.publish("a")
        if already_written:
            await ticket.written()
        await ticket.confirmed()
        assert trio.current_time() == 0


async def test_a_pong_confirms_only_what_was_written_before_its_ping(autojump_clock):
    async with scripted() as (nc, server):
        before = await nc.publish("a")
        await server.expect("PUB a 0", "PING")
        after = await nc.publish("a")
        await server.expect("PUB a 0")
        await server.pong()
        await before.confirmed()
        assert after.outcome is Outcome.WRITTEN


async def test_cancelling_a_wait_for_a_ticket_does_nothing_to_the_message(autojump_clock):
    async with scripted(buffer_size=64) as (nc, server):
        await server.block_writer(nc)
        ticket = await nc.publish("a")
        for wait in (ticket.wait, ticket.written, ticket.confirmed):
            with trio.move_on_after(1):
                await wait()
        assert ticket.outcome is Outcome.PENDING
        server.serve()
        await ticket.confirmed()


async def test_everything_is_written_in_the_order_of_admission(autojump_clock):
    async with scripted(buffer_size=64) as (nc, server):
        await server.block_writer(nc)
        await nc.publish("a")
        nc.publish_nowait("b", reply="r")
        server.spawn(nc.flush)
        await wait_all_tasks_blocked()
        await nc.publish("a", bytes(200_000))
        await nc.publish_many("c", [b"", b""])
        await nc.publish("a", headers={"A": "1"})
        assert (await server.lines())[1:] == [
            *["PUB a 0", "PUB b r 0", "PING", "PUB a 200000"],
            *["PUB c 0", "PUB c 0", "HPUB a 18 18"],
        ]


runs = st.tuples(
    st.sampled_from(["a", "b%s"]),
    st.sampled_from([None, None, {"A": "1"}]),
    st.lists(st.sampled_from([0, 1, 1, 10, 3000, 40_000, 70_000]), min_size=1, max_size=12),
)


@given(st.lists(runs, max_size=6), st.integers(2, 40), st.sampled_from([150, 10_000, 10**6]))
def test_any_mix_of_publishes_is_charged_exactly_and_written_as_it_was(runs, max_items, max_bytes):
    async def main():
        budget = SendBudget(max_items=max_items, max_bytes=max_bytes, when_full="reject")
        async with scripted(buffer_size=64, budget=budget) as (nc, server):
            await server.block_writer(nc)
            admitted, used = [], nc.statistics().pending_send_bytes
            for subject, headers, sizes in runs:
                for size in sizes:
                    body = bytes([len(admitted)]) * size
                    cost = len(wire.encode_pub(subject, body, headers=headers))
                    if len(admitted) + 1 < max_items and used + cost <= max_bytes:
                        await nc.publish(subject, body, headers=headers)
                        admitted.append((subject, bool(headers), body))
                        used += cost
                    else:
                        with pytest.raises((BudgetExceeded, MessageTooLarge)):
                            await nc.publish(subject, body, headers=headers)
            statistics = nc.statistics()
            assert statistics.pending_sends == len(admitted) + 1
            assert statistics.pending_send_bytes == used
            server.stream._incoming.capacity = 2**20  # Only to make reading quick.
            _, *ops = [op for op in await server.read_available() if op.verb != "PING"]
            assert [(op.args[0], bool(op.block), op.body) for op in ops] == admitted

    trio.run(main, clock=MockClock(autojump_threshold=0))


async def test_the_loss_of_an_untracked_message_is_for_its_ticket_alone_to_tell(autojump_clock):
    async with scripted(reconnect=Reconnect()) as (nc, server):
        tickets = [await nc.publish("a", tracked=False), nc.publish_nowait("a", tracked=False)]
        await nc.publish("a")
        await server.expect("PUB a 0", "PUB a 0", "PUB a 0")
        server.cut()
        with pytest.raises(Unconfirmed) as caught:
            await nc.flush()
        assert (caught.value.not_sent, caught.value.in_doubt) == (0, 1)
        assert all(ticket.error.outcome_unknown for ticket in tickets)


async def test_bad_input_puts_nothing_on_the_wire(autojump_clock):
    async with scripted() as (nc, server):
        with pytest.raises(ValueError, match="white space"):
            await nc.publish("a 0\r\n\r\nPUB b")
        with pytest.raises(ValueError, match="CR or LF"):
            await nc.publish("a", headers={"A": "1\r\nB: 2"})
        with pytest.raises(TypeError, match="encode it"):
            await nc.publish("a", "text")
        with pytest.raises(TypeError, match="encode it"):
            await nc.publish_many("a", [b"fine", "text"])
        with pytest.raises(TypeError, match="several payloads"):
            await nc.publish_many("a", b"one")
        assert await server.lines() == []


@pytest.mark.parametrize("budget", [SendBudget(max_items=4), SendBudget(max_bytes=80 + 3 * 11)])
async def test_a_full_budget_holds_publishers_back_until_the_server_reads(autojump_clock, budget):
    async with scripted(buffer_size=64, budget=budget) as (nc, server):
        await server.block_writer(nc)
        for _ in range(3):
            await nc.publish("a")
        statistics = nc.statistics()
        assert (statistics.pending_sends, statistics.pending_send_bytes) == (4, 80 + 3 * 11)
        with pytest.raises(BudgetExceeded, match="budget is full") as caught:
            nc.publish_nowait("refused")
        assert caught.value.outcome is Outcome.NOT_SENT
        waiting = server.spawn(nc.publish, "b")
        await trio.sleep(100)
        assert not waiting.done
        assert await published(server) == ["plug", "a", "a", "a", "b"]
        assert nc.statistics().pending_sends == nc.statistics().pending_send_bytes == 0


async def test_the_default_budget_is_65536_messages_or_8_mib(autojump_clock):
    async with scripted(buffer_size=64, polite=False) as (nc, _):
        for _ in range(65536):
            nc.publish_nowait("a")
        with pytest.raises(BudgetExceeded, match=f"max_items=65536 .* max_bytes={8 * 2**20}"):
            nc.publish_nowait("a")
        await nc.aclose()


async def test_when_full_reject_raises_in_place_of_waiting(autojump_clock):
    budget = SendBudget(max_items=1, when_full="reject")
    async with scripted(buffer_size=64, budget=budget) as (nc, server):
        await server.block_writer(nc)
        for call in (nc.publish, nc.request, lambda subject: nc.publish_many(subject, [b""])):
            with pytest.raises(BudgetExceeded):
                await call("a")
        assert await published(server) == ["plug"]


async def test_publish_many_is_admitted_whole_or_not_at_all(autojump_clock):
    async with scripted(buffer_size=64, budget=SendBudget(max_items=3)) as (nc, server):
        await server.block_writer(nc)
        with trio.move_on_after(1) as patience:
            await nc.publish_many("three", [b""] * 3)
        assert patience.cancelled_caught
        await nc.publish_many("two", [b""] * 2)
        assert await published(server) == ["plug", "two", "two"]


async def test_what_can_never_fit_the_budget_is_refused_and_does_not_wait(autojump_clock):
    async with scripted(budget=SendBudget(max_items=2, max_bytes=100)) as (nc, server):
        with pytest.raises(MessageTooLarge, match="max_items=2"):
            await nc.publish_many("a", [b""] * 3)
        with pytest.raises(MessageTooLarge, match="max_bytes=100"):
            await nc.publish("a", bytes(100))
        with pytest.raises(MessageTooLarge, match="max_bytes=100"):
            nc.publish_nowait("a", bytes(100))
        assert await server.lines() == []


async def test_a_publish_cancelled_while_it_waits_sends_nothing_and_holds_up_nobody(autojump_clock):
    async with scripted(buffer_size=64, budget=SendBudget(max_items=1)) as (nc, server):
        await server.block_writer(nc)
        calls = []
        for subject in "abc":
            calls.append(server.spawn(nc.publish, subject))
            await wait_all_tasks_blocked()
        calls[0].cancel()
        assert await published(server) == ["plug", "b", "c"]


async def test_control_frames_do_not_compete_for_the_budget(autojump_clock):
    budget = SendBudget(max_items=1, when_full="reject")
    async with scripted(buffer_size=64, budget=budget) as (nc, server):
        await server.block_writer(nc)
        await server.send("PING", "PING")
        subscribing = server.spawn(nc.subscribe("a").__aenter__)
        await wait_all_tasks_blocked()
        assert sorted(await server.lines()) == ["PING", "PONG", "PONG", "PUB plug 65", "SUB a 1"]
        await server.pong()
        await subscribing.result()


async def test_a_pong_is_not_kept_waiting_behind_a_long_queue(autojump_clock):
    async with scripted(buffer_size=64) as (nc, server):
        await server.block_writer(nc)
        for _ in range(10):
            nc.publish_nowait("a", bytes(50_000))
        await server.send("PING")
        await wait_all_tasks_blocked()
        assert (await server.lines()).index("PONG") <= 2


async def test_flushes_are_answered_in_order_and_a_cancelled_one_keeps_its_slot(autojump_clock):
    async with scripted() as (nc, server):
        flushes = []
        for _ in range(3):
            flushes.append(server.spawn(nc.flush))
            await server.expect("PING")
        first, cancelled, last = flushes
        cancelled.cancel()
        for done in [(True, False), (True, False), (True, True)]:
            await server.pong()
            await wait_all_tasks_blocked()
            assert (first.done, last.done) == done


async def test_a_keep_alive_has_its_own_slot_among_the_flushes(autojump_clock):
    async with scripted(ping_interval=10) as (nc, server):
        await server.expect("PING")
        flush = server.spawn(nc.flush)
        await server.expect("PING")
        await server.pong()
        await wait_all_tasks_blocked()
        assert not flush.done
        await server.pong()
        await flush.result()


async def test_a_flush_cancelled_while_queued_leaves_no_slot_and_withdraws_no_message(
    autojump_clock,
):
    async with scripted(buffer_size=64) as (nc, server):
        await server.block_writer(nc)
        ticket = await nc.publish("a")
        with trio.move_on_after(0.01):
            await nc.flush()
        flush = server.spawn(nc.flush)
        await wait_all_tasks_blocked()
        assert await server.lines() == ["PUB plug 65", "PUB a 0", "PING"]
        await server.pong()
        await flush.result()
        assert ticket.outcome is Outcome.CONFIRMED


async def test_cancelled_calls_do_not_pile_up_behind_a_stuck_writer(autojump_clock):
    async def give_up(times):
        for _ in range(times):
            with trio.move_on_after(0.001):
                await nc.flush()
            with trio.move_on_after(0.001):
                await nc.request("a", bytes(10_000), timeout=3600)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    async with scripted(buffer_size=64) as (nc, server):
        await server.block_writer(nc)
        tracemalloc.start()
        try:
            before, after = await give_up(1), await give_up(1000)
        finally:
            tracemalloc.stop()
        assert after - before < 200_000
        assert nc.statistics().pending_sends == 1
        assert await published(server) == ["plug"]


async def test_a_lost_link_wakes_every_waiter_at_once_with_its_own_outcome(autojump_clock):
    budget = SendBudget(max_items=3)
    async with scripted(buffer_size=64, budget=budget) as (nc, server):
        confirmed = await nc.publish("a")
        await server.expect("PUB a 0", "PING")
        await server.pong()
        written = await nc.publish("a")
        await written.written()
        torn = await server.block_writer(nc)
        queued = await nc.publish_many("a", [b"", b""])
        tickets = [confirmed, written, torn, queued]
        waits = [server.spawn(ticket.wait) for ticket in tickets]
        flushes = [server.spawn(nc.flush) for _ in range(2)]
        unadmitted, on_write = server.spawn(nc.publish, "a"), server.spawn(queued.written)
        await wait_all_tasks_blocked()
        cut_at = trio.current_time()
        server.cut()

        outcomes = [Outcome.CONFIRMED, Outcome.WRITTEN, Outcome.UNKNOWN, Outcome.NOT_SENT]
        assert [await wait.result() for wait in waits] == outcomes
        for flush in flushes:
            with pytest.raises(Unconfirmed) as lost:
                await flush.result()
            assert (lost.value.not_sent, lost.value.in_doubt) == (2, 2)
        for call in (unadmitted, on_write):
            with pytest.raises(Disconnected) as caught:
                await call.result()
            assert caught.value.outcome is Outcome.NOT_SENT
        assert trio.current_time() == cut_at
        await nc.aclose()

    await written.written()
    for ticket, in_doubt in [(written, True), (torn, True), (queued, False)]:
        with pytest.raises(Disconnected) as caught:
            await ticket.confirmed()
        assert (caught.value.outcome, caught.value.outcome_unknown) == (ticket.outcome, in_doubt)
    assert [ticket.local_write_complete for ticket in tickets] == [True, True, False, False]


async def test_a_failed_write_alone_loses_the_link(autojump_clock):
    async with scripted() as (nc, server):
        server.stream._incoming.close()  # The client's reader notices nothing.
        ticket = await nc.publish("a")
        assert await ticket.wait() is Outcome.UNKNOWN
        assert isinstance(ticket.error.__cause__, trio.BrokenResourceError)
        await nc.aclose()


async def test_no_call_does_anything_in_a_cancelled_scope(autojump_clock):
    async with scripted() as (nc, server), server.entering(nc.subscribe("a")) as (sub, sid):
        await server.send(msg("a", sid, reply="r") * 2)
        message = await sub.receive()
        calls = [
            lambda: nc.publish("a"),
            lambda: nc.publish_many("a", [b""]),
            lambda: nc.request("a"),
            lambda: nc.submit_request("a"),
            lambda: nc.request_many("a").__aenter__(),
            lambda: nc.subscribe("a").__aenter__(),
            lambda: sub.receive_batch(1),
            *[message.respond, sub.receive, sub.__anext__, nc.flush, nc.rtt, nc.drain],
        ]
        # Twice, since a paced call takes another path when its turn is over.
        for call in calls * 2:
            with trio.CancelScope() as scope:
                scope.cancel()
                await call()
            assert scope.cancelled_caught
            await (await nc.publish("turn")).written()
        assert set(await server.lines()) == {"PUB turn 0"}
        assert sub.pending == 1


async def test_every_call_that_is_not_paced_is_a_full_checkpoint(autojump_clock):
    async with scripted() as (nc, server):
        server.serve()
        ticket = await nc.publish("a")
        await ticket.confirmed()
        sub = nc.subscribe("a")
        calls = [ticket.wait, ticket.written, ticket.confirmed, nc.flush, nc.rtt, sub.__aenter__]
        calls += [lambda: nc.publish_many("a", []), lambda: nc.wait_state(nc.state)]
        for call in [*calls, sub.unsubscribe, sub.drain, sub.aclose, nc.drain, nc.aclose]:
            with assert_checkpoints():
                await call()


@pytest.mark.parametrize("call", ["publish", "submit_request"])
async def test_a_hot_loop_lets_others_run_though_the_clock_is_frozen(autojump_clock, call):
    async with scripted() as (nc, server):
        await nc.publish("a")
        bystander = server.spawn(trio.lowlevel.checkpoint_if_cancelled)
        for _ in range(2 * 1024):
            await getattr(nc, call)("a")
        assert bystander.done
        assert trio.current_time() == 0


class ControlC:
    """Interrupts a task at its nth call or return, unless trio would hold the signal back there."""

    def __init__(self, nth):
        self.left = nth
        self._task = trio.lowlevel.current_task()

    def __call__(self, frame, event, arg):
        ours = frame.f_globals["__name__"].startswith(("moonlink._", "moonlink.nats"))
        # These are where the interpreter looks for signals.
        if ours and event in ("call", "c_return") and not trio.lowlevel.currently_ki_protected():
            assert trio.lowlevel.current_task() is self._task
            self.left -= 1
            if not self.left:
                raise KeyboardInterrupt


async def test_control_c_at_any_point_of_a_call_spoils_no_other_message(autojump_clock):
    for nth in itertools.count(1):
        async with scripted() as (nc, server):
            server.serve()
            admitted, control_c = [], ControlC(nth)
            sys.setprofile(control_c)
            try:
                for number, subject in enumerate("aaaabbb"):
                    await nc.publish(subject, b"%d" % number)
                    admitted.append(b"%d" % number)
                await nc.flush()
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            await nc.publish("a", b"last")
            await nc.flush()
            assert {*admitted, b"last"} <= {op.body for op in server.seen}
            assert (nc.statistics().pending_sends, nc.statistics().pending_send_bytes) == (0, 0)
        if control_c.left:
            break
    assert nth > 10
