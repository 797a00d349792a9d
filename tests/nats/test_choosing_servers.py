"""Racing announced servers, patience with logins, and moving behind one address or on request."""

import math
from collections import Counter

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    AuthenticationFailed,
    ClientClosed,
    ConnectFailed,
    Disconnected,
    LameDuck,
    LockedOut,
    Outcome,
    Reconnect,
    State,
    nats,
    stomp,
)
from moonlink._engine.dialer import Failures
from moonlink._net.addresses import Address
from moonlink.testing._memory import memory_connection
from tests.nats.reconnecting import reconnecting, replace, take_down
from tests.nats.scripted import listening, scripted
from tests.support import eventually, port_of, real_nats_cluster, real_nats_server

MEMBERS = {"connect_urls": ["a:1", "b:2", "c:3"]}


@pytest.mark.parametrize("outage", [0, 1, 7])
async def test_mute_announced_servers_do_not_delay_the_balancer(outage, autojump_clock):
    async def dial(host, port):
        return await (balancer if host == "balancer" else members).dial(host, port)

    async with listening() as balancer, listening() as members:
        greeting = balancer.spawn(balancer.greet, **MEMBERS)
        async with nats.connect("balancer", dial=dial) as nc:
            await take_down(nc, await greeting.result())
            await trio.sleep(outage)
            balancer.refusing = False
            with trio.fail_after(2.01):
                (await balancer.greet()).serve()
                await nc.wait_state(State.CONNECTED)
            assert members.dialled
            with trio.fail_after(0.01):
                for _ in members.dialled:
                    assert await (await members.accept()).read() is None


async def test_a_mute_server_of_either_kind_does_not_delay_an_announced_one(autojump_clock):
    async with reconnecting("one:1,two:2", info=MEMBERS) as (nc, server):
        server.cut()
        with trio.fail_after(0.7):
            mute = [await server.listener.accept() for _ in range(2)]
            await server.listener.greet()
            await nc.wait_state(State.CONNECTED)
            assert [await each.read() for each in mute] == [None, None]
        assert [host for host, _ in server.listener.dialled] == ["one", "two", "a", "b"]
        assert nc.statistics().server == "b:2"


async def test_a_prompt_server_is_the_only_one_dialled(autojump_clock):
    policy = Reconnect(min_delay=10, max_delay=100)
    async with reconnecting("one:1,two:2", info=MEMBERS, reconnect=policy) as (nc, server):
        for _ in range(10):
            server.cut()
            server = await server.listener.greet(**MEMBERS)
            await nc.wait_state(State.CONNECTED)
        assert [host for host, _ in server.listener.dialled] == ["one", "two"] * 5 + ["one"]


async def test_of_two_that_finish_together_one_is_closed_and_leaves_no_trace(autojump_clock):
    async with (
        reconnecting("one:1", info={"connect_urls": ["two:2"]}, polite=False) as (nc, server),
        nc.events() as events,
    ):
        server.cut()
        rivals = {name: await server.listener.accept() for name in ("two:2", "one:1")}
        for name, rival in rivals.items():
            await rival.info(connect_urls=[f"friend-of-{name}"], ldm=True)
            await rival.expect("CONNECT .*", "PING")
            await rival.pong()
            await rival.expect("PING")
        for rival in rivals.values():
            rival.send_nowait(b"PONG\r\n")
            rival.stream._outgoing.changed.unpark_all()
        await wait_all_tasks_blocked()
        winner = nc.statistics().server
        rivals.pop(winner).serve()
        assert [await loser.read() for loser in rivals.values()] == [None]
        assert nc.servers == ["one:1", f"friend-of-{winner}"]
        await nc.aclose()
        assert [e.server async for e in events if isinstance(e, LameDuck)] == [winner]


async def test_a_loser_that_started_tls_does_not_make_it_compulsory(certificates, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates.ca_file))
    async with reconnecting("localhost:1", info={"connect_urls": ["localhost:2"]}) as (nc, server):
        server.cut()
        loser = await server.listener.accept()
        await loser.info(tls_required=True)
        secured = trio.SSLStream(loser.stream, certificates.server_context(), server_side=True)
        assert (await secured.receive_some()).startswith(b"CONNECT")
        await server.listener.greet()
        await nc.wait_state(State.CONNECTED)
        assert not nc._connection.dialer.needs_tls


async def test_leaving_in_a_race_closes_every_socket(autojump_clock):
    async with reconnecting("one:1", info=MEMBERS, polite=False) as (_, server):
        server.cut()
        mute = [await server.listener.accept() for _ in range(4)]
    with trio.fail_after(0.01):
        assert [await each.read() for each in mute] == [None] * 4


async def test_max_attempts_bounds_both_kinds_and_every_reason_is_named(autojump_clock):
    async def body():
        policy = Reconnect(max_attempts=3)
        async with reconnecting("one:1", info=MEMBERS, reconnect=policy) as (nc, server):
            listeners.append(server.listener)
            await take_down(nc, server)
            await nc.wait_state(State.CLOSED)

    listeners = []
    with pytest.raises(Disconnected, match=r"a:1: .*b:2: .*c:3: .*one:1: "):
        await body()
    assert Counter(host for host, _ in listeners[0].dialled) == {"one": 4, "a": 3, "b": 3, "c": 3}


async def test_failures_are_kept_only_for_servers_that_are_still_known():
    failures, kept, gone = Failures(), Address("kept", 1), Address("gone", 1)
    failures.note(kept, ConnectFailed("down"))
    failures.note(gone, AuthenticationFailed("refused"))
    failures.forget_all_but([kept])
    assert str(failures.summary()) == "could not connect to kept:1: down"


async def test_discover_false_ignores_announced_servers(autojump_clock):
    async with reconnecting("one:1", info=MEMBERS, discover=False, polite=False) as (nc, server):
        await server.info(**MEMBERS)
        await take_down(nc, server)
        await trio.sleep(10)
        assert nc.servers == ["one:1"]
        assert set(server.listener.dialled) == {("one", 1)}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("protocol", [nats, stomp])
async def test_shuffle_spreads_clients(protocol, shuffle, nats_peer, stomp_peer):
    dial = (nats_peer if protocol is nats else stomp_peer).dial
    chosen = set()
    for _ in range(60):
        async with protocol.connect("a:1,b:1,c:1", shuffle=shuffle, dial=dial) as client:
            chosen.add(client.statistics().server)
    assert chosen == ({"a:1", "b:1", "c:1"} if shuffle else {"a:1"})


async def test_shuffle_applies_to_announced_servers(autojump_clock):
    announced = [f"host{number}:1" for number in range(20)]
    async with scripted(info={"connect_urls": announced}, shuffle=True) as (nc, _):
        assert nc.servers[1:] != announced
        assert set(nc.servers[1:]) == set(announced)


class Doorman:
    """Dials a peer, or while ``refusing`` a server that refuses the login."""

    def __init__(self, protocol, nats_peer, stomp_peer):
        self.peer = nats_peer if protocol is nats else stomp_peer
        self.refusing = False
        self._refusal = (
            b"INFO {}\r\n-ERR 'Authorization Violation'\r\n"
            if protocol is nats
            else b"ERROR\nmessage:Access refused\n\n\0"
        )

    async def dial(self, host, port):
        if not self.refusing:
            return await self.peer.dial(host, port)
        near, far = memory_connection(2**16)
        await far.send_all(self._refusal)
        return near


@pytest.mark.parametrize("protocol", [nats, stomp])
async def test_a_login_that_once_worked_is_tried_for_login_patience(
    protocol, nats_peer, stomp_peer, autojump_clock
):
    door, waits = Doorman(protocol, nats_peer, stomp_peer), []

    async def body():
        async with protocol.connect("one", dial=door.dial, reconnect=Reconnect()) as client:
            for outage in (115, 115, math.inf):
                door.refusing, start = True, trio.current_time()
                door.peer.cut()
                with trio.move_on_after(outage):
                    await client.wait_state(State.CLOSED)
                waits.append(trio.current_time() - start)
                door.refusing = False
                await client.wait_state(State.CONNECTED)

    with pytest.raises(LockedOut):
        await body()
    assert waits == pytest.approx([115, 115, 121.1], abs=1.1)


@pytest.mark.parametrize("initial", [False, True])
@pytest.mark.parametrize("protocol", [nats, stomp])
async def test_a_login_that_never_worked_fails_at_once(
    protocol, initial, nats_peer, stomp_peer, autojump_clock
):
    door = Doorman(protocol, nats_peer, stomp_peer)
    door.refusing = True
    block = protocol.connect("one", dial=door.dial, reconnect=Reconnect(initial=initial))
    with trio.fail_after(0.11), pytest.raises(AuthenticationFailed):
        await block.__aenter__()


@pytest.mark.parametrize("patience", [-1, True, False, None, "1", math.nan])
def test_a_bad_login_patience(patience):
    with pytest.raises(ValueError, match="login_patience"):
        Reconnect(login_patience=patience)


async def test_a_wrong_password_in_the_servers_configuration_is_outlasted():
    async def password():
        asked.append(True)
        return "right"

    asked, config = [], "authorization {{ user: me, password: {} }}".format
    async with (
        real_nats_server(config=config("right")) as server,
        nats.connect(server.url, user="me", password=password) as nc,
    ):
        await server.reload(config("wrong"))
        await eventually(lambda: len(asked) > 4)
        await server.reload(config("right"))
        await nc.flush()


async def test_a_lame_duck_behind_one_address_is_left_once_another_answers(autojump_clock):
    async with reconnecting("service:1", info={"server_id": "OLD"}) as (nc, old):
        old.serve()
        await old.info(ldm=True)
        for _ in range(3):
            again = await old.listener.greet(server_id="OLD", connect_urls=["trace:1"])
            assert await again.read() is None
        assert (nc.statistics().reconnects, nc.servers) == (0, ["service:1"])
        ticket = await nc.publish("a")
        await old.listener.greet(server_id="NEW")
        await wait_all_tasks_blocked()
        assert (nc.server_info.server_id, ticket.outcome) == ("NEW", Outcome.CONFIRMED)


async def test_a_real_lame_duck_behind_one_address():
    async def dial(host, port):
        return await trio.open_tcp_stream("127.0.0.1", port_of(behind.url))

    async with real_nats_server() as old, real_nats_server() as new:
        behind = old
        async with nats.connect("service", dial=dial) as nc, nc.events() as events:
            first, behind = nc.server_info.server_id, new
            await old.lame_duck()
            _, lost, _ = [await events.receive() for _ in range(3)]
            assert "moved away" in str(lost.cause)
            assert nc.server_info.server_id != first


async def test_reconnect_changes_server_with_nothing_in_doubt():
    async def publish_steadily():
        while True:
            tickets.append(await nc.publish("a"))
            await trio.lowlevel.checkpoint()

    tickets = []
    async with (
        real_nats_cluster(2, jetstream=False) as cluster,
        nats.connect(cluster.nodes[0].url) as nc,
    ):
        await eventually(lambda: len(nc.servers) == 2)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(publish_steadily)
            for name in ("n1", "n0", "n1"):
                await nc.reconnect()
                assert nc.server_info.server_name == name
            nursery.cancel_scope.cancel()
    assert {ticket.outcome for ticket in tickets} == {Outcome.CONFIRMED}


async def test_reconnect_with_one_server_makes_one_new_link_for_all_callers(nats_peer):
    async with nats.connect(dial=nats_peer.dial) as nc, nc.subscribe("a") as sub:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(nc.reconnect)
            nursery.start_soon(nc.reconnect)
        assert nc.statistics().reconnects == 1
        await nc.publish("a", b"after")
        assert (await sub.receive()).gap_before


async def test_reconnect_keeps_the_link_if_nobody_answers(autojump_clock):
    async with reconnecting("one:1,two:2") as (nc, server):
        server.serve()
        server.listener.refusing = True
        with pytest.raises(ConnectFailed, match=r"two:2: connection refused; one:1: conn"):
            await nc.reconnect()
        await nc.flush()
        assert nc.statistics().reconnects == 0
        server.listener.refusing = False
        await server.info(ldm=True)  # The supervisor still listens for that.
        await server.listener.greet()
        await wait_all_tasks_blocked()
        assert nc.statistics().server == "two:2"


async def test_reconnect_does_not_go_back_to_a_lame_duck(autojump_clock):
    async with reconnecting(reconnect=Reconnect(min_delay=60, max_delay=60)) as (nc, server):
        server.serve()
        await server.info(ldm=True)
        await wait_all_tasks_blocked()
        call = server.spawn(nc.reconnect)
        with trio.fail_after(1):
            await server.listener.greet()
        with pytest.raises(ConnectFailed, match="shutting down"):
            await call.result()
        server.listener.latest = server


async def test_a_cancelled_reconnect_goes_on(autojump_clock):
    async with reconnecting("one:1,two:2") as (nc, server):
        server.serve()
        with trio.move_on_after(1):
            await nc.reconnect()
        await server.listener.greet()
        await wait_all_tasks_blocked()
        assert nc.statistics().server == "two:2"


@pytest.mark.parametrize("cut", ["before", "meanwhile"])
async def test_reconnect_in_an_outage_waits_for_the_next_link(cut, autojump_clock):
    async with reconnecting() as (nc, server):
        if cut == "before":
            await take_down(nc, server)
        call = server.spawn(nc.reconnect)
        if cut == "meanwhile":
            await server.listener.accept()
            await take_down(nc, server)
        await trio.sleep(10)
        assert not call.done
        server.listener.refusing = False
        await server.listener.greet()
        await call.result()
        assert nc.statistics().reconnects == 1


async def test_closing_ends_a_reconnect_and_its_socket(autojump_clock):
    async with reconnecting(polite=False) as (nc, server):
        server.serve()
        call = server.spawn(nc.reconnect)
        mute = await server.listener.accept()
        await nc.aclose()
        assert await mute.read() is None
        for attempt in (call.result, nc.reconnect):
            with pytest.raises(ClientClosed):
                await attempt()


async def test_reconnect_is_refused_in_a_drain_and_without_a_policy(autojump_clock):
    async with reconnecting() as (nc, server), server.entering(nc.subscribe("a")):
        server.spawn(nc.drain)
        await nc.wait_state(State.DRAINING)
        with pytest.raises(ClientClosed, match="draining"):
            await nc.reconnect()
    async with scripted() as (nc, _):
        with pytest.raises(RuntimeError, match="reconnect=None"):
            await nc.reconnect()


@pytest.mark.parametrize(
    ("servers", "options", "second"),
    [
        ("ada:secret@one:1,two:2", {}, None),
        ("ada:secret@one:1,bob:other@two:2", {}, "other"),
        ("one:1,two:2", {"user": "ada", "password": "secret"}, "secret"),
    ],
)
async def test_a_login_in_a_url_is_for_that_server(servers, options, second, autojump_clock):
    async with reconnecting(servers, **options) as (nc, one):
        two = await replace(one)
        assert nc.statistics().server == "two:2"
        assert (one.connect["pass"], two.connect.get("pass")) == ("secret", second)


async def test_a_login_in_a_url_is_also_for_the_servers_that_it_announces(autojump_clock):
    async with reconnecting("secret@one:1") as (nc, one):
        await one.info(connect_urls=["two:2"])
        await wait_all_tasks_blocked()
        two = await replace(one)
        assert (nc.statistics().server, two.connect["auth_token"]) == ("two:2", "secret")


async def test_a_listed_server_that_is_announced_too_gets_its_announcers_login():
    config = "authorization { user: ada, password: secret }"
    async with real_nats_cluster(2, jetstream=False, config=config) as cluster:
        first, second = cluster.nodes
        urls = [first.url.replace("://", "://ada:secret@"), second.url]
        async with nats.connect(urls) as nc:
            await nc.reconnect()
            assert nc.servers == [node.url.removeprefix("nats://") for node in (first, second)]
            assert nc.statistics().server == nc.servers[1]
