"""What a user does on every deployment. Each is named after its row of permissions."""

import pytest
import trio

from moonlink import PermissionDenied, Reject, Worker, nats
from tests.jetstream.helpers import read, span
from tests.stores.helpers import initial, noise, pairs
from tests.support import eventually

SCENARIOS = {}


def needs(feature):
    def register(scenario):
        SCENARIOS[feature] = scenario
        return scenario

    return register


@needs("Publishing to a stream")
async def publishing(place):
    first = await place.js.publish("s.a", b"1", msg_id="1")
    async with place.js.publisher() as publisher:
        ticket = await publisher.publish("s.a", b"1", msg_id="1")
    assert (ticket.ack.seq, ticket.ack.duplicate) == (first.seq, True)


@needs("`fetch`, `consume` and workers")
async def consuming(place):
    for number in range(30):
        await place.admin.publish("s.job", b"%d" % number)
    consumer, seen = await place.js.consumer("S", "C"), []

    async def handle(message):
        seen.append(int(message.data))

    async def take(message):
        await handle(message)
        await message.ack()

    for message in await consumer.fetch(5):
        await take(message)
    async with consumer.consume(max_messages=0) as messages:
        for _ in range(5):
            await take(await messages.receive())
    async with trio.open_nursery() as nursery:
        await nursery.start((worker := Worker(handle, concurrency=4)).serve, consumer)
        await eventually(lambda: len(seen) >= 30)
        await worker.stop()
    assert sorted(seen) == list(range(30))


@needs("Also a worker's retries, dead letters and `key`")
async def failing(place):
    async def handle(message):
        runs.append(message.data)
        if runs.count(message.data) == 1:
            raise KeyError if message.data == b"retried" else Reject("no")

    def has_ended_both():
        return worker.statistics().done and worker.statistics().dead

    def note(message, error):
        errors.append(type(error))

    consumer = await place.js.consumer("S", "C")
    for key in None, lambda message: message.subject:
        runs, errors, worker = [], [], Worker(handle, key=key, retry=[0.2], on_error=note)
        for body in b"retried", b"rejected":
            await place.admin.publish("s.job", body)
        async with trio.open_nursery() as nursery:
            await nursery.start(worker.serve, consumer)
            await eventually(has_ended_both, timeout=45)
            await worker.stop()
        async with worker.dead_letters(consumer) as letters:
            async for letter in letters:
                await letter.run()
        assert sorted(runs) == [b"rejected", b"rejected", b"retried", b"retried"]
        # A cluster that has just lost a node may need a second try to make the worker's stream.
        assert {KeyError, Reject} <= set(errors)
        assert PermissionDenied not in errors


@needs("A push consumer, whose reader also subscribes to its `deliver_subject`")
async def being_pushed_to(place):
    for _ in range(30):
        await place.admin.publish("s.pushed", bytes(100_000))
    async with (await place.js.consumer("S", "P")).consume() as messages:
        found = await read(messages, 30, ack=True)
    assert found == span(found[0], found[0] + 29)


@needs("`ordered`")
async def reading_in_order(place):
    for subject in ("s.x", "s.x", "s.x", "s.y"):
        await place.admin.publish(subject, b"")
    async with place.js.ordered("S", filter_subjects="s.x") as messages:
        assert len([message async for message in messages.backlog()]) == 3


async def writing_keys(place, key):
    kv = await place.js.key_value("B")
    await kv.update(key, b"2", await kv.create(key, b"1"))
    with pytest.raises(nats.KeyExists):
        await kv.create(key, b"3")
    await kv.delete(key)
    revision = await kv.create(key, b"4")
    entry = await kv.get(key)
    assert (entry.value, entry.revision) == (b"4", revision)
    return kv, revision


@needs("Getting and writing keys")
async def reading_a_revision(place):
    kv, revision = await writing_keys(place, "a")
    assert (await eventually(lambda: kv.get("a", revision=revision))).value == b"4"


@needs("Also listing, watching and leasing them")
async def watching_keys(place):
    kv, keys = await place.js.key_value("B"), [f"many.{number:04}" for number in range(1500)]
    async with place.admin.publisher() as publisher:
        for key in keys:
            await publisher.publish(f"$KV.B.{key}", bytes(3000))
    await kv.put("other", b"")
    assert await kv.keys("many.*") == keys
    async with kv.watch("many.*") as watcher, kv.watch(updates_only=True) as news:
        assert [entry.key for entry in await initial(watcher)] == keys
        async with kv.lease("many.lease") as lease:
            assert (await watcher.receive()).revision == lease.revision
            assert (await news.receive()).revision == lease.revision
    assert (await kv.history("many.lease"))[-1].operation is nats.KeyOperation.DELETE


@needs("All that, for the one key `k`")
async def one_key(place):
    await writing_keys(place, "k")
    kv = await place.js.key_value("B")
    async with kv.watch("k") as watcher:
        assert pairs(await initial(watcher)) == [("k", b"4")]
        await kv.delete("k")
        assert (await watcher.receive()).operation is nats.KeyOperation.DELETE
    async with kv.lease("k"):
        assert await kv.keys("k") == ["k"]
    await kv.modify("k", lambda value: b"5")
    async with kv.view("k") as view:
        assert view == {"k": b"5"}


@needs("Objects")
async def objects(place):
    store, data = await place.js.object_store("B"), noise(5 * 2**20)
    await store.put("a", b"earlier")
    await store.put("a", data)
    await store.put("b", b"")
    assert await store.get("a") == data
    await store.delete("b")
    assert await store.reclaim(older_than=0) == 0
    assert [info.name for info in await store.list()] == ["a"]
    assert (await store.status()).stream_info.state.messages == 40 + 2


@needs("A service, which also subscribes to its endpoints and `$SRV.>`")
async def serving(place):
    service = nats.Service("echo", version="1.0.0")

    @service.endpoint("echo")
    async def echo(request):
        await request.respond(request.data)

    async with trio.open_nursery() as nursery:
        await nursery.start(service.serve, place.nc)
        assert (await place.nc.request("echo", b"1")).data == b"1"
        await service.stop()
