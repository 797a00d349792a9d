"""The handshake, ERROR frames, hostile input and the ways in which a link ends."""

import logging

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    AuthenticationFailed,
    BrokerComplaint,
    BrokerError,
    ConnectFailed,
    Disconnected,
    Outcome,
    PermissionDenied,
    ProtocolError,
    Reconnect,
    State,
    SubscriptionClosed,
    Timeout,
    Unconfirmed,
)

Q = "/queue/a"


async def test_connect_says_who_we_are_and_leaving_says_goodbye(script, clock):
    options = {"user": "me", "password": "a:\\", "vhost": "v", "headers": {"client-id": "c"}}
    async with script.connect(**options) as client:
        names = {task.name for task in all_tasks(trio.lowlevel.current_task())}
        assert names == {"moonlink.supervisor", "moonlink.reader", "moonlink.writer"}
    assert script.line.frames[0].headers == {
        "host": "v",
        "login": "me",
        "passcode": "a:\\\\",
        "accept-version": "1.1,1.2",
        "heart-beat": "0,0",
        "client-id": "c",
    }
    assert script.line.frames[-1].command == "DISCONNECT"
    assert (client.state, script.line.closed) == (State.CLOSED, True)


def all_tasks(parent):
    for nursery in parent.child_nurseries:
        for task in nursery.child_tasks:
            yield task
            yield from all_tasks(task)


async def test_a_login_in_the_address_is_lifted_out(script, clock, caplog):
    caplog.set_level(logging.DEBUG)
    async with script.connect(" STOMP://me:hunter%402@Broker/ ") as client:
        assert client.servers == ["broker:61613"]
        assert "hunter" not in repr(client) + caplog.text
    headers = script.line.frames[0].headers
    assert (headers["login"], headers["passcode"], headers["host"]) == ("me", "hunter@2", "/")


async def test_a_secrets_function_is_asked_at_each_connect(script, clock):
    async def password():
        return f"secret{len(script.lines)}"

    async with script.connect(user="me", password=password, reconnect=Reconnect()):
        script.line.hang_up()
        await trio.sleep(1)
    assert [line.frames[0].headers["passcode"] for line in script.lines] == ["secret1", "secret2"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"user": "me", "password": "hunter2\nlogin:root"}, "password must be"),
        ({"user": b"me"}, "user must be"),
        ({"password": "hunter2"}, "needs user"),
        ({"servers": "me:hunter2@broker", "user": "me"}, "not both"),
        ({"servers": "nats://broker"}, "stomp://"),
        ({"vhost": "a\r"}, "vhost"),
        ({"headers": {"passcode": "hunter2"}}, "client's own"),
        ({"headers": {"a": "\n"}}, "handshake"),
        ({"heartbeat": (1, 1)}, "Heartbeat"),
        ({"limits": 5}, "MailboxLimits"),
        ({"max_frame_bytes": 0}, "max_frame_bytes"),
        ({"max_inbound_bytes": -1}, "max_inbound_bytes"),
    ],
)
async def test_a_bad_option_fails_before_any_io(script, clock, options, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        async with script.connect(**options):
            pass
    assert "hunter2" not in str(caught.value)
    assert script.lines == []


@pytest.mark.parametrize(
    ("answer", "kind", "cause"),
    [
        (b"ERROR\nmessage:Bad CONNECT\n\nAccess refused\0", AuthenticationFailed, "Access refused"),
        (b"ERROR\nmessage:shutting down\n\n\0", ConnectFailed, "shutting down"),
        (b"CONNECTED\n\n\0", ConnectFailed, "STOMP 1.0"),
        (b"HTTP/1.1 400 Bad Request\r\n", ConnectFailed, "HTTP/1.1"),
        (b"\n", ConnectFailed, "connect_timeout"),
        (b"\x15\x03\x03\x00\x02\x02\x0a", ConnectFailed, r"in TLS: use stomp\+ssl://"),
        (None, ConnectFailed, r"hung up.*stomp\+ssl://"),
    ],
)
async def test_a_failed_handshake_names_its_cause(script, clock, answer, kind, cause):
    script.reactions["CONNECT"] = lambda _: (
        script.line.say_raw(answer) if answer else script.line.hang_up()
    )
    with pytest.raises(ConnectFailed, match=cause) as caught:
        async with script.connect():
            pass
    assert (type(caught.value), script.line.closed) == (kind, True)


async def test_an_error_with_a_receipt_id_goes_to_that_call_alone(script, clock):
    script.ignored = {"SEND"}
    async with script.connect() as client, client.events() as events:
        spared, refused = [await client.submit(Q, b"", receipt=True) for _ in range(2)]
        await refused.written()
        script.line.refuse(script.line.of("SEND")[1], "not authorized")
        with pytest.raises(PermissionDenied) as caught:
            await refused.confirmed()
        assert (caught.value.outcome, caught.value.outcome_unknown) == (Outcome.REJECTED, False)
        assert isinstance(events.receive_nowait(), BrokerComplaint)
        script.line.confirm(script.line.of("SEND")[0])
        await spared.confirmed()


async def test_a_refusal_that_finds_no_listener_fails_the_next_flush(script, clock):
    script.ignored = {"SEND"}
    async with script.connect() as client:
        for is_cancelled in (False, True):
            ticket = await client.submit(Q, b"", receipt=True)
            await ticket.written()
            if is_cancelled:
                ticket.cancel()
            script.line.refuse(script.line.of("SEND")[-1], "too full")
            with pytest.raises(BrokerError, match="too full"):
                await client.flush()
            await client.flush()


async def test_an_anonymous_error_reaches_receipts_flush_and_events(script, clock):
    script.ignored = {"SEND"}
    async with script.connect() as client, client.events() as events:
        tickets = [await client.submit(Q, b"", receipt=True) for _ in range(2)]
        await tickets[1].written()
        script.line.say("ERROR", {"message": "label"}, b"the reason\n\tat org.Trace(A.java)")
        assert str((await events.receive()).error) == "label: the reason"
        with pytest.raises(BrokerError, match="the reason"):
            await client.flush()
        await client.flush()
        for ticket in tickets:
            assert (type(ticket.error), ticket.error.outcome_unknown) == (BrokerError, True)
        assert client.state is State.CONNECTED


async def test_an_anonymous_error_ends_a_flush_under_way_once(script, clock):
    script.reactions["ABORT"] = lambda _: script.line.say("ERROR")
    async with script.connect() as client:
        with pytest.raises(BrokerError, match="no reason"):
            await client.flush()
        script.reactions.clear()
        await client.flush()


async def test_leaving_waits_for_the_broker_even_after_an_error(script, clock):
    script.reactions["SEND"] = lambda _: script.line.say("ERROR", {"message": "no"})
    script.ignored = {"ABORT"}

    async def answer_late():
        await trio.sleep(1)
        script.line.confirm(script.line.frames[-1])

    async with trio.open_nursery() as nursery:
        nursery.start_soon(answer_late)
        with pytest.raises(BrokerError):
            async with script.connect() as client:
                await client.submit(Q, b"")
    assert (script.line.frames[-1].command, trio.current_time()) == ("DISCONNECT", 1)


@pytest.mark.parametrize(("pause", "is_the_reason"), [(0, True), (10, False)])
async def test_the_end_of_input_decides_whether_an_error_was_fatal(
    script, clock, pause, is_the_reason
):
    async with script.connect() as client:
        script.line.say("ERROR", {"message": "last words"})
        await trio.sleep(pause)
        script.line.hang_up()
        await client.wait_state(State.CLOSED)
        with pytest.raises(Disconnected) as caught:
            await client.send(Q, b"")
        assert ("last words" in str(caught.value)) == is_the_reason
        await client.aclose()


async def test_a_flood_of_errors_does_not_flood_the_log(script, clock, caplog):
    async with script.connect() as client:
        script.line.say_raw(b"ERROR\n\n%b\0" % (b"x " * 10_000) * 200)
        await wait_all_tasks_blocked()
        await client.aclose()
    assert 0 < len(caplog.text) < 10_000


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (b"MESSAGE\ncontent-length:99999999999\n\n", {}, "max_inbound_bytes=67108864"),
        (b"MESSAGE\n\n" + bytes(range(1, 200)), {"max_inbound_bytes": 99}, "max_inbound_bytes=99"),
        (b"MESSAGE\na:" + b"x" * 70_000, {}, "max_inbound_line_bytes=65536"),
        (b"MESSAGE\n" + b"a:b\n" * 5000, {}, "max_inbound_headers=4096"),
        (b"x" * 100, {}, "expected a STOMP command"),
        (b"CONNECTED\n\n\0", {}, "may not send CONNECTED"),
    ],
    ids=range(6),
)
async def test_broken_or_oversized_input_ends_the_block_at_once(
    script, clock, data, options, cause
):
    async def listen():
        async with script.connect(**options) as client, client.subscribe(Q) as subscription:
            script.line.deliver(subscription, b"before")
            script.line.say_raw(data)
            async for message in subscription:
                received.append(message.data)

    received = []
    with pytest.raises(ProtocolError, match=cause):
        await listen()
    assert (received, trio.current_time()) == ([b"before"], 0)


async def test_frames_for_nobody_are_dropped(script, clock):
    async with script.connect() as client:
        for number in range(100):
            script.line.say("MESSAGE", {"subscription": str(number)})
            script.line.say("RECEIPT", {"receipt-id": f"x{number}"})
        script.line.say("MESSAGE")
        await client.flush()
        assert client.statistics().messages_received == 101


async def test_a_frame_that_is_cut_short_is_named(script, clock):
    async with script.connect() as client, client.events() as events:
        script.line.say_raw(b"MESSAGE\n\nhalf")
        script.line.hang_up()
        assert "middle of a frame" in str((await events.receive()).cause)
        await client.aclose()


async def test_a_lost_link_tells_of_each_message_and_sends_none_again(script, clock):
    async with script.connect(reconnect=Reconnect()) as client:
        await client.send(Q, b"known to be read")
        await client.flush()
        script.ignored = {"SEND"}
        written = await client.send(Q, b"written")
        unanswered = await client.submit(Q, b"unanswered", receipt=True)
        await unanswered.written()
        script.line.allow(10)
        torn = await client.submit(Q, b"torn")
        await wait_all_tasks_blocked()
        queued = await client.submit(Q, b"queued")
        script.line.hang_up()
        await client.wait_state(State.RECONNECTING)
        assert [ticket.outcome.name for ticket in (written, unanswered, torn, queued)] == [
            "WRITTEN",
            "WRITTEN",
            "UNKNOWN",
            "NOT_SENT",
        ]
        await client.send(Q, b"new")
        with pytest.raises(Unconfirmed) as caught:
            await client.flush()
        assert (caught.value.not_sent, caught.value.in_doubt) == (1, 3)
    assert script.line.bodies == [b"new"]


async def test_a_request_fails_at_once_with_its_link_and_the_next_one_works(script, clock):
    def reply(request):
        script.line.confirm(request)
        names = {"subscription": "reply-to", "correlation-id": "correlation-id"}
        script.line.say("MESSAGE", {k: request.headers[v] for k, v in names.items()}, b"reply")

    script.reactions["SEND"] = lambda frame: (script.line.confirm(frame), script.line.hang_up())
    async with script.connect(reconnect=Reconnect()) as client:
        with pytest.raises(Disconnected) as caught:
            await client.request(Q, b"first")
        assert (caught.value.outcome_unknown, trio.current_time()) == (True, 0)
        script.reactions["SEND"] = reply
        assert (await client.request(Q, b"second")).data == b"reply"
    assert [len(line.of("SUBSCRIBE")) for line in script.lines] == [1, 1]
    assert script.line.bodies == [b"second"]


async def test_calls_may_be_rejected_while_there_is_no_link(script, clock):
    async with script.connect(reconnect=Reconnect(when_down="reject")) as client:
        script.line.hang_up()
        await client.wait_state(State.RECONNECTING)
        with pytest.raises(Disconnected) as caught:
            await client.submit(Q, b"")
        assert caught.value.outcome is Outcome.NOT_SENT


async def test_a_reply_cannot_answer_a_request_that_has_not_left(script, clock):
    async def guess_the_next_ids(request):
        await trio.sleep(1)
        for number in range(20):
            guess = {"subscription": request.headers["reply-to"], "correlation-id": str(number)}
            script.line.say("MESSAGE", guess)

    async with script.connect() as client, trio.open_nursery() as nursery:
        with pytest.raises(Timeout):
            await client.request(Q, b"")
        script.line.allow(0)
        await client.submit(Q, b"", timeout=100)
        await wait_all_tasks_blocked()
        nursery.start_soon(guess_the_next_ids, script.line.of("SEND")[0])
        with pytest.raises(Timeout) as caught:
            await client.request(Q, b"")
        assert caught.value.outcome is Outcome.NOT_SENT
        script.line.allow()


@pytest.mark.parametrize(("blocked_for", "state"), [(4, State.CONNECTED), (6, State.CLOSED)])
async def test_an_anonymous_error_leaves_a_slow_write_its_time(script, clock, blocked_for, state):
    async with script.connect() as client:
        script.line.allow(10)
        ticket = await client.submit("/queue/a", b"slow", receipt=True, timeout=5)
        await wait_all_tasks_blocked()
        script.line.say("ERROR", {"message": "about something else"})
        assert await ticket.wait() is Outcome.UNKNOWN
        await trio.sleep(blocked_for)
        script.line.allow()
        await trio.sleep(2)
        assert client.state is state
        await client.aclose()


@pytest.mark.parametrize("user", [None, "me"])
async def test_a_refused_login_says_if_none_was_given(script, clock, user):
    script.reactions["CONNECT"] = lambda _: script.line.say("ERROR", {"message": "Access refused"})
    with pytest.raises(AuthenticationFailed) as caught:
        async with script.connect(user=user):
            pass
    assert ("no login was given" in str(caught.value)) == (user is None)


async def test_reading_a_ticket_does_not_excuse_a_lost_link(script, clock):
    async def produce():
        async with script.connect(reconnect=Reconnect()) as client:
            ticket = await client.submit(Q, b"", receipt=True)
            await ticket.written()
            script.line.hang_up()
            assert await ticket.wait() is Outcome.WRITTEN
            assert isinstance(ticket.error, Disconnected)

    script.ignored = {"SEND"}
    with pytest.raises(Unconfirmed, match="1 in doubt"):
        await produce()


async def test_a_refused_reply_queue_fails_its_requests_and_is_asked_for_again(script, clock):
    script.reactions["SUBSCRIBE"] = lambda frame: script.line.refuse(frame, "not authorized")
    async with script.connect() as client:
        for _ in range(2):
            with pytest.raises(PermissionDenied, match="queue for replies") as caught:
                await client.request(Q, b"")
            assert caught.value.outcome_unknown
        assert (len(script.line.of("SUBSCRIBE")), trio.current_time()) == (2, 0)


@pytest.mark.parametrize(
    ("reason", "kind"), [("not authorized", PermissionDenied), ("too full", BrokerError)]
)
async def test_respond_raises_any_refusal_but_that_of_a_late_reply(script, clock, reason, kind):
    script.reactions["SEND"] = lambda frame: script.line.refuse(frame, reason)
    async with script.connect() as client, client.subscribe(Q) as subscription:
        script.line.deliver(subscription, b"1", **{"reply-to": "/temp-queue/r"})
        with pytest.raises(kind, match=reason):
            await (await subscription.receive()).respond(b"")


async def test_a_wrong_argument_is_named_and_nothing_is_sent(script, clock):
    async with script.connect() as client, client.transaction() as transaction:
        with pytest.raises(TypeError, match="Message itself, not str"):
            await transaction.ack("some id")
        for send in (client.send, client.submit, client.request, transaction.send):
            with pytest.raises(ValueError, match="persistent must be True or False, not 'false'"):
                await send(Q, b"", persistent="false")
        with pytest.raises(ValueError, match="content-length, destination, persistent, receipt"):
            await client.send(Q, b"", headers={"destination": Q})
    assert script.line.of("SEND") + script.line.of("ACK") == []


@pytest.mark.parametrize("server", ["RabbitMQ/3", "ActiveMQ/5"])
async def test_an_ack_after_the_block_says_where_the_message_is(script, clock, server):
    async with script.connect(server=server) as client:
        async with client.subscribe(Q) as subscription:
            script.line.deliver(subscription, b"1")
            message = await subscription.receive()
        with pytest.raises(SubscriptionClosed, match="deliver this message again"):
            await message.ack()


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        ("cause", "resource_locked"),
        ("noise receipt cause hang-up", "resource_locked"),
        ("noise hang-up", "Processing error"),
        ("receipt", "Processing error"),
        ("", "Processing error"),
    ],
)
async def test_rabbitmqs_vague_error_gives_way_only_to_the_cause_of_a_close(
    script, clock, then, expected
):
    async def follow_up():
        await trio.sleep(0.1)
        if "noise" in then:
            script.line.say("ERROR", {"message": "No subscription found"})
        if "receipt" in then:
            script.line.confirm(script.line.of("SEND")[0])
        if "cause" in then:
            script.line.say("ERROR", {"message": "resource_locked"})
        if "hang-up" in then:
            script.line.hang_up()

    script.reactions["SEND"] = lambda _: script.line.say("ERROR", {"message": "Processing error"})
    async with script.connect(server="RabbitMQ/3.10.8") as client, trio.open_nursery() as nursery:
        nursery.start_soon(follow_up)
        with pytest.raises(BrokerError, match=expected):
            await client.send("/queue/a", b"", receipt=True)
        await client.aclose()


@pytest.mark.parametrize(("version", "waits"), [("4.3.0", True), ("4.4.0", False)])
async def test_only_a_broker_that_has_a_vague_error_is_given_time_for_another(
    script, clock, version, waits
):
    script.reactions["SEND"] = lambda frame: script.line.say(
        "ERROR", {"message": "Processing error", "receipt-id": frame.headers["receipt"]}
    )
    async with script.connect(server=f"RabbitMQ/{version}") as client:
        start = trio.current_time()
        with pytest.raises(BrokerError, match="Processing error"):
            await client.send("/queue/a", b"", receipt=True)
        assert (trio.current_time() > start) == waits
        await client.aclose()


@pytest.mark.parametrize("second", ["Processing error", "Invalid destination"])
async def test_a_vague_error_does_not_swallow_the_next_frames(script, clock, second):
    async def subscribe():
        with pytest.raises(BrokerError, match="Processing error"):
            async with client.subscribe("/queue/a"):
                pass

    script.ignored = {"SUBSCRIBE", "SEND"}
    async with script.connect(server="RabbitMQ/3.10.8") as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(subscribe)
            await wait_all_tasks_blocked()
            await client.send("/topic/b", b"")
            script.ignored = set()
            script.line.say("ERROR", {"message": "Processing error"})
            script.line.say("ERROR", {"message": second})
        with pytest.raises(BrokerError, match=second):
            await client.flush()
