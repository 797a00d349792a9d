"""Each -ERR of the real nats-server, and whom it reaches.

The client never commits some of the offences, so for those a stream alters what it writes.
"""

from contextlib import asynccontextmanager

import pytest
import trio

from moonlink import (
    AuthenticationFailed,
    BrokerComplaint,
    BrokerError,
    ConnectFailed,
    Disconnected,
    LinkLost,
    MessageTooLarge,
    Outcome,
    PermissionDenied,
    Reconnect,
    State,
    Unconfirmed,
    nats,
)
from tests.support import eventually, real_nats_server
from tests.support.streams import ForwardingStream

EAGER = Reconnect(min_delay=0.005, max_delay=0.05)
LOGIN = {"user": "u", "password": "p"}
FOR_EVER = 3600


def permitting(permissions):
    return f"authorization {{ users: [{{user: u, password: p, permissions: {{{permissions}}}}}] }}"


@asynccontextmanager
async def connected(config="", **options):
    async with (
        real_nats_server(config=config) as server,
        nats.connect(server.url, **{**LOGIN, "reconnect": EAGER, **options}) as nc,
    ):
        yield nc, server


class Altered(ForwardingStream):
    def __init__(self, stream, old, new):
        super().__init__(stream)
        self._change = old, new

    async def send_all(self, data):
        await self.stream.send_all(bytes(data).replace(*self._change))


def altering(old, new):
    async def dial(host, port):
        return Altered(await trio.open_tcp_stream(host, port), old, new)

    return dial


async def next_event(events, kind):
    async for event in events:
        if isinstance(event, kind):
            return event
    raise AssertionError(f"the client closed with no {kind.__name__}")


async def assert_unharmed(nc):
    async with nc.subscribe("ok") as sub:
        await (await nc.publish("ok", b"fine")).confirmed()
        assert (await sub.receive()).data == b"fine"
    assert nc.statistics().reconnects == 0


async def test_a_denied_publish_is_rejected_alone_and_fails_one_flush():
    async with connected(permitting('publish: {deny: "no.>"}')) as (nc, _):
        subjects = ["ok", "no.a", "no.a", "ok", "no.b", "ok"]
        tickets = [nc.publish_nowait(subject) for subject in subjects]
        with pytest.raises(PermissionDenied, match=r"no\.a"):
            await nc.flush()
        for subject, ticket in zip(subjects, tickets, strict=True):
            assert ticket.outcome is (Outcome.CONFIRMED if subject == "ok" else Outcome.REJECTED)
        with pytest.raises(PermissionDenied, match=r"no\.b") as caught:
            await tickets[4].confirmed()
        assert caught.value.outcome is Outcome.REJECTED
        assert not caught.value.outcome_unknown
        await nc.flush()
        await assert_unharmed(nc)


@pytest.mark.parametrize("token", ['"', "'", "\\", "\\x41", "é", "\u200b", "\U000e0001", "CaSe"])
async def test_a_denial_finds_its_subject_however_the_server_quotes_it(token):
    async with connected(permitting('publish: {deny: "no.>"}')) as (nc, _):
        assert await (await nc.publish(f"no.{token}")).wait() is Outcome.REJECTED
        await nc.aclose()


async def test_a_denied_publish_that_nobody_flushed_is_raised_by_the_exit():
    with pytest.raises(PermissionDenied):
        async with connected(permitting('publish: {deny: "no"}')) as (nc, _):
            await nc.publish_many("no", [b"1", b"2", b"3"])


async def test_a_reserved_reply_subject_rejects_only_the_message_that_bears_it():
    async with connected() as (nc, _):
        replies = ["fine", "$JS.ACK.a.b.1.1.1.1.1", None]
        tickets = [nc.publish_nowait("a", reply=reply) for reply in replies]
        with pytest.raises(PermissionDenied, match="Reply"):
            await nc.flush()
        outcomes = [ticket.outcome for ticket in tickets]
        assert outcomes == [Outcome.CONFIRMED, Outcome.REJECTED, Outcome.CONFIRMED]


@pytest.mark.parametrize("dedicated", [False, True])
async def test_a_denied_request_raises_at_once_and_fails_no_flush(dedicated):
    async with connected(permitting('publish: {deny: "no"}'), dedicated_inboxes=dedicated) as (
        nc,
        _,
    ):
        with pytest.raises(PermissionDenied) as caught:
            await nc.request("no", timeout=FOR_EVER)
        assert caught.value.outcome is Outcome.REJECTED
        async with nc.request_many("no", timeout=FOR_EVER) as replies:
            with pytest.raises(PermissionDenied):
                await replies.receive()
        await nc.flush()


@pytest.mark.parametrize("dedicated", [False, True])
async def test_a_request_whose_inbox_is_denied_raises_at_once(dedicated):
    config = permitting('subscribe: {deny: "_INBOX.>"}')
    async with connected(config, dedicated_inboxes=dedicated) as (nc, _):
        for _ in range(2):
            with pytest.raises(PermissionDenied, match="_INBOX") as caught:
                await nc.request("rpc", timeout=FOR_EVER)
            assert caught.value.outcome is not Outcome.REJECTED  # It may well have been served.
        await assert_unharmed(nc)


@pytest.mark.parametrize(
    ("config", "subject", "queue"),
    [
        (permitting('subscribe: {deny: "no"}'), "no", None),
        (permitting('subscribe: {deny: "no"}'), "no", "workers"),
        ("max_sub_tokens: 2", "a.b.c", None),
    ],
    ids=["plain", "queue", "too many tokens"],
)
async def test_a_denied_subscribe_raises_on_entry(config, subject, queue):
    async with connected(config) as (nc, _):
        with pytest.raises(PermissionDenied, match=subject):
            await nc.subscribe(subject, queue=queue).__aenter__()
        assert nc.statistics().subscriptions == 0
        await assert_unharmed(nc)


async def test_an_error_that_names_nothing_reaches_the_subscribes_that_caused_it():
    entered, refused = [], []

    async def enter(subject):
        try:
            async with nc.subscribe(subject) as sub:
                entered.append(subject)
                await sub.receive()
        except BrokerError as error:
            refused.append(str(error))

    async with connected("max_subscriptions: 3") as (nc, _), trio.open_nursery() as nursery:
        for subject in "abcdefgh":
            nursery.start_soon(enter, subject)
        await eventually(lambda: len(entered + refused) == 8)
        assert refused == ["maximum subscriptions exceeded"] * 5
        for subject in entered:  # Each of the others is really there.
            await nc.publish(subject)


async def test_invalid_subject_raises_on_entry():
    async with connected(dial=altering(b"SUB a.b", b"SUB a..b")) as (nc, _):
        with pytest.raises(BrokerError, match="Invalid Subject"):
            await nc.subscribe("a.b").__aenter__()
        await assert_unharmed(nc)


async def test_invalid_publish_subject_is_only_a_complaint():
    # The server says it in pedantic mode alone, and delivers the message all the same.
    dial = altering(b'"pedantic":false', b'"pedantic":true')
    async with connected(dial=dial) as (nc, _), nc.events() as events:
        ticket = await nc.publish("$JS.*")
        assert "Invalid Publish Subject" in str((await next_event(events, BrokerComplaint)).error)
        assert await ticket.wait() is Outcome.CONFIRMED
        await assert_unharmed(nc)


@pytest.mark.parametrize("queue", [None, "workers"])
async def test_a_permission_revoked_later_ends_that_subscription_alone(queue):
    async with (
        connected(permitting('subscribe: ">"')) as (nc, server),
        nc.subscribe("kept") as kept,
        nc.subscribe("revoked", queue=queue) as revoked,
    ):
        await (await nc.publish("revoked", b"accepted")).confirmed()
        await server.reload(permitting('subscribe: "kept"'))
        assert (await revoked.receive()).data == b"accepted"
        with pytest.raises(PermissionDenied, match="revoked"):
            await revoked.receive()
        await nc.publish("kept", b"still here")
        assert (await kept.receive()).data == b"still here"


async def test_a_revoked_inbox_fails_the_requests_in_flight():
    async with connected(permitting('subscribe: ">"')) as (nc, server), nc.subscribe("rpc") as sub:
        ticket = await nc.submit_request("rpc", timeout=FOR_EVER)
        await sub.receive()
        await server.reload(permitting('subscribe: "rpc"'))
        with pytest.raises(PermissionDenied):
            await ticket.confirmed()


@pytest.mark.parametrize(
    ("config", "change", "subject", "words"),
    [
        ("max_control_line: 512", (b"", b""), "a" * 600, "maximum control line exceeded"),
        ("", (b"PUB a ", b"XYZ a "), "a", "Unknown Protocol Operation"),
        ("", (b"PUB a 5", b"PUB a 4"), "a", "Unknown Protocol Operation"),
        ("", (b"PUB a 5", b"PUB a b c 5"), "a", "connection"),
    ],
    ids=["control line", "unknown operation", "wrong count", "no -ERR at all"],
)
async def test_a_fatal_error_is_the_cause_of_the_loss(config, change, subject, words):
    async with connected(config, dial=altering(*change)) as (nc, _), nc.events() as events:
        ticket = await nc.publish(subject, b"12345")
        with pytest.raises(Disconnected, match=words) as caught:
            await ticket.confirmed()
        assert caught.value.outcome_unknown
        assert words in str((await next_event(events, LinkLost)).cause)
        with pytest.raises(Unconfirmed, match=words):
            await nc.flush()
        await (await nc.publish("b")).confirmed()


async def test_a_max_payload_lowered_in_secret_costs_one_link():
    async with connected("max_payload: 4096", user=None, password=None) as (nc, server):
        await server.reload("max_payload: 1024")
        await nc.publish("a", bytes(2000))
        with pytest.raises(Unconfirmed, match="Maximum Payload Violation"):
            await nc.flush()
        with pytest.raises(MessageTooLarge, match="1024"):
            await nc.publish("a", bytes(2000))


async def test_a_stale_connection_is_replaced():
    config = 'ping_interval: "50ms"\nping_max: 1'
    # On a slow machine even the handshake can go stale.
    options = {"dial": altering(b"PONG\r\n", b""), "reconnect": Reconnect(initial=True)}
    async with connected(config, **options) as (nc, _), nc.events() as events:
        assert "Stale Connection" in str((await next_event(events, LinkLost)).cause)
        await nc.wait_state(State.CONNECTED)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("max_connections: 1", "maximum connections exceeded"),
        (
            "accounts { A { users: [{user: u, password: p}], limits { max_connections: 1 } } }",
            "maximum account active connections exceeded",
        ),
    ],
    ids=["server", "account"],
)
async def test_a_full_server_is_named_and_is_worth_retrying(config, words):
    dials = 0

    async def make_room_at_the_fourth_dial(host, port):
        nonlocal dials
        if (dials := dials + 1) == 4:
            await first.aclose()
        return await trio.open_tcp_stream(host, port)

    async with connected(config) as (first, server):
        with pytest.raises(ConnectFailed, match=words) as caught:
            await nats.connect(server.url, **LOGIN).__aenter__()
        assert not isinstance(caught.value, AuthenticationFailed)
        policy = Reconnect(initial=True, min_delay=0.005)
        dial = make_room_at_the_fourth_dial
        async with nats.connect(server.url, **LOGIN, reconnect=policy, dial=dial) as second:
            await assert_unharmed(second)
        assert dials >= 4


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'"protocol":1', b'"protocol":7', "invalid client protocol"),
        (b'"headers":true', b'"headers":false', "no responders requires headers support"),
        (b"CONNECT {", b"CONNECT {{", "hung up|reset"),
    ],
)
async def test_a_refused_connect_names_the_reason(nats_server, old, new, words):
    with pytest.raises(ConnectFailed, match=words):
        await nats.connect(nats_server.url, dial=altering(old, new)).__aenter__()


@pytest.mark.nats_server(config='max_payload: 65536\nmax_pending: 131072\nwrite_deadline: "50ms"')
async def test_being_cut_off_as_a_slow_consumer_is_a_gap(nats_server, fault_proxy):
    async def flood_until_cut_off():
        await (await other.publish_many("a", [bytes(60_000)] * 16)).confirmed()
        return "Slow Consumer" in nats_server.log

    async with (
        nats.connect(fault_proxy.url, reconnect=EAGER) as nc,
        nats.connect(nats_server.url) as other,
        nc.subscribe("a") as sub,
    ):
        fault_proxy.pause()
        await eventually(flood_until_cut_off)
        fault_proxy.resume()
        while not nc.statistics().reconnects:
            with trio.move_on_after(0.01):
                message = await sub.receive()
                assert (len(message.data), message.gap_before) == (60_000, False)
        await nc.publish("a", b"after")
        while (message := await sub.receive()).data != b"after":
            pass
        assert message.gap_before


async def test_a_publish_that_is_denied_under_its_mapped_subject_is_rejected():
    config = 'mappings { old: "new" }\n' + permitting('publish: {deny: ["new"]}')
    async with connected(config) as (nc, _):
        ticket = await nc.publish("old")
        assert await ticket.wait() is Outcome.REJECTED
        with pytest.raises(PermissionDenied, match="new"):
            await nc.flush()
        with pytest.raises(PermissionDenied):
            await nc.request("old")
