"""Reconnecting to the real nats-server: cuts, restarts, silence and a rolling restart."""

import pytest
import trio

from moonlink import (
    HeartbeatTimeout,
    LameDuck,
    LinkLost,
    MailboxLimits,
    Outcome,
    PermissionDenied,
    Reconnect,
    State,
    Tls,
    Unconfirmed,
    nats,
    testing,
)
from tests.support import eventually, real_nats_cluster, real_nats_server

EAGER = Reconnect(min_delay=0.005, max_delay=0.05)
ROOMY = MailboxLimits(max_messages=10**6, max_bytes=2**30)


def unread(channel):
    items = []
    with pytest.raises(trio.WouldBlock):  # noqa: PT012
        while True:
            items.append(channel.receive_nowait())
    return items


async def test_a_cut_under_a_publisher_is_told_to_the_last_message(nats_server, fault_proxy):
    async with (
        nats.connect(nats_server.url) as witness,
        witness.subscribe("a", limits=ROOMY) as seen,
        nats.connect(fault_proxy.url, reconnect=EAGER) as nc,
    ):
        tickets = []
        for number in range(20_000):
            tickets.append(await nc.publish("a", b"%d" % number))
            if number == 10_000:
                fault_proxy.cut()
        with pytest.raises(Unconfirmed) as caught:
            await nc.flush()
        await nc.flush()
        await witness.flush()
        arrived = {int(message.data) for message in unread(seen)}

    def numbers(*outcomes):
        return {number for number, ticket in enumerate(tickets) if ticket.outcome in outcomes}

    assert numbers(Outcome.CONFIRMED) <= arrived
    assert not numbers(Outcome.NOT_SENT) & arrived
    assert caught.value.not_sent == len(numbers(Outcome.NOT_SENT))
    assert caught.value.in_doubt == len(numbers(Outcome.WRITTEN, Outcome.UNKNOWN))
    assert 0 < 20_000 - len(arrived) <= caught.value.not_sent + caught.value.in_doubt


async def test_subscriptions_outlive_a_crash_of_the_server(nats_server):
    async with (
        nats.connect(nats_server.url, reconnect=EAGER) as nc,
        nc.subscribe("a", max_messages=3) as sub,
    ):
        await (await nc.publish("a", b"1")).confirmed()
        await nats_server.kill()
        await nc.wait_state(State.RECONNECTING)
        await nats_server.start()
        await (await nc.publish_many("a", [b"2", b"3", b"4"])).confirmed()
        received = [(message.data, message.gap_before) async for message in sub]
        assert received == [(b"1", False), (b"2", True), (b"3", False)]
        assert await nats_server.subscription_count() == 0


async def test_a_subscription_that_the_restarted_server_refuses_ends_alone():
    def config(permissions):
        return f"authorization {{ users: [{{user: u, password: p, permissions: {permissions}}}] }}"

    async with (
        real_nats_server(config=config('{subscribe: ">"}')) as server,
        testing.fault_proxy(server.url) as proxy,
        nats.connect(proxy.url, user="u", password="p", reconnect=EAGER) as nc,
        nc.subscribe("b") as refused,
        nc.subscribe("a") as kept,
    ):
        proxy.refuse()
        proxy.cut()
        await server.reload(config('{subscribe: "a"}'))
        proxy.resume()
        with pytest.raises(PermissionDenied):
            await refused.receive()
        await nc.publish("a", b"still here")
        assert (await kept.receive()).data == b"still here"


@pytest.mark.parametrize("secure", [False, True], ids=["tcp", "tls"])
async def test_silence_is_found_behind_a_blocked_writer(secure, certificates):
    tls = Tls(ca_file=certificates.ca_file) if secure else None
    async with (
        real_nats_server(config=certificates.nats_config() if secure else "") as server,
        testing.fault_proxy(server.url) as proxy,
        nats.connect(proxy.url, tls=tls, reconnect=EAGER, ping_interval=0.2) as nc,
    ):
        proxy.pause()
        tickets = [await nc.publish("a", bytes(2**20)) for _ in range(7)]
        assert await tickets[-1].wait() is Outcome.NOT_SENT
        assert isinstance(tickets[-1].error, HeartbeatTimeout)
        assert Outcome.UNKNOWN in [ticket.outcome for ticket in tickets]
        proxy.resume()
        await (await nc.publish("a")).confirmed()
        await nc.aclose()


@pytest.mark.parametrize("secure", [False, True], ids=["tcp", "tls"])
async def test_leaving_a_silent_link_with_a_blocked_writer_does_not_hang(secure, certificates):
    async def leave():
        async with nats.connect(proxy.url, tls=tls, close_timeout=0.1) as nc:
            proxy.pause()
            for _ in range(7):
                await nc.publish("a", bytes(2**20))

    tls = Tls(ca_file=certificates.ca_file) if secure else None
    async with (
        real_nats_server(config=certificates.nats_config() if secure else "") as server,
        testing.fault_proxy(server.url) as proxy,
    ):
        with pytest.raises(Unconfirmed) as caught:
            await leave()
    assert caught.value.not_sent + caught.value.in_doubt == 7


async def test_a_rolling_restart_under_a_steady_publisher_leaves_nothing_in_doubt():
    tickets = []

    async def publish_steadily():
        while True:
            for _ in range(20):
                tickets.append(await nc.publish("orders", b"%d" % len(tickets)))
            await trio.sleep(0.001)

    async def publishing_goes_on():
        count = len(tickets)
        await eventually(lambda: len(tickets) > count + 200)

    # The client is given one address, and learns the others from the cluster.
    async with (
        real_nats_cluster(3, jetstream=False) as cluster,
        nats.connect(cluster.nodes[0].url) as nc,
    ):
        await eventually(lambda: len(nc.servers) == 3)
        async with nc.events() as events, trio.open_nursery() as nursery:
            nursery.start_soon(publish_steadily)
            waiting = {node.url.removeprefix("nats://"): node for node in cluster.nodes}
            while waiting:
                # The client's own node first, wherever it has not been restarted yet.
                present = nc.statistics().server
                address = present if present in waiting else next(iter(waiting))
                node = waiting.pop(address)
                await publishing_goes_on()
                await node.lame_duck()
                await eventually(lambda old=address: nc.statistics().server not in (old, None))
                await node.restart()
                await cluster.wait_ready()
            await publishing_goes_on()
            nursery.cancel_scope.cancel()
            told = unread(events)
        await nc.flush()

    assert {ticket.outcome for ticket in tickets} == {Outcome.CONFIRMED}
    losses = [(event.not_sent, event.in_doubt) for event in told if isinstance(event, LinkLost)]
    warnings = [event for event in told if isinstance(event, LameDuck)]
    assert losses == [(0, 0)] * len(warnings)
    assert len(warnings) >= 2


@pytest.mark.nats_cluster(size=2, jetstream=False)
async def test_what_is_published_across_a_move_all_arrives(nats_cluster):
    leaving, staying = nats_cluster.nodes
    async with (
        nats.connect(staying.url) as witness,
        witness.subscribe("orders", limits=ROOMY) as seen,
        nats.connect(leaving.url) as nc,
    ):

        async def witness_is_heard_of():
            await nc.publish("orders", b"probe")
            return seen.pending

        await eventually(witness_is_heard_of)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(leaving.lame_duck)
            published = after_the_move = 0
            while after_the_move < 1000:
                await nc.publish("orders", b"%d" % published)
                published += 1
                after_the_move += nc.statistics().reconnects
        await nc.flush()
        arrived = []
        while len(arrived) < published:
            if (data := (await seen.receive()).data) != b"probe":
                arrived.append(int(data))
        assert sorted(arrived) == list(range(published))


async def test_the_only_member_of_a_queue_group_misses_nothing_in_a_move(nats_server, fault_proxy):
    async def move():
        for _ in range(5):
            await nc.reconnect()

    async with (
        nats.connect(nats_server.url) as sender,
        nats.connect(fault_proxy.url) as nc,
        nc.subscribe("jobs", queue="workers", limits=ROOMY) as jobs,
    ):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(move)
            sent = 0
            while nursery.child_tasks:
                await (await sender.publish("jobs", b"%d" % sent)).written()
                sent += 1
        await sender.flush()
        await nc.flush()
        received = unread(jobs)
    assert sorted(int(job.data) for job in received) == list(range(sent))
    assert not any(job.gap_before for job in received)
