"""A user's program, which test_package.py gives to ``mypy --strict --disallow-any-expr``.

It is checked and never run. Strict mode reports an ignore that is not needed, so `mistakes` fails
unless mypy really sees moonlink's types.
"""

from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import assert_never, assert_type

import trio

import moonlink
from moonlink import (
    Headers,
    MailboxLimits,
    MoonlinkError,
    Outcome,
    Reconnect,
    SendBudget,
    State,
    Ticket,
    Tls,
    nats,
    stomp,
    testing,
)


async def current_token() -> str:
    return (await trio.Path("token").read_text()).strip()


async def may_resend(ticket: Ticket) -> bool:
    try:
        await ticket.written()
        await ticket.confirmed()
    except MoonlinkError as error:
        assert_type(error.outcome, Outcome | None)
        return not error.outcome_unknown
    return assert_type(await ticket.wait(), Outcome) is Outcome.NOT_SENT


async def work(consumer: nats.Consumer, client: stomp.Client, kv: nats.KeyValue) -> None:
    async def on_either(message: nats.JetStreamMsg | stomp.Message) -> None:
        print(message.data, message.headers.get("Tenant"))

    async def on_stomp(message: stomp.Message) -> None:
        raise moonlink.Reject(message.destination, code=404)

    await moonlink.Worker(on_either, retry=[1, 2.5]).serve(consumer)
    await moonlink.Worker(on_either).serve(client.subscribe("/queue/a"))
    await moonlink.Worker(on_stomp).serve(consumer)  # type: ignore[arg-type]

    async def on_batch(messages: list[nats.JetStreamMsg]) -> None:
        raise moonlink.Later(30, pause=True)

    def subject_of(message: nats.JetStreamMsg) -> str:
        return message.subject

    batches = moonlink.Worker(on_batch, batch=500, key=subject_of)
    assert_type(batches.jobs()[0].message, nats.JetStreamMsg)
    async with batches.dead_letters(consumer) as letters:
        async for letter in letters:
            assert_type(letter.message, nats.JetStreamMsg)
    moonlink.Worker(on_stomp, batch=5)  # type: ignore[arg-type]
    await moonlink.Worker(on_batch).serve(consumer)  # type: ignore[arg-type, type-var]
    async with kv.lease("a") as lease:
        assert_type(lease.revision, int)


async def report(client: nats.Client | stomp.Client) -> None:
    assert_type(await client.wait_state(State.CONNECTED, State.DRAINING), State)
    assert_type(await client.rtt(), float)
    print(client.state, client.servers, client.statistics().messages_sent)
    async with client.events() as events:
        async for event in events:
            match event:
                case moonlink.LinkLost():
                    print(event.cause, event.not_sent + event.in_doubt)
                case moonlink.LinkRestored() | moonlink.LameDuck():
                    print(event.server)
                case moonlink.MessagesDropped():
                    print(event.subject, event.count)
                case moonlink.BrokerComplaint():
                    raise event.error
                case _:
                    assert_never(event)


async def core(nc: nats.Client) -> None:
    limits = MailboxLimits(max_messages=64, on_overflow="drop_oldest")
    async with nc.subscribe("jobs.*", queue="workers", limits=limits) as jobs:
        await may_resend(await nc.publish("jobs.a", bytearray(4), headers={"Trace-Id": "7"}))
        await may_resend(nc.publish_nowait("jobs.a", reply=nc.new_inbox(), headers=[("a", "b")]))
        await may_resend(await nc.publish_many("jobs.a", [b"1", memoryview(b"2")]))
        assert_type(await jobs.receive(), nats.Msg)
        assert_type(await jobs.receive_batch(8), list[nats.Msg])
        await jobs.drain()
        async for job in jobs:
            assert_type(job.headers.get("Trace-Id"), str | None)
            assert_type(job.headers.get("Attempt", 0), str | int)
            await job.respond(job.data, headers=Headers(job.headers.items()))

    assert_type((await nc.request("rpc", b"?", timeout=1)).data, bytes)
    assert_type((await nc.submit_request("rpc")).reply, nats.Msg | None)
    async with nc.request_many("rpc", max_replies=3) as replies:
        assert_type([reply.subject async for reply in replies], list[str])
    try:
        await nc.flush()
    except moonlink.Unconfirmed as error:
        print(error.not_sent, error.in_doubt)


async def streams(js: nats.JetStream) -> None:
    config = nats.StreamConfig(
        name="ORDERS",
        subjects=["orders.>"],
        max_age=3600,
        storage="memory",
        placement=nats.Placement(tags=["ssd"]),
        sources=[nats.StreamSource(name="OLD")],
    )
    assert_type((await js.create_stream(config)).state.messages, int)
    try:
        assert_type((await js.publish("orders.new", b"1", expected_last_seq=0)).seq, int)
        async with js.publisher(window=64) as publisher:
            ticket = await publisher.publish("orders.new", b"2", msg_id="2")
        assert_type(ticket.ack, nats.PubAck | None)
    except nats.PublishFailed as error:
        print(error.rejected, error.err_code)

    consumer = await js.create_consumer("ORDERS", nats.ConsumerConfig(durable_name="billing"))
    for fetched in await consumer.fetch(10, timeout=1):
        await fetched.nak(delay=fetched.metadata.num_delivered)
    async with consumer.consume(max_messages=16) as orders:
        async for order in orders:
            await order.in_progress()
            await (order.ack(confirm=True) if order.data else order.term("empty"))
    async with js.ordered("ORDERS", deliver_policy="last_per_subject") as latest:
        assert_type({each.subject: each.data async for each in latest.backlog()}, dict[str, bytes])

    await js.pause_consumer("ORDERS", consumer.name, until=datetime.now(UTC) + timedelta(hours=1))
    assert_type((await js.get_message("ORDERS", 1)).headers, Headers)
    print((await js.account_info()).limits.max_streams, (await consumer.info()).num_pending)
    for stream in await js.stream_names():
        assert_type(await js.purge_stream(stream, keep=1), int)


async def lines() -> AsyncIterator[bytes]:
    yield b"a line\n"


async def stores(js: nats.JetStream) -> None:
    kv = await js.create_key_value("config", history=5)
    await kv.update("theme", b"dark", await kv.create("theme", b"light"))
    assert_type(await kv.get("theme"), nats.KeyValueEntry | None)
    assert_type(await kv.keys("ui.*"), list[str])
    async with kv.watch("ui.>") as entries:
        async for entry in entries.initial():
            assert_type(entry.value, bytes)
        async for entry in entries:
            assert_type(entry.operation, nats.KeyOperation)

    store = await js.create_object_store("files")
    assert_type(await store.put("log", lines(), progress=print), nats.ObjectInfo)
    async with await trio.open_file("photo", "rb") as file:
        await store.put("photo", file)
    async with store.open("log") as contents:
        assert_type(await contents.receive_some(), bytes)
    async with store.watch() as changes:
        assert_type(await changes.receive(), nats.ObjectInfo)
    assert_type(await store.list(), list[nats.ObjectInfo])


async def services(nc: nats.Client) -> None:
    def complain(request: nats.ServiceRequest, error: Exception) -> None:
        print(request.subject, error)

    service = nats.Service("calc", version="1.0.0", on_error=complain)

    @service.group("v1").endpoint("add", max_concurrency=4)
    async def add(request: nats.ServiceRequest) -> None:
        await request.respond(b"%d" % sum(int(word) for word in request.data.split()))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(service.serve, nc)
        try:
            (await nc.request("v1.add", b"1 2")).raise_for_error()
        except nats.ServiceError as error:
            print(error.code, error.description)
        for instance in await nats.ServiceDirectory(nc).stats("calc"):
            print([(endpoint.num_requests, endpoint.data) for endpoint in instance.endpoints])
        await service.stop()


async def queues(client: stomp.Client) -> None:
    await may_resend(await client.send("/queue/a", b"1", persistent=True, receipt=True))
    assert_type((await client.submit("/queue/a", b"2")).cancel(), bool)
    assert_type((await client.request("/queue/rpc", b"?")).data, bytes)
    async with client.subscribe("/queue/a", ack="client", prefetch=8) as subscription:
        async for message in subscription:
            assert_type(message, stomp.Message)
            if not message.data:
                await message.nack(requeue=False)
                continue
            async with client.transaction() as transaction:
                await transaction.send("/queue/b", message.data, headers=message.headers)
                await transaction.ack(message)
    print(client.session.version, client.pending_sends)


def codecs() -> None:
    for event in nats.wire.Decoder().feed(b"PING\r\n"):
        if isinstance(event, nats.wire.Info):
            assert_type(event.fields["version"], object)
        elif isinstance(event, nats.wire.Msg):
            assert_type(nats.wire.encode_pub(event.subject, event.data), bytes)
    for frame in stomp.wire.Decoder().feed(stomp.wire.encode("SEND", {"destination": "a"})):
        assert_type(frame.headers["destination"], str)


async def main() -> None:
    async with (
        testing.nats_server(jetstream=True) as server,
        testing.fault_proxy(server.url) as proxy,
        nats.connect(
            [proxy.url],
            token=current_token,
            tls=Tls(ca_file=Path("ca.pem")),
            reconnect=Reconnect(max_attempts=3, when_down="reject"),
            budget=SendBudget(max_items=100),
        ) as nc,
    ):
        assert_type(nc, nats.Client)
        await core(nc)
        await services(nc)
        await server.restart()
        await streams(nats.JetStream(nc))
        await stores(nats.JetStream(nc, domain="hub"))
        await nc.drain()

    async with (
        testing.stomp_peer() as peer,
        stomp.connect(dial=peer.dial, heartbeat=stomp.Heartbeat(send=1)) as client,
    ):
        assert_type(client, stomp.Client)
        await queues(client)
        peer.cut()
        await report(client)


async def mistakes(nc: nats.Client, client: stomp.Client, kv: nats.KeyValue) -> None:
    await nc.publish("a", "text")  # type: ignore[arg-type]
    await client.send("/queue/a", b"", headers={"priority": 4})  # type: ignore[arg-type]
    client.subscribe("/queue/a", ack="manual")  # type: ignore[arg-type]
    nats.connect(tokken="secret")  # type: ignore[call-arg]
    stomp.connect(vhost=None)  # type: ignore[arg-type]
    nats.StreamConfig(name="A", retention="forever")  # type: ignore[arg-type]
    js = nats.JetStream(nc)
    await js.publish("a", msg_id=1)  # type: ignore[arg-type]
    await js.update_key_value("a", storage="tape")  # type: ignore[arg-type]
    await js.ensure_object_store("a", history=2)  # type: ignore[call-arg]
    entry = await kv.get("theme")
    print(entry.revision if entry.value else 0)  # type: ignore[union-attr, misc]
