"""What crosses from one link to the next, and what each caller is told about the rest."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    ClientClosed,
    Disconnected,
    MailboxLimits,
    MessageTooLarge,
    Outcome,
    PermissionDenied,
    Reconnect,
    SendBudget,
    SlowConsumer,
    State,
    SubscriptionClosed,
    Timeout,
    Unconfirmed,
    nats,
)
from tests.nats.reconnecting import bring_back, reconnecting, replace, take_down
from tests.nats.scripted import msg


async def publish_in_every_stage(nc, server):
    """Return a ticket that is confirmed, one written, one half written and one queued."""
    confirmed = await nc.publish("confirmed")
    await server.expect("PUB confirmed 0", "PING")
    await server.pong()
    await confirmed.confirmed()
    written = await nc.publish("written")
    await written.written()
    torn = await nc.publish("torn", bytes(100_000))
    await wait_all_tasks_blocked()
    return confirmed, written, torn, await nc.publish("queued")


async def test_each_ticket_ends_with_its_own_outcome_and_nothing_is_sent_again(autojump_clock):
    async with reconnecting() as (nc, server):
        tickets = await publish_in_every_stage(nc, server)
        server = await replace(server)
        assert [(ticket.done, ticket.outcome) for ticket in tickets] == [
            (True, Outcome.CONFIRMED),
            (True, Outcome.WRITTEN),
            (True, Outcome.UNKNOWN),
            (True, Outcome.NOT_SENT),
        ]
        for ticket, in_doubt in zip(tickets[1:], (True, True, False), strict=True):
            with pytest.raises(Disconnected) as caught:
                await ticket.confirmed()
            assert caught.value.outcome is ticket.outcome
            assert caught.value.outcome_unknown is in_doubt
        await trio.sleep(60)
        assert await server.lines() == []
        assert nc.statistics().pending_sends == nc.statistics().pending_send_bytes == 0
        await nc.aclose()


async def test_every_flush_under_way_raises_the_loss_and_no_later_one_does(autojump_clock):
    async with reconnecting() as (nc, server):
        await publish_in_every_stage(nc, server)
        flushes = [server.spawn(nc.flush) for _ in range(3)]
        await wait_all_tasks_blocked()
        (await replace(server)).serve()
        for flush in flushes:
            with pytest.raises(Unconfirmed) as caught:
                await flush.result()
            assert (caught.value.not_sent, caught.value.in_doubt) == (1, 2)
        await nc.flush()


async def test_losses_add_up_over_links_until_a_flush_reports_them(autojump_clock):
    async with reconnecting() as (nc, server):
        for _ in range(3):
            await (await nc.publish_many("a", [b"1", b"2"])).written()
            server = await replace(server)
        with trio.move_on_after(1) as silence:
            await nc.flush()
        assert silence.cancelled_caught
        server.serve()
        with pytest.raises(Unconfirmed) as caught:
            await nc.flush()
        assert (caught.value.not_sent, caught.value.in_doubt) == (0, 6)
        await nc.flush()


async def test_a_flush_reports_a_loss_without_waiting_for_the_next_link(autojump_clock):
    async with reconnecting(polite=False) as (nc, server):
        await (await nc.publish("a")).written()
        await take_down(nc, server)
        with pytest.raises(Unconfirmed), trio.fail_after(0.001):
            await nc.flush()


async def test_a_link_lost_with_nothing_on_it_fails_no_later_flush(autojump_clock):
    async with reconnecting() as (nc, server):
        await take_down(nc, server)
        flush = server.spawn(nc.flush)
        (await bring_back(server)).serve()
        await flush.result()


async def test_leaving_the_block_raises_a_loss_that_no_flush_has_reported(autojump_clock):
    async def lose_one():
        async with reconnecting() as (nc, server):
            await (await nc.publish("a")).written()
            await replace(server)

    with pytest.raises(Unconfirmed) as caught:
        await lose_one()
    assert caught.value.in_doubt == 1


async def test_subscriptions_are_restored_before_a_publish_that_was_waiting(autojump_clock):
    async with (
        reconnecting() as (nc, server),
        server.entering(nc.subscribe("a.*")) as (_, first),
        server.entering(nc.subscribe("b", queue="workers")) as (_, second),
    ):
        await take_down(nc, server)
        publish = server.spawn(nc.publish, "a.1")
        await trio.sleep(10)
        assert not publish.done
        server = await bring_back(server)
        lines = [line for line in await server.lines() if line != "PING"]
        assert lines == [f"SUB a.* {first}", f"SUB b workers {second}", "PUB a.1 0"]


async def test_only_the_first_message_of_the_new_link_marks_the_gap(autojump_clock):
    async with reconnecting() as (nc, server), server.entering(nc.subscribe("a")) as (sub, sid):
        await server.send(msg("a", sid, b"old"))
        server = await replace(server)
        await server.send(msg("a", sid, b"first"), msg("a", sid, b"second"))
        messages = [await sub.receive() for _ in range(3)]
        assert [(each.data, each.gap_before) for each in messages] == [
            (b"old", False),
            (b"first", True),
            (b"second", False),
        ]


async def test_a_message_that_waited_for_room_cannot_take_the_gap_mark(autojump_clock):
    # The reader is woken by room in the mailbox, and the link closes before it runs.
    limits = MailboxLimits(max_messages=1)
    async with (
        reconnecting() as (nc, server),
        server.entering(nc.subscribe("a", limits=limits)) as (sub, sid),
    ):
        await server.send(msg("a", sid, b"1"), msg("a", sid, b"2"), msg("a", sid, b"3"))
        await wait_all_tasks_blocked()
        sub.receive_nowait()
        nc._connection.link.close(Disconnected("as the writer would"))
        server = await server.listener.greet()
        await server.send(msg("a", sid, b"new"))
        while (message := await sub.receive()).data != b"new":
            pass
        assert message.gap_before


async def test_what_remains_of_max_messages_counts_dropped_ones(autojump_clock):
    limits = MailboxLimits(max_messages=1, on_overflow="drop_newest")
    async with (
        reconnecting() as (nc, server),
        server.entering(nc.subscribe("a", max_messages=5, limits=limits)) as (sub, sid),
    ):
        await server.send(*[msg("a", sid)] * 3)
        await trio.sleep(1)
        await sub.receive()
        server = await replace(server)
        await server.expect(f"SUB a {sid}", f"UNSUB {sid} 2")
        await server.send(*[msg("a", sid)] * 3)
        assert len([message async for message in sub]) == 2


async def test_a_refused_resubscribe_ends_that_subscription_alone(autojump_clock):
    async with (
        reconnecting() as (nc, server),
        server.entering(nc.subscribe("a")) as (kept, kept_sid),
        server.entering(nc.subscribe("b")) as (refused, refused_sid),
    ):
        await server.send(msg("b", refused_sid, b"accepted"))
        server = await replace(server)
        await server.expect("SUB a .*", "PING", "SUB b .*", "PING")
        await server.pong()
        await server.send("-ERR 'Permissions Violation for Subscription to \"b\"'")
        await server.pong()
        assert (await refused.receive()).data == b"accepted"
        with pytest.raises(PermissionDenied):
            await refused.receive()
        server = await replace(server)
        assert await server.lines() == [f"SUB a {kept_sid}", "PING"]
        await server.send(msg("a", kept_sid, b"still here"))
        assert (await kept.receive()).data == b"still here"


async def test_a_subscription_survives_a_link_lost_while_it_is_being_restored(autojump_clock):
    async with reconnecting() as (nc, server), server.entering(nc.subscribe("a")) as (_, sid):
        for _ in range(3):
            server = await replace(server)
            await server.expect(f"SUB a {sid}", "PING")


async def test_a_half_installed_subscription_raises_on_entry_and_is_not_restored(autojump_clock):
    async with reconnecting() as (nc, server):
        entry = server.spawn(nc.subscribe("a").__aenter__)
        await server.expect("SUB a .*", "PING")
        server = await replace(server)
        with pytest.raises(Disconnected):
            await entry.result()
        assert await server.lines() == []


async def test_a_draining_subscription_ends_with_the_link(autojump_clock):
    async with reconnecting() as (nc, server), server.entering(nc.subscribe("a")) as (sub, sid):
        drain = server.spawn(sub.drain)
        await server.expect(f"UNSUB {sid}", "PING")
        await server.send(msg("a", sid, b"in flight"))
        server = await replace(server)
        assert (await sub.receive()).data == b"in flight"
        for call in (sub.receive, drain.result):
            with pytest.raises(Disconnected):
                await call()
        assert await server.lines() == []


async def test_an_overflowed_subscription_is_not_restored(autojump_clock):
    async with (
        reconnecting(limits=MailboxLimits(max_messages=1)) as (nc, server),
        server.entering(nc.subscribe("a")) as (sub, sid),
    ):
        await server.send(*[msg("a", sid)] * 2)
        await trio.sleep(1)
        assert await (await replace(server)).lines() == []
        await sub.receive()
        with pytest.raises(SlowConsumer):
            await sub.receive()


@pytest.mark.parametrize("how", ["unsubscribe", "drain"])
async def test_a_subscription_ended_while_down_is_not_restored(how, autojump_clock):
    async with reconnecting() as (nc, server), server.entering(nc.subscribe("a")) as (sub, _):
        await take_down(nc, server)
        await getattr(sub, how)()
        with pytest.raises(SubscriptionClosed):
            sub.receive_nowait()
        assert await (await bring_back(server)).lines() == []


@pytest.mark.parametrize("dedicated_inboxes", [False, True])
async def test_a_request_in_flight_fails_at_once_and_is_never_replayed(
    dedicated_inboxes, autojump_clock
):
    async with reconnecting(dedicated_inboxes=dedicated_inboxes) as (nc, server):
        request = server.spawn(nc.request, "rpc", timeout=3600)
        await server.read_available()
        server.cut()
        with pytest.raises(Disconnected) as caught, trio.fail_after(0.001):
            await request.result()
        assert caught.value.outcome is Outcome.WRITTEN
        server = await server.listener.greet()
        await trio.sleep(60)
        assert await server.lines() == []
        assert nc.statistics().pending_requests == 0


async def test_requests_work_again_on_the_next_link(nats_peer, autojump_clock):
    async with nats.connect(dial=nats_peer.dial) as nc, nc.subscribe("rpc") as requests:
        for body in (b"before", b"after"):
            ticket = await nc.submit_request("rpc", body)
            await (await requests.receive()).respond(body)
            await ticket.confirmed()
            assert ticket.reply.data == body
            await nc.flush()
            nats_peer.cut()
            await nc.wait_state(State.RECONNECTING)


async def test_request_many_ends_with_the_link_after_the_replies_that_came(
    nats_peer, autojump_clock
):
    async with (
        nats.connect(dial=nats_peer.dial) as nc,
        nc.subscribe("rpc") as requests,
        nc.request_many("rpc", timeout=3600) as replies,
    ):
        await (await requests.receive()).respond(b"one")
        await nc.flush()
        nats_peer.cut()
        assert (await replies.receive()).data == b"one"
        with pytest.raises(Disconnected):
            await replies.receive()


async def test_while_down_each_call_waits_under_its_own_deadline(autojump_clock):
    async with reconnecting() as (nc, server):
        await take_down(nc, server)
        start = trio.current_time()
        with pytest.raises(Timeout) as caught:
            await nc.request("rpc", timeout=7)
        assert caught.value.outcome is Outcome.NOT_SENT
        with pytest.raises(Timeout):
            await nc.subscribe("a", timeout=5).__aenter__()
        with trio.move_on_after(3):
            await nc.publish("a")
        assert trio.current_time() - start == pytest.approx(15)
        with pytest.raises(Disconnected) as caught:
            nc.publish_nowait("a")
        assert caught.value.outcome is Outcome.NOT_SENT
        assert await (await bring_back(server)).lines() == []


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda nc: nc.publish("a"), id="publish"),
        pytest.param(lambda nc: nc.publish_many("a", [b"", b""]), id="publish_many"),
        pytest.param(lambda nc: nc.request("a"), id="request"),
        pytest.param(lambda nc: nc.request_many("a").__aenter__(), id="request_many"),
        pytest.param(lambda nc: nc.subscribe("a").__aenter__(), id="subscribe"),
        pytest.param(lambda nc: nc.flush(), id="flush"),
        pytest.param(lambda nc: nc.rtt(), id="rtt"),
    ],
)
async def test_when_down_reject_raises_not_sent(call, autojump_clock):
    async with reconnecting(reconnect=Reconnect(when_down="reject")) as (nc, server):
        await take_down(nc, server)
        with pytest.raises(Disconnected) as caught, trio.fail_after(0.001):
            await call(nc)
        assert caught.value.outcome is Outcome.NOT_SENT
        assert await (await bring_back(server)).lines() == []


async def test_a_publish_that_waited_for_room_goes_out_on_the_next_link(autojump_clock):
    async with reconnecting(budget=SendBudget(max_items=1)) as (nc, server):
        await nc.publish("torn", bytes(100_000))
        waiting = server.spawn(nc.publish, "next")
        await wait_all_tasks_blocked()
        server = await replace(server)
        assert await server.lines() == ["PUB next 0"]
        server.serve()
        await (await waiting.result()).confirmed()
        await nc.aclose()


async def test_a_waiting_publish_is_held_to_the_next_servers_max_payload(autojump_clock):
    async with reconnecting() as (nc, server):
        await take_down(nc, server)
        waiting = server.spawn(nc.publish, "a", bytes(101))
        server.listener.refusing = False
        await server.listener.greet(max_payload=100)
        with pytest.raises(MessageTooLarge):
            await waiting.result()


async def test_closing_while_down_wakes_the_waiting_calls_and_stops_dialling(autojump_clock):
    async with reconnecting(polite=False) as (nc, server):
        await take_down(nc, server)
        waiting = server.spawn(nc.publish, "a")
        await trio.sleep(1)
        with trio.fail_after(0.001):
            await nc.aclose()
        with pytest.raises(ClientClosed):
            await waiting.result()
        dials = len(server.listener.dialled)
        await trio.sleep(60)
        assert len(server.listener.dialled) == dials


async def test_leaving_the_block_closes_a_handshake_that_is_under_way(autojump_clock):
    async with reconnecting(polite=False) as (_, server):
        server.cut()
        half_open = await server.listener.accept()
    assert await half_open.read() is None
