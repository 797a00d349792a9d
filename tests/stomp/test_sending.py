"""Bounded sends and every row of the deadline table, against a script and a mock clock."""

import gc
import math
import weakref

import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from moonlink import (
    BudgetExceeded,
    ClientClosed,
    Disconnected,
    MessageTooLarge,
    Outcome,
    SendBudget,
    State,
    Timeout,
    Unconfirmed,
)
from moonlink._engine import reports as _reports
from moonlink.stomp._core import parcels as _receipts
from tests.stomp.scripted import nothing_is_scheduled

Q = "/queue/a"


async def jam(script, client, **options):
    """Leave the writer blocked in the middle of a frame, and return that frame's ticket."""
    script.line.allow(10)
    ticket = await client.submit(Q, b"jam", **({"timeout": 1000} | options))
    await wait_all_tasks_blocked()
    return ticket


async def test_a_send_is_one_exact_frame(script, clock):
    async with script.connect() as client:
        before = len(script.line.data)
        with assert_checkpoints():
            await client.send("/a:b", b"\0", headers=[("k", "1\n"), ("k", "2")], persistent=True)
        assert script.line.data[before:] == (
            b"SEND\ndestination:/a\\cb\npersistent:true\nk:1\\n\nk:2\ncontent-length:1\n\n\0\0"
        )


async def test_input_is_copied_and_goes_out_once_and_in_order(script, clock):
    async with script.connect() as client:
        await jam(script, client)
        body, headers = bytearray(b"0"), {"n": "0"}
        for number in range(1, 4):
            await client.submit(Q, memoryview(body), headers=headers)
            body[:], headers["n"] = b"%d" % number, str(number)
        while client.pending_sends:
            script.line.allow(7)
            await wait_all_tasks_blocked()
        script.line.allow()
    assert script.line.bodies == [b"jam", b"0", b"1", b"2"]
    assert [frame.headers["n"] for frame in script.line.of("SEND")[1:]] == ["0", "1", "2"]


async def test_the_counters_include_the_write_and_leave_nothing_behind(script, clock):
    async with script.connect() as client:
        before = len(script.line.data)
        first = await jam(script, client)
        await client.submit(Q, b"second", receipt=True)
        pending = (client.pending_sends, client.pending_send_bytes)
        assert (first.outcome, first.done) == (Outcome.PENDING, False)
        script.line.allow()
        await wait_all_tasks_blocked()
        assert pending == (2, len(script.line.data) - before)
        assert (client.pending_sends, client.pending_send_bytes) == (0, 0)
        assert nothing_is_scheduled()
        await client.send(Q, b"")
        assert nothing_is_scheduled()


@pytest.mark.parametrize(("size", "room"), [(1, 64), (2**20 - 100, 4)])
async def test_the_default_budget_makes_callers_wait(script, clock, size, room):
    async with script.connect() as client:
        script.line.allow(0)
        for _ in range(room):
            await client.submit(Q, bytes(size), timeout=100)
        for call in (client.submit, client.send):
            started = trio.current_time()
            with pytest.raises(Timeout) as caught:
                await call(Q, bytes(size), timeout=2)
            assert (caught.value.outcome, trio.current_time() - started) == (Outcome.NOT_SENT, 2)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.send, Q, b"last" + bytes(size))
            await wait_all_tasks_blocked()
            script.line.allow()
    assert [body[:1] for body in script.line.bodies] == [b"\0"] * room + [b"l"]


async def test_a_budget_that_rejects_leaves_the_link_up(script, clock):
    async with script.connect(budget=SendBudget(max_items=1, when_full="reject")) as client:
        await jam(script, client)
        for call in (client.send, client.submit):
            with pytest.raises(BudgetExceeded, match="max_items=1") as caught:
                await call(Q, b"refused")
            assert caught.value.outcome is Outcome.NOT_SENT
        script.line.allow()
    assert script.line.bodies == [b"jam"]


async def test_the_frame_limit_counts_escaped_headers(script, clock):
    overhead = len(b"SEND\ndestination:/queue/a\npersistent:true\nh:\ncontent-length:0\n\n\0")
    async with script.connect(max_frame_bytes=overhead + 10) as client:
        await client.send(Q, b"", headers={"h": ":" * 5})
        with pytest.raises(MessageTooLarge, match="max_frame_bytes") as caught:
            await client.send(Q, b"", headers={"h": ":" * 5 + "x"})
        assert caught.value.outcome is Outcome.NOT_SENT
    assert len(script.line.bodies) == 1


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"body": bytes(2**20)}, MessageTooLarge, "max_frame_bytes"),
        ({"body": bytes(9000)}, MessageTooLarge, "max_bytes=8000"),
        ({"headers": {f"h{n}": "" for n in range(127)}}, MessageTooLarge, "126"),
        ({"body": "text"}, TypeError, "encode it"),
        ({"destination": ""}, ValueError, "empty"),
        ({"destination": b"/queue/a"}, TypeError, "str"),
        ({"destination": "/a\0SEND"}, ValueError, "NUL"),
        ({"headers": {"receipt": "1"}}, ValueError, "receipt=True"),
        ({"headers": {"destination": "/b"}}, ValueError, "client's own"),
        ({"headers": {"content-length": "0"}}, ValueError, "client's own"),
        ({"headers": {"transaction": "tx1"}}, ValueError, "client's own"),
        ({"headers": {"persistent": "false"}, "persistent": True}, ValueError, "client's own"),
        ({"headers": {"n": 1}}, TypeError, "str"),
        ({"headers": {"amq-msg-type": "text"}, "body": b"\0"}, ValueError, "NUL"),
        *(({"timeout": bad}, ValueError, "positive") for bad in (0, -1.0, None, math.nan)),
    ],
)
async def test_bad_input_is_refused_and_the_link_stays_up(script, clock, arguments, kind, cause):
    async with script.connect(budget=SendBudget(max_bytes=8000)) as client:
        for call in (client.send, client.submit):
            with pytest.raises(kind, match=cause):
                await call(**({"destination": Q, "body": b""} | arguments))
        await client.send(Q, b"good", headers={f"h{n}": "" for n in range(126)})
    assert script.line.bodies == [b"good"]


async def test_text_never_becomes_a_header_or_a_frame(script, clock):
    text = "/a\nreceipt:1\n\nDISCONNECT\r\n"
    async with script.connect() as client:
        await client.send(text, b"", headers={text: text})
    (frame,) = script.line.of("SEND")
    assert frame.headers == {
        "destination": text,
        "persistent": "true",
        text: text,
        "content-length": "0",
    }


async def test_endless_destinations_cost_bounded_memory(script, clock):
    async with script.connect() as client:
        sender = client._connection.link.protocol.sender
        for number in range(5000):
            sender.encode_send(f"/queue/{number}", b"", None, False, {}, None)
        await client.send("/" * 1000, b"")
        assert sum(map(len, sender._openings)) < 4096 * len("/queue/1000")
        assert "/" * 1000 not in sender._openings


async def test_a_call_that_is_already_cancelled_does_nothing(script, clock):
    async with script.connect() as client:
        for call in (client.send, client.submit, client.request):
            with trio.CancelScope() as scope:
                scope.cancel()
                await call(Q, b"never")
            assert scope.cancelled_caught
    assert script.line.bodies == []


async def test_a_submit_loop_lets_other_tasks_run(script, clock):
    ran = []

    async def other():
        ran.append(True)

    budget = SendBudget(max_items=10**6)
    async with script.connect(budget=budget) as client, trio.open_nursery() as nursery:
        await client.submit(Q, b"")
        nursery.start_soon(other)
        for _ in range(2100):
            await client.submit(Q, b"")
        assert ran


async def test_a_deadline_before_the_write_is_not_sent(script, clock):
    async with script.connect() as client:
        await jam(script, client)
        slow, quick = [await client.submit(Q, b"expired", timeout=t) for t in (3, 1)]
        with pytest.raises(Timeout) as caught:
            await client.send(Q, b"expired", timeout=2)
        assert (caught.value.outcome, caught.value.outcome_unknown) == (Outcome.NOT_SENT, False)
        assert (quick.outcome, slow.outcome) == (Outcome.NOT_SENT, Outcome.PENDING)
        assert (await slow.wait(), trio.current_time()) == (Outcome.NOT_SENT, 3)
        assert client.pending_sends == 1
        script.line.allow()
        with pytest.raises(Timeout):
            await client.flush()
    assert script.line.bodies == [b"jam"]


async def test_a_cancellation_before_the_write_is_not_sent(script, clock):
    async with script.connect() as client:
        await jam(script, client)
        with trio.move_on_after(1):
            await client.send(Q, b"cancelled")
        ticket = await client.submit(Q, b"cancelled")
        assert ticket.cancel()
        assert (ticket.outcome, client.pending_sends) == (Outcome.NOT_SENT, 1)
        await trio.sleep(10)
        script.line.allow()
    assert script.line.bodies == [b"jam"]


@pytest.mark.parametrize("receipt", [False, True])
async def test_a_deadline_while_the_write_is_blocked_closes_the_link(script, clock, receipt):
    async def body():
        async with script.connect() as client:
            tickets.append(await jam(script, client, timeout=1, receipt=receipt))
            tickets.append(await client.submit(Q, b"queued", timeout=100))
            await client.wait_state(State.CLOSED)
            assert 1 <= trio.current_time() < 1.1
            assert (client.pending_sends, client.pending_send_bytes) == (0, 0)

    tickets = []
    with pytest.raises(Unconfirmed) as caught:
        await body()
    assert [(ticket.outcome, type(ticket.error)) for ticket in tickets] == [
        (Outcome.UNKNOWN, Timeout),
        (Outcome.NOT_SENT, Disconnected),
    ]
    assert (caught.value.not_sent, script.line.closed) == (1, True)


@pytest.mark.parametrize(("unblocked_after", "state"), [(0.24, "CONNECTED"), (0.26, "CLOSED")])
async def test_a_cancelled_write_has_a_quarter_second_to_finish(
    script, clock, unblocked_after, state
):
    async with script.connect() as client:
        script.line.allow(10)
        with trio.move_on_after(1) as scope:
            await client.send(Q, b"cancelled")
        assert (scope.cancelled_caught, trio.current_time()) == (True, 1)
        queued = await client.submit(Q, b"queued")
        await trio.sleep(unblocked_after)
        script.line.allow()
        await trio.sleep(1)
        assert client.state is State[state]
        if state == "CONNECTED":
            assert script.line.bodies == [b"cancelled", b"queued"]
        else:
            assert (queued.outcome, script.line.bodies) == (Outcome.NOT_SENT, [])
        await client.aclose()


async def test_cancelling_a_ticket_during_its_write_is_unknown(script, clock):
    async with script.connect() as client:
        ticket = await jam(script, client)
        assert not ticket.cancel()
        script.line.allow()
        await client.flush()
        assert (ticket.outcome, ticket.error.outcome_unknown) == (Outcome.UNKNOWN, True)


async def test_a_write_that_is_seen_to_finish_late_keeps_the_link(script, clock):
    async with script.connect() as client:
        script.line.after_write = lambda: clock.jump(2)
        with pytest.raises(Timeout) as caught:
            await client.send(Q, b"late", timeout=1)
        script.line.after_write = lambda: None
        assert caught.value.outcome is Outcome.UNKNOWN
        await trio.sleep(10)
        await client.send(Q, b"next")
    assert script.line.bodies == [b"late", b"next"]


async def test_giving_up_on_a_receipt_is_written_and_keeps_the_link(script, clock):
    script.ignored = {"SEND"}
    async with script.connect() as client:
        with pytest.raises(Timeout) as caught:
            await client.send(Q, b"1", receipt=True, timeout=1)
        assert (caught.value.outcome, caught.value.outcome_unknown) == (Outcome.WRITTEN, True)
        ticket = await client.submit(Q, b"2", receipt=True)
        await ticket.written()
        assert not ticket.cancel()
        for frame in script.line.of("SEND"):
            script.line.confirm(frame)
        await client.flush()
        assert (ticket.outcome, ticket.error.outcome_unknown) == (Outcome.WRITTEN, True)
        assert nothing_is_scheduled()
    assert script.line.bodies == [b"1", b"2"]


async def test_a_frame_that_expired_while_the_loop_was_held_is_not_sent(script, clock):
    async with script.connect() as client:
        ticket = await client.submit(Q, b"expired", timeout=1)
        clock.jump(2)
        with pytest.raises(Timeout):
            await ticket.written()
        assert ticket.outcome is Outcome.NOT_SENT
    assert script.line.bodies == []


@pytest.mark.parametrize("extended", [False, True])
async def test_a_cancel_scopes_deadline_travels_with_the_frame(script, clock, extended):
    async def send(client):
        with scope:
            await client.send(Q, b"scoped", timeout=100)

    async with script.connect() as client:
        await jam(script, client)
        scope = trio.move_on_after(1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send, client)
            await wait_all_tasks_blocked()
            scope.deadline += 10 * extended
            script.line.after_write = lambda: clock.jump(2)
            script.line.allow()
        script.line.after_write = lambda: None
    assert scope.cancelled_caught != extended
    assert script.line.bodies == [b"jam", b"scoped"][: 1 + extended]


async def test_a_writer_that_stayed_awake_sends_nothing_whose_scope_has_run_out(script, clock):
    async with script.connect() as client:
        for _ in range(20):  # Trio may run the caller or the writer first.
            await client.send(Q, b"wakes")
            with trio.move_on_after(1) as scope:
                clock.jump(2)
                await client.send(Q, b"late")
            assert scope.cancelled_caught
    assert script.line.bodies == [b"wakes"] * 20


@pytest.mark.parametrize("passes", range(4))
async def test_a_message_is_written_whenever_it_follows_a_send(script, clock, passes):
    async with script.connect() as client:
        for _ in range(20):
            await client.send(Q, b"wakes")
            for _ in range(passes):
                await trio.lowlevel.checkpoint()
            await client.send(Q, b"follows")
    assert script.line.bodies == [b"wakes", b"follows"] * 20


async def test_receipts_are_matched_by_id(script, clock):
    script.ignored = {"SEND"}
    async with script.connect() as client:
        first, second = [await client.submit(Q, b"", receipt=True) for _ in range(2)]
        await second.written()
        script.line.confirm(script.line.of("SEND")[1])
        await second.confirmed()
        assert (first.outcome, first.done, first.broker_receipt) == (Outcome.WRITTEN, False, False)
        script.line.confirm(script.line.of("SEND")[0])


async def test_flush_waits_for_receipts_and_its_marker_confirms_nothing(script, clock):
    script.ignored = {"SEND"}
    async with script.connect() as client, trio.open_nursery() as nursery:
        plain = await client.submit(Q, b"")
        await client.submit(Q, b"", receipt=True)
        nursery.start_soon(client.flush)
        await trio.sleep(1)
        assert script.line.frames[-1].command == "SEND"
        script.line.confirm(script.line.frames[-1])
    assert ["receipt" in frame.headers for frame in script.line.of("SEND")] == [False, True]
    assert (plain.outcome, plain.broker_receipt) == (Outcome.WRITTEN, False)
    with pytest.raises(ValueError, match="no receipt"):
        await plain.confirmed()


async def test_flush_raises_once_a_failure_that_no_ticket_has_told(script, clock):
    async with script.connect() as client:
        await client.submit(Q, b"unwatched", timeout=1)
        clock.jump(2)
        with pytest.raises(Timeout) as caught:
            await client.flush()
        assert caught.value.outcome is Outcome.NOT_SENT
        await client.flush()


async def test_failed_submissions_are_not_kept_without_bound(script, clock, monkeypatch):
    monkeypatch.setattr(_reports, "_REFUSALS_KEPT", 10)
    async with script.connect() as client:
        await jam(script, client)
        first = await client.submit(Q, b"")
        first.cancel()
        error = weakref.ref(first.error)
        del first
        for _ in range(200):
            (await client.submit(Q, b"")).cancel()
        gc.collect()
        assert error() is None
        script.line.allow()


async def test_outstanding_receipts_are_bounded(script, clock, monkeypatch):
    monkeypatch.setattr(_receipts, "MAX_PENDING", 4)
    script.ignored = {"SEND"}
    async with script.connect() as client:
        for _ in range(6):
            await client.submit(Q, b"", receipt=True)
            await wait_all_tasks_blocked()
        assert (len(script.line.bodies), client.pending_sends) == (4, 2)
        script.ignored = set()
        for frame in script.line.of("SEND"):
            script.line.confirm(frame)
    assert len(script.line.bodies) == 6


async def test_control_frames_keep_their_place_and_need_no_budget(script, clock):
    budget = SendBudget(max_items=2, when_full="reject")
    async with script.connect(budget=budget) as client, client.subscribe(Q) as subscription:
        script.line.deliver(subscription, b"1", b"2")
        await jam(script, client)
        await (await subscription.receive()).ack()
        await client.submit(Q, b"")
        await (await subscription.receive()).ack()
        script.line.allow()
    commands = [frame.command for frame in script.line.frames]
    assert commands[2:7] == ["SEND", "ACK", "SEND", "ACK", "UNSUBSCRIBE"]


async def test_aclose_ends_every_queued_send_as_not_sent(script, clock):
    async def send(client):
        with pytest.raises(ClientClosed) as caught:
            await client.send(Q, b"never")
        assert caught.value.outcome is Outcome.NOT_SENT

    budget = SendBudget(max_items=3)
    async with script.connect(budget=budget) as client, trio.open_nursery() as nursery:
        writing = await jam(script, client)
        queued = await client.submit(Q, b"never")
        for _ in ("one is queued", "one waits for room"):
            nursery.start_soon(send, client)
        await wait_all_tasks_blocked()
        await client.aclose()
        await send(client)
    assert (writing.outcome, queued.outcome) == (Outcome.UNKNOWN, Outcome.NOT_SENT)
    assert (client.pending_sends, client.pending_send_bytes, script.line.bodies) == (0, 0, [])


async def test_aclose_consumes_no_input_whose_output_it_drops(script, clock):
    async def commit(client, message):
        with pytest.raises(ClientClosed) as caught:
            async with client.transaction() as transaction:
                await transaction.ack(message)
        assert caught.value.outcome is Outcome.NOT_SENT

    async with script.connect() as client, trio.open_nursery() as nursery:
        async with client.subscribe(Q) as subscription:
            script.line.deliver(subscription, b"1", b"2", b"3", b"4")
            ahead, acked, nacked, committed = [await subscription.receive() for _ in range(4)]
            await jam(script, client)
            await ahead.ack()
            result = await client.submit(Q, b"result")
            await acked.ack()
            await nacked.nack()
            nursery.start_soon(commit, client, committed)
            await wait_all_tasks_blocked()
        nursery.start_soon(client.aclose)
        await wait_all_tasks_blocked()
        script.line.allow()
    assert result.outcome is Outcome.NOT_SENT
    assert [frame.headers["id"] for frame in script.line.of("ACK")] == ["1"]
    commands = {frame.command for frame in script.line.frames}
    assert {"UNSUBSCRIBE", "DISCONNECT"} <= commands
    assert not {"NACK", "COMMIT"} & commands


async def test_a_write_that_outlasts_its_caller_leaves_no_timer_behind(script, clock):
    async with script.connect() as client:
        (await jam(script, client)).cancel()
        script.line.allow()
        await wait_all_tasks_blocked()
        assert nothing_is_scheduled()
