"""When a link counts as lost, which server is dialled and when, and how it all ends."""

import itertools

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    AuthenticationFailed,
    ConnectFailed,
    Disconnected,
    HeartbeatTimeout,
    Reconnect,
    State,
    nats,
)
from tests.nats.reconnecting import reconnecting, take_down
from tests.nats.scripted import listening, msg, scripted


@pytest.mark.parametrize("writer", ["idle", "blocked"])
async def test_a_silent_link_is_found_within_the_ping_budget(writer, autojump_clock):
    async with reconnecting(ping_interval=10, max_missed_pings=2) as (nc, _):
        ticket = await nc.publish("a", bytes(100_000 if writer == "blocked" else 1))
        start = trio.current_time()
        await nc.wait_state(State.RECONNECTING)
        assert 20 <= trio.current_time() - start <= 30.1
        assert isinstance(ticket.error, HeartbeatTimeout)
        await nc.aclose()


async def test_a_server_that_talks_and_never_answers_is_given_up(autojump_clock):
    async def chatter(server):
        while True:
            await server.send("PING", "+OK", msg("a", 99))
            await trio.sleep(1)

    async with reconnecting(ping_interval=10, polite=False) as (nc, server):
        server.spawn(chatter, server)
        with trio.fail_after(30.1):
            await nc.wait_state(State.RECONNECTING)


async def test_a_server_that_answers_pings_is_kept(autojump_clock):
    async with reconnecting(ping_interval=10, max_missed_pings=1) as (nc, server):
        server.serve()
        await trio.sleep(1005)
        assert [op.line for op in server.seen] == ["PING"] * 100
        assert nc.statistics().reconnects == 0


async def pauses_between_dials(policy, count):
    times = []

    async def dial(host, port):
        times.append(trio.current_time())
        return await listener.dial(host, port)

    async with listening() as listener:
        greeting = listener.spawn(listener.greet)
        async with nats.connect(dial=dial, reconnect=policy) as nc:
            await take_down(nc, await greeting.result())
            while len(times) <= count:
                await trio.sleep(1)
    return [later - earlier for earlier, later in itertools.pairwise(times)][:count]


async def test_pauses_grow_from_min_delay_to_max_delay_with_jitter(autojump_clock):
    policy = Reconnect(min_delay=1, max_delay=16)
    pauses = await pauses_between_dials(policy, 20)
    assert all(1 <= pause <= 16 for pause in pauses)
    assert pauses[0] <= 2
    assert min(pauses[3:]) >= 8
    assert pauses != await pauses_between_dials(policy, 20)


async def test_configured_and_discovered_servers_are_tried_with_the_lost_one_last(autojump_clock):
    info = {"connect_urls": ["one:1", "three:3"]}
    async with reconnecting("one:1,two:2", info=info, polite=False) as (nc, server):
        assert nc.servers == ["one:1", "two:2", "three:3"]
        await take_down(nc, server)
        await trio.sleep(10)
        ports = [port for _, port in server.listener.dialled[1:]]
        assert ports[:3] == [2, 1, 3]
        assert [port for port in ports if port != 3][:6] == [2, 1] * 3
        assert ports.count(3) >= 3


async def test_discovered_servers_come_and_go_and_configured_ones_stay(autojump_clock):
    async with reconnecting("one:1", info={"connect_urls": ["two:2"]}) as (nc, server):
        for announced, known in [
            (["three:3", "not an address"], ["one:1", "three:3"]),
            (None, ["one:1", "three:3"]),
            ([], ["one:1"]),
            (["four:4"], ["one:1", "four:4"]),
            (["one:1"], ["one:1"]),
        ]:
            await server.info(**({} if announced is None else {"connect_urls": announced}))
            await wait_all_tasks_blocked()
            assert nc.servers == known


async def test_a_server_that_never_greets_costs_one_connect_timeout(autojump_clock):
    async with reconnecting("one:1,two:2", connect_timeout=3) as (nc, server):
        server.cut()
        mute = await server.listener.accept()
        start = trio.current_time()
        await server.listener.greet()
        assert trio.current_time() - start == pytest.approx(3)
        assert await mute.read() is None
        await nc.wait_state(State.CONNECTED)


async def test_the_first_connection_is_retried_only_if_asked(autojump_clock):
    async def open_late():
        await trio.sleep(100)
        listener.refusing = False
        (await listener.greet()).serve()

    async with listening() as listener:
        listener.refusing = True
        for policy, dials in [(Reconnect(), 1), (Reconnect(initial=True, max_attempts=3), 3)]:
            listener.dialled.clear()
            with pytest.raises(ConnectFailed, match="one:1: connection refused"):
                await nats.connect("one:1", dial=listener.dial, reconnect=policy).__aenter__()
            assert len(listener.dialled) == dials
        listener.spawn(open_late)
        async with nats.connect(dial=listener.dial, reconnect=Reconnect(initial=True)) as nc:
            assert nc.statistics().reconnects == 0


async def test_max_attempts_counts_afresh_for_each_outage(autojump_clock):
    async with reconnecting(reconnect=Reconnect(max_attempts=2)) as (nc, server):
        for _ in range(3):
            server.cut()
            (await server.listener.accept()).cut()
            server = await server.listener.greet()
        await nc.wait_state(State.CONNECTED)
        assert nc.statistics().reconnects == 3


async def answer_login(listener, complaint):
    server = await listener.accept()
    await server.info()
    await server.send(f"-ERR '{complaint}'")


async def test_credentials_refused_twice_running_by_every_server_end_the_client(autojump_clock):
    async def body():
        policy = Reconnect(login_patience=0)
        async with reconnecting("one:1,two:2", reconnect=policy) as (nc, server):
            server.cut()
            refusal, other = "Authorization Violation", "maximum connections exceeded"
            for complaint in [refusal, refusal, refusal, other, refusal, refusal, refusal]:
                await answer_login(server.listener, complaint)
                await wait_all_tasks_blocked()
                assert nc.state is State.RECONNECTING
            await answer_login(server.listener, refusal)
            await nc.wait_state(State.CLOSED)

    with pytest.raises(AuthenticationFailed):
        await body()


LOST_FOR_GOOD = pytest.mark.parametrize("reconnect", [None, Reconnect(max_attempts=2)])


@LOST_FOR_GOOD
async def test_a_link_lost_for_good_fails_every_call_and_then_the_block(reconnect, autojump_clock):
    checked = []

    async def body():
        async with scripted(reconnect=reconnect) as (nc, server):
            async with server.entering(nc.subscribe("a")) as (sub, sid):
                await server.send(msg("a", sid, b"accepted"))
                server.listener.refusing = True
                server.cut()
                await nc.wait_state(State.CLOSED)
                assert (await sub.receive()).data == b"accepted"
                for call in (
                    sub.receive,
                    nc.flush,
                    nc.rtt,
                    nc.drain,
                    lambda: nc.publish("a"),
                    lambda: nc.request("a"),
                    lambda: nc.wait_state(State.CONNECTED),
                    nc.subscribe("b").__aenter__,
                ):
                    with pytest.raises(Disconnected):
                        await call()
            checked.append(len(server.listener.dialled))

    with pytest.raises(Disconnected, match="closed the connection"):
        await body()
    assert checked == [3 if reconnect else 1]


@LOST_FOR_GOOD
async def test_a_body_that_does_not_notice_is_cancelled_after_close_timeout(
    reconnect, autojump_clock
):
    losses = []

    async def body():
        async with scripted(reconnect=reconnect, close_timeout=7) as (nc, server):
            server.listener.refusing = True
            server.cut()
            await nc.wait_state(State.CLOSED)
            losses.append(trio.current_time())
            await trio.sleep_forever()

    with pytest.raises(Disconnected):
        await body()
    assert [trio.current_time() - lost for lost in losses] == [pytest.approx(7)]


async def test_aclose_makes_the_exit_quiet_after_a_loss(autojump_clock):
    async with scripted() as (nc, server):
        ticket = await nc.publish("a")
        await ticket.written()
        server.cut()
        await nc.wait_state(State.CLOSED)
        await nc.aclose()
    assert isinstance(ticket.error, Disconnected)


async def test_the_bodys_own_exception_wins_over_the_loss(autojump_clock):
    async def body():
        async with scripted() as (nc, server):
            await (await nc.publish("a")).written()
            server.cut()
            await nc.wait_state(State.CLOSED)
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await body()


async def test_a_link_lost_while_draining_is_not_replaced(autojump_clock):
    async def body():
        async with reconnecting() as (nc, server), server.entering(nc.subscribe("a")):
            drain = server.spawn(nc.drain)
            await server.expect("UNSUB .*", "PING")
            server.cut()
            await trio.sleep(4)
            assert isinstance(drain.error, Disconnected)
            assert len(server.listener.dialled) == 1

    with pytest.raises(Disconnected):
        await body()
