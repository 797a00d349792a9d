"""What a user sees of Core NATS. Each test runs against the peer and the real server."""

from array import array
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import pytest
import trio

from moonlink import (
    ClientClosed,
    MailboxLimits,
    MessageTooLarge,
    NoResponders,
    Outcome,
    SendBudget,
    SlowConsumer,
    State,
    SubscriptionClosed,
    Timeout,
    nats,
    testing,
)
from tests.support import nats_executable, port_of


@pytest.fixture(params=["peer", "server"])
def open_broker(request):
    if request.param == "peer":
        return testing.nats_peer
    return partial(testing.nats_server, executable=nats_executable(), jetstream=False)


@pytest.fixture
async def url(open_broker):
    async with open_broker() as broker:
        yield broker.url


@pytest.fixture
async def nc(url):
    async with nats.connect(url, reconnect=None) as client:
        yield client


@pytest.fixture(params=[False, True], ids=["shared", "dedicated"])
async def asker(request, url):
    async with nats.connect(url, reconnect=None, dedicated_inboxes=request.param) as client:
        yield client


def unread(subscription):
    return [subscription.receive_nowait() for _ in range(subscription.pending)]


@asynccontextmanager
async def echoing(nc, subject):
    async def echo(requests):
        async for request in requests:
            await request.respond(request.data, headers=request.headers)

    async with trio.open_nursery() as nursery, nc.subscribe(subject) as requests:
        nursery.start_soon(echo, requests)
        yield


async def test_a_client_is_connected_inside_its_block_and_closed_after(url):
    async with nats.connect(url) as nc:
        assert nc.state is State.CONNECTED
        assert nc.servers == [f"127.0.0.1:{port_of(url)}"]
        assert nc.server_info.version.startswith("2.")
        assert nc.server_info.server_id
        assert nc.server_info.max_payload == nc.max_payload == 2**20
        assert not nc.server_info.jetstream
        ticket = await nc.publish("a", b"last words")
    assert nc.state is State.CLOSED
    assert ticket.outcome is Outcome.CONFIRMED


async def test_bodies_arrive_byte_for_byte(nc):
    bodies = [b"", b"\0\r\n\xff", b"PING\r\n", b"%d%s", bytes(range(256)) * 256, b"\r\n" * 2**19]
    async with nc.subscribe("100%s.é") as sub:
        for body in bodies:
            await nc.publish("100%s.é", body)
        for body in bodies:
            message = await sub.receive()
            assert (message.subject, message.data, message.reply) == ("100%s.é", body, None)
            assert (len(message.headers), message.status, message.gap_before) == (0, None, False)


@pytest.mark.parametrize("size", [4, 100_000])
async def test_any_bytes_like_payload_is_copied_before_the_call_returns(nc, size):
    buffer, numbers = bytearray(b"a" * size), array("I", [1, 2])
    async with nc.subscribe("a") as sub:
        await nc.publish("a", buffer)
        nc.publish_nowait("a", memoryview(buffer)[::2])
        await nc.publish_many("a", [buffer, numbers])
        buffer[:] = b"b" * size
        await nc.flush()
        sent = [b"a" * size, b"a" * (size // 2), b"a" * size, numbers.tobytes()]
        assert [message.data for message in unread(sub)] == sent


async def test_headers_keep_case_order_and_repeats(nc):
    pairs = [("b", "1"), ("A", "x: y"), ("B", ""), ("b", "2")]
    async with nc.subscribe("a") as sub:
        await nc.publish("a", b"x", reply="r", headers=pairs)
        message = await sub.receive()
    assert (message.headers.items(), message.reply, message.data) == (pairs, "r", b"x")


async def test_wildcards(nc):
    subjects = ["a", "a.b", "a.c", "a.b.c", "z.b"]
    matches = {"a.b": ["a.b"], "a.*": ["a.b", "a.c"], "a.>": subjects[1:4], "*.b": ["a.b", "z.b"]}
    async with AsyncExitStack() as stack:
        subs = [await stack.enter_async_context(nc.subscribe(pattern)) for pattern in matches]
        for subject in subjects:
            await nc.publish(subject)
        await nc.flush()
        assert {sub.subject: [each.subject for each in unread(sub)] for sub in subs} == matches


async def test_each_queue_group_gets_each_message_once(nc):
    jobs = [b"%03d" % number for number in range(200)]
    async with (
        nc.subscribe("jobs", queue="workers") as first,
        nc.subscribe("jobs", queue="workers") as second,
        nc.subscribe("jobs", queue="auditors") as auditor,
    ):
        await nc.publish_many("jobs", jobs)
        await nc.flush()
        assert sorted(job.data for job in unread(first) + unread(second)) == jobs
        assert [job.data for job in unread(auditor)] == jobs


async def test_max_messages_ends_a_subscription_cleanly(nc):
    async with nc.subscribe("a", max_messages=2) as sub:
        await nc.publish_many("a", [b"1", b"2", b"3"])
        assert [message.data async for message in sub] == [b"1", b"2"]
        with pytest.raises(NoResponders):
            await nc.request("a")


@pytest.mark.parametrize("headers", [None, {"A": "1"}])
@pytest.mark.parametrize(
    "bodies",
    [[], [b"1"], [b"", b""], [b"1", b"2"], [b"1", b"22"], [b"1", bytes(200_000), b"3"]],
    ids=lambda bodies: str([len(body) for body in bodies]),
)
async def test_publish_many_delivers_each_payload(nc, bodies, headers):
    async with nc.subscribe("a") as sub:
        ticket = await nc.publish_many("a", iter(bodies), headers=headers)
        assert await ticket.wait() is Outcome.CONFIRMED
        got = [(message.data, dict(message.headers)) for message in unread(sub)]
        assert got == [(body, headers or {}) for body in bodies]


async def test_headers_count_towards_max_payload_and_the_link_stays_up(nc):
    headers, fits = {"A": "1"}, bytes(nc.max_payload - len(b"NATS/1.0\r\nA: 1\r\n\r\n"))
    over = fits + b"!"

    async def publish_nowait(*args, **options):
        nc.publish_nowait(*args, **options)

    async def publish_many(subject, body, **options):
        await nc.publish_many(subject, [b"small", body], **options)

    async def request_many(*args, **options):
        async with nc.request_many(*args, **options):
            pass

    async with nc.subscribe("a") as sub:
        for send in (nc.publish, publish_nowait, publish_many, nc.request, request_many):
            with pytest.raises(MessageTooLarge, match="max_payload") as caught:
                await send("a", over, headers=headers)
            assert caught.value.outcome is Outcome.NOT_SENT
        await nc.publish("a", fits, headers=headers)
        assert (await sub.receive()).data == fits


async def test_without_echo_a_client_misses_only_its_own_messages(url, nc):
    async with nats.connect(url, echo=False) as quiet, quiet.subscribe("a") as sub:
        await (await quiet.publish("a", b"own")).confirmed()
        await nc.publish("a", b"other")
        assert (await sub.receive()).data == b"other"


async def test_publishers_under_a_tight_budget_lose_nothing_and_keep_their_order(url):
    async def publish(name):
        for number in range(100):
            await nc.publish(name, b"%d" % number)

    async with (
        nats.connect(url, budget=SendBudget(max_items=7, max_bytes=100)) as nc,
        nc.subscribe("*") as sub,
    ):
        async with trio.open_nursery() as nursery:
            for name in "abcde":
                nursery.start_soon(publish, name)
        await nc.flush()
        messages = unread(sub)
    for name in "abcde":
        assert [int(each.data) for each in messages if each.subject == name] == list(range(100))


async def test_concurrent_requests_each_get_their_own_reply(nc, asker):
    replies = {}

    async def ask(number):
        reply = await asker.request("echo", b"%d" % number, headers={"N": str(number)})
        replies[number] = reply.data, reply.headers["N"], reply.gap_before

    async with echoing(nc, "echo"), trio.open_nursery() as nursery:
        for number in range(100):
            nursery.start_soon(ask, number)
    assert replies == {number: (b"%d" % number, str(number), False) for number in range(100)}


async def test_one_task_can_have_many_requests_in_flight(nc, asker):
    async with echoing(nc, "echo"):
        tickets = [await asker.submit_request("echo", b"%d" % number) for number in range(50)]
        assert {await ticket.wait() for ticket in tickets} == {Outcome.CONFIRMED}
    assert [int(ticket.reply.data) for ticket in tickets] == list(range(50))


async def test_a_request_that_nobody_hears_fails_at_once(asker):
    with pytest.raises(NoResponders, match="'nobody'") as caught:
        await asker.request("nobody", timeout=3600)
    assert (caught.value.outcome, caught.value.outcome_unknown) == (Outcome.REJECTED, False)
    await asker.flush()


async def test_a_request_that_is_met_with_silence_times_out(nc, asker):
    async with nc.subscribe("silent"):
        with pytest.raises(Timeout, match="'silent'"):
            await asker.request("silent", timeout=0.02)
    assert asker.statistics().pending_requests == 0


async def test_a_new_inbox_can_take_replies(nc):
    inbox = nc.new_inbox()
    async with echoing(nc, "echo"), nc.subscribe(inbox) as replies:
        await nc.publish("echo", b"x", reply=inbox)
        assert (await replies.receive()).data == b"x"


async def test_request_many_gathers_replies(nc):
    async with (
        echoing(nc, "all"),
        echoing(nc, "all"),
        echoing(nc, "all"),
        nc.request_many("all", b"x", timeout=3600, max_replies=2) as replies,
    ):
        assert [reply.data async for reply in replies] == [b"x", b"x"]


async def test_request_many_says_when_nobody_listens(nc):
    async with nc.request_many("nobody", timeout=3600) as replies:
        with pytest.raises(NoResponders):
            await replies.receive()


async def test_the_1025th_unread_message_ends_that_subscription_alone(nc):
    async with (
        nc.subscribe("a") as stuck,
        nc.subscribe("a", limits=MailboxLimits(max_messages=2000)) as neighbour,
    ):
        await nc.publish_many("a", [b"x"] * 1024)
        await nc.flush()
        assert (stuck.pending, stuck.dropped) == (1024, 0)
        await nc.publish_many("a", [b"y"] * 2)
        await nc.flush()
        assert [message.data for message in unread(stuck)] == [b"x"] * 1024
        with pytest.raises(SlowConsumer, match=r"'a'.*1024 messages.*max_messages"):
            await stuck.receive()
        assert neighbour.pending == 1026


@pytest.mark.slow
async def test_a_plain_loop_takes_a_burst_of_a_million_at_the_default_limits(open_broker, url, nc):
    # The peer is itself written in Python, and would take ten seconds over a million.
    total = 50_000 if open_broker is testing.nats_peer else 1_000_000

    async def burst():
        async with nats.connect(url, reconnect=None) as publisher:
            for start in range(0, total, 10_000):
                numbers = range(start, start + 10_000)
                await publisher.publish_many("a", [number.to_bytes(3) for number in numbers])

    in_order = 0
    async with nc.subscribe("a") as sub, trio.open_nursery() as nursery:
        nursery.start_soon(burst)
        async for message in sub:
            assert int.from_bytes(message.data) == in_order
            in_order += 1
            if in_order == total:
                break
    assert (in_order, sub.dropped) == (total, 0)


async def test_unsubscribe_discards_what_is_unread_and_the_server_forgets(nc):
    async with nc.subscribe("a") as sub:
        await (await nc.publish("a")).confirmed()
        assert sub.pending == 1
        await sub.unsubscribe()
        with pytest.raises(SubscriptionClosed):
            await sub.receive()
        with pytest.raises(NoResponders):
            await nc.request("a")


async def test_a_drained_subscription_loses_nothing_and_the_client_goes_on(nc):
    async with nc.subscribe("a") as sub:
        await nc.publish_many("a", [b"x"] * 3001)
        await sub.receive()
        await sub.drain()
        await nc.publish("a", b"too late")
        assert [message.data async for message in sub] == [b"x"] * 3000
    async with echoing(nc, "a"):
        assert (await nc.request("a", b"again")).data == b"again"


async def test_a_draining_client_answers_what_it_had_been_asked(url, asker):
    async def serve(requests):
        await service.wait_state(State.DRAINING)
        async for request in requests:
            await request.respond(request.data)

    async with (
        nats.connect(url) as service,
        service.subscribe("work") as requests,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(serve, requests)
        tickets = [await asker.submit_request("work", b"%d" % number) for number in range(20)]
        await asker.flush()
        await service.drain()
        with pytest.raises(ClientClosed):
            await service.publish("a")
    for number, ticket in enumerate(tickets):
        await ticket.confirmed()
        assert int(ticket.reply.data) == number


async def test_a_bad_message_from_another_publisher_spoils_only_itself(url, nc):
    async with (
        nc.subscribe(">") as sub,
        await trio.open_tcp_stream("127.0.0.1", port_of(url)) as raw,
    ):
        await raw.send_all(
            b'CONNECT {"verbose":false,"pedantic":false,"headers":true}\r\n'
            b"HPUB a 7 8\r\ngarbage1\r\nPUB \xff \xfe.r 1\r\n2\r\n"
        )
        garbled, foreign = await sub.receive(), await sub.receive()
        assert (garbled.data, garbled.headers.malformed) == (b"1", True)
        assert (foreign.subject, foreign.data) == ("\udcff", b"2")
        await foreign.respond(b"3")
        answer = await sub.receive()
        assert (answer.subject, answer.data) == ("\udcfe.r", b"3")


async def test_many_subscriptions_and_requests_share_one_reader_and_one_writer(url):
    def descendants(task):
        for nursery in task.child_nurseries:
            for child in nursery.child_tasks:
                yield child
                yield from descendants(child)

    def system_tasks():
        return {task for each in root.child_nurseries for task in each.child_tasks}

    me, root = trio.lowlevel.current_task(), trio.lowlevel.current_root_task()
    before = system_tasks()
    async with AsyncExitStack() as stack:
        for dedicated in (False, True):
            nc = await stack.enter_async_context(nats.connect(url, dedicated_inboxes=dedicated))
            for number in range(100):
                await stack.enter_async_context(nc.subscribe(f"s.{number}"))
                await nc.submit_request(f"s.{number}", timeout=3600)
            await stack.enter_async_context(nc.request_many("s.0", timeout=3600))
            await nc.flush()
            assert nc.statistics().pending_requests == 101
            names = sorted(task.name for task in descendants(me))
            assert names == ["moonlink.reader", "moonlink.supervisor", "moonlink.writer"]
            assert system_tasks() == before
            await stack.aclose()
            assert list(descendants(me)) == []


async def test_a_quick_consumer_is_not_blamed_for_a_spell_in_which_the_process_is_starved(
    autojump_clock,
):
    async with (
        testing.nats_peer() as peer,
        nats.connect(dial=peer.dial) as nc,
        nc.subscribe("a", limits=MailboxLimits(max_messages=100)) as sub,
    ):
        await nc.publish_many("a", [b""] * 10_000)
        for number in range(10_000):
            await sub.receive()
            if 5000 <= number < 5600:
                autojump_clock.jump(0.0002)
    assert sub.dropped == 0
