"""Backpressure from a real socket, where the kernel decides when a write blocks."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    BudgetExceeded,
    Disconnected,
    HeartbeatBackpressure,
    MessageTooLarge,
    Outcome,
    ProtocolError,
    SendBudget,
    State,
    Timeout,
    stomp,
)
from tests.stomp.helpers import leftovers

Q = "/queue/a"
HUGE = bytes(24 * 2**20)  # More than the kernel buffers between two loopback sockets.
ROOMY = {"max_frame_bytes": 2**25, "budget": SendBudget(max_bytes=2**25)}


async def jam(peer, client, timeout=30):
    peer.pause()
    ticket = await client.submit(Q, HUGE, timeout=timeout)
    await wait_all_tasks_blocked()
    return ticket


async def test_a_peer_that_pauses_and_resumes_gets_each_frame_once(stomp_peer):
    sent = [bytes([number]) * 500_000 for number in range(40)]

    async def send_all(client):
        for body in sent:
            tickets.append(await client.submit(Q, body, timeout=30))

    tickets = []
    async with stomp.connect(stomp_peer.url) as client, trio.open_nursery() as nursery:
        stomp_peer.pause()
        nursery.start_soon(send_all, client)
        await wait_all_tasks_blocked(0.05)
        assert len(tickets) < len(sent)
        assert 4 * 2**20 - 501_000 < client.pending_send_bytes <= 4 * 2**20
        stomp_peer.resume()
    assert {ticket.outcome for ticket in tickets} == {Outcome.WRITTEN}
    assert await leftovers(stomp_peer, Q) == sent


async def test_a_peer_that_never_reads_costs_one_unknown(stomp_peer):
    async with stomp.connect(stomp_peer.url, **ROOMY) as client:
        stuck = await jam(stomp_peer, client, timeout=0.5)
        queued = await client.submit(Q, b"queued")
        assert (await stuck.wait(), type(stuck.error)) == (Outcome.UNKNOWN, Timeout)
        assert await queued.wait() is Outcome.NOT_SENT
        assert (client.state, client.pending_sends) == (State.CLOSED, 0)
        await client.aclose()
    stomp_peer.resume()
    assert await leftovers(stomp_peer, Q) == []


async def test_a_peer_that_never_reads_is_found_by_the_heart_beat(stomp_peer):
    heartbeat = stomp.Heartbeat(send=0.2, receive=0)
    async with stomp.connect(stomp_peer.url, heartbeat=heartbeat, **ROOMY) as client:
        stuck = await jam(stomp_peer, client)
        assert (await stuck.wait(), type(stuck.error)) == (Outcome.UNKNOWN, HeartbeatBackpressure)
        await client.aclose()


async def test_cancelling_spares_the_link_only_while_the_frame_is_queued(stomp_peer):
    async with stomp.connect(stomp_peer.url, **ROOMY) as client:
        stuck = await jam(stomp_peer, client)
        with trio.move_on_after(0.3):
            await client.send(Q, b"queued")
        assert (client.state, client.pending_sends) == (State.CONNECTED, 1)
        assert not stuck.cancel()
        await client.wait_state(State.CLOSED)
        assert stuck.outcome is Outcome.UNKNOWN
        await client.aclose()


async def test_a_cut_tells_each_send_its_own_outcome(stomp_peer):
    async with stomp.connect(stomp_peer.url, **ROOMY) as client:
        tickets = [await client.send(Q, b""), await jam(stomp_peer, client)]
        tickets.append(await client.submit(Q, b""))
        stomp_peer.cut()
        outcomes = [(await ticket.wait()).name for ticket in tickets]
        assert outcomes == ["WRITTEN", "UNKNOWN", "NOT_SENT"]
        with pytest.raises(Disconnected):
            await client.flush()
        await client.aclose()


async def test_each_outbound_limit_leaves_the_link_up(stomp_peer):
    budget = SendBudget(max_items=2, max_bytes=len(HUGE) + 1000, when_full="reject")
    async with stomp.connect(stomp_peer.url, budget=budget, max_frame_bytes=2**25) as client:
        await jam(stomp_peer, client)
        with pytest.raises(BudgetExceeded):
            await client.submit(Q, bytes(1000))
        await client.submit(Q, b"fits")
        with pytest.raises(BudgetExceeded):
            await client.submit(Q, b"")
        with pytest.raises(MessageTooLarge):
            await client.submit(Q, bytes(2**25))
        stomp_peer.resume()
    assert [len(body) for body in await leftovers(stomp_peer, Q)] == [len(HUGE), 4]


@pytest.mark.parametrize(
    "option", ["max_inbound_bytes", "max_inbound_line_bytes", "max_inbound_headers"]
)
async def test_each_inbound_limit_is_named(stomp_peer, option):
    async def echo():
        async with stomp.connect(stomp_peer.url, **{option: 100}) as client:
            subscription = await client.subscribe(Q).__aenter__()
            await client.send(Q, b"", headers=[("a", "b" * 200)] * 101, receipt=True)
            await subscription.receive()

    with pytest.raises(ProtocolError, match=f"{option}=100"):
        await echo()
