"""Listing dead letters, running them again and deleting them."""

import random

import pytest

from moonlink import Disconnected, Reject, Timeout, Worker, nats
from tests.stomp.helpers import on
from tests.support import eventually
from tests.workers.rigs import (
    JETSTREAM,
    STOMP,
    bodies,
    ignore,
    nothing,
    on_acknowledging,
    reject,
    working,
)


@pytest.fixture(autouse=True)
def _brief_silence(monkeypatch):
    monkeypatch.setattr("moonlink.stomp._core.job_queues._SILENCE", 0.5)


def as_seen(message):
    origin = getattr(message, "subject", None) or message.destination
    return origin, sorted(message.headers.items()), message.data


async def listed(rig, worker, client):
    async with worker.dead_letters(await rig.source(client)) as letters:
        return sorted([letter.message.data async for letter in letters])


@on_acknowledging
@pytest.mark.parametrize("is_named", [False, True])
async def test_looking_removes_nothing_and_run_and_delete_do(rig, is_named):
    async def handle(message):
        seen.setdefault(message.data, []).append(as_seen(message))
        if not is_mended or message.data == b"1":
            raise Reject("no customer", code=404)

    seen, is_mended = {}, False
    worker = Worker(handle, dead_letter=rig.dead_letter if is_named else None, on_error=ignore)
    async with working(rig, worker):
        await rig.put(*bodies(4), headers={"Tenant": "a"})
        await eventually(lambda: worker.statistics().dead == 4)
    is_mended = True
    async with rig.connect() as client:
        assert await listed(rig, worker, client) == bodies(4)
        async with worker.dead_letters(await rig.source(client)) as letters:
            async for letter in letters:
                assert (letter.reason, letter.attempts, letter.code) == ("no customer", 1, 404)
                match letter.message.data:
                    case b"0":
                        await letter.run()
                        with pytest.raises(RuntimeError, match="already"):
                            await letter.run()
                    case b"1":
                        with pytest.raises(Reject):
                            await letter.run()
                    case b"2":
                        await letter.delete()
        with pytest.raises(RuntimeError, match="inside"):
            await letter.delete()
        assert await listed(rig, worker, client) == [b"1", b"3"]
    assert seen[b"0"] == [seen[b"0"][0]] * 2
    await rig.assert_left(0)


async def give_up_on(rig, count):
    async with working(rig, worker := Worker(reject, on_error=ignore)):
        await rig.put(*bodies(count))
        await eventually(lambda: worker.statistics().dead == count)


@on(*JETSTREAM)
async def test_a_letter_that_another_listing_has_run_is_not_run_again(rig):
    async def handle(message):
        runs.append(message.data)

    await give_up_on(rig, 1)
    runs, worker = [], Worker(handle)
    async with (
        worker.dead_letters(rig.consumer) as ours,
        worker.dead_letters(rig.consumer) as theirs,
    ):
        letter = await anext(ours)
        await (await anext(theirs)).run()
        with pytest.raises(nats.MessageNotFound, match="since it was listed"):
            await letter.run()
    assert runs == [b"0"]


@on(*STOMP)
async def test_letters_that_went_back_with_a_lost_link_are_not_run(rig):
    async def handle(message):
        runs.append(message.data)

    await give_up_on(rig, 2)
    runs, worker = [], Worker(handle)
    async with rig.connect() as client, worker.dead_letters(await rig.source(client)) as letters:
        rig.proxy.cut()
        await eventually(lambda: client.statistics().reconnects)
        for letter in [await anext(letters), await anext(letters)]:
            with pytest.raises(Disconnected, match="list it again"):
                await letter.run()
    assert not runs


@on("jetstream-peer")
async def test_a_letter_whose_deletion_failed_says_so_and_is_not_run_twice(rig):
    async def handle(message):
        runs.append(message.data)
        rig.proxy.pause()

    await give_up_on(rig, 1)
    runs, worker = [], Worker(handle)
    async with rig.connect() as client:
        async with worker.dead_letters(await rig.source(client)) as letters:
            letter = await anext(letters)
            with pytest.raises(Timeout, match="The job is done"):
                await letter.run()
            rig.proxy.resume()
            await letter.run()
        assert (runs, await listed(rig, worker, client)) == ([b"0"], [])


@on("jetstream-peer", "activemq-peer", "rabbitmq-peer")
async def test_it_shows_both_places_and_only_this_sources_letters(rig):
    async def give_up(body, **options):
        async with working(rig, worker := Worker(reject, on_error=ignore, **options)):
            await rig.put(body)
            await eventually(lambda: worker.statistics().dead)

    await give_up(b"own")
    await give_up(b"named", dead_letter=rig.dead_letter)
    notes = {"Reason": "no", "Origin": "other", "Stream": "S", "Consumer": "other"}
    headers = {f"Moonlink-Dead-{name}": value for name, value in notes.items()}
    send = rig.js.publish if hasattr(rig, "js") else rig.client.send
    await send(rig.dead_letter, b"another source's", headers=headers)
    await send(rig.dead_letter, b"no dead letter")
    async with rig.connect() as client:
        worker = Worker(nothing, dead_letter=rig.dead_letter)
        assert await listed(rig, worker, client) == [b"named", b"own"]


@on(*STOMP)
async def test_a_letter_of_the_first_format_is_found_by_its_origin(rig):
    async def handle(messages):
        seen.extend((each.destination, each.headers["Tenant"], each.data) for each in messages)

    notes = {"Reason": "KeyError", "Attempts": "4", "Origin": rig.origin}
    headers = {f"Moonlink-Dead-{name}": value for name, value in notes.items()}
    await rig.client.send(rig.dead_letter, b"job", headers=headers | {"Tenant": "a"}, receipt=True)
    seen, worker = [], Worker(handle, batch=5, dead_letter=rig.dead_letter)
    async with worker.dead_letters(await rig.source(rig.client)) as letters:
        async for letter in letters:
            await letter.run()
    assert seen == [(rig.origin, "a", b"job")]


@on(*JETSTREAM)
async def test_it_ends_with_those_that_were_there_and_answers_touch_no_consumer(rig):
    async def handle(message):
        if message.metadata.num_delivered == 1:
            raise Reject("no")
        await message.in_progress()
        await message.ack(confirm=True)
        sequences.append(message.metadata.stream_seq)
        await rig.put(b"more")
        await eventually(lambda: worker.statistics().dead == 2 + len(sequences))

    sequences, worker = [], Worker(handle, concurrency=1, on_error=ignore)
    async with working(rig, worker):
        await rig.put(*bodies(2))
        await eventually(lambda: worker.statistics().dead == 2)
        async with worker.dead_letters(rig.consumer) as letters:
            async for letter in letters:
                await letter.run()
    assert sequences == [1, 2]


@on("jetstream", "rabbitmq4")
@pytest.mark.parametrize("is_named", [False, True])
async def test_a_letter_in_parts_is_put_together_and_deleted_whole(rig, is_named):
    size = 2**20 - 10 if hasattr(rig, "js") else 2**22 - 1000
    body = random.Random(1).randbytes(size)
    worker = Worker(reject, dead_letter=rig.dead_letter if is_named else None, on_error=ignore)
    async with working(rig, worker) as client:
        if hasattr(rig, "js"):
            await rig.put(body)
        else:
            async with rig.connect(max_frame_bytes=2**22) as sender:
                await sender.send(rig.origin, body, receipt=True)
        await eventually(lambda: worker.statistics().dead)
        async with worker.dead_letters(await rig.source(client)) as letters:
            [letter] = [each async for each in letters]
            assert letter.message.data == body
            await letter.delete()
    if hasattr(rig, "js"):
        assert (await rig.js.stream_info("S")).state.messages == 1
        assert (await rig.js.stream_info("MOONLINK_JOBS")).state.messages == 0
    else:
        assert not await rig.take_all(rig.dead_letter if is_named else rig.own_place)


@on("rabbitmq", "rabbitmq4", "rabbitmq-peer")
async def test_listing_a_quorum_queue_is_refused(rig):
    await rig.client.send(rig.dead_letter, b"", headers={"x-queue-type": "quorum"}, receipt=True)
    with pytest.raises(ValueError, match="quorum queue counts"):
        await listed(rig, Worker(nothing, dead_letter=f"/amq{rig.dead_letter}"), rig.client)


@on("jetstream-peer")
async def test_core_nats_has_none_and_a_new_consumer_neither(rig):
    assert await listed(rig, Worker(nothing), rig.nc) == []
    with pytest.raises(ValueError, match="Core NATS keeps no"):
        async with Worker(nothing).dead_letters(rig.nc.subscribe("a")):
            pass
    assert await nats.JetStream(rig.nc).stream_names() == ["S"]


@on("activemq")
async def test_a_listing_goes_on_past_the_brokers_page(rig):
    worker = Worker(reject, on_error=ignore)
    await rig.put(b"job")
    async with working(rig, worker):
        await eventually(lambda: worker.statistics().dead)
    [letter] = await rig.own_dead_letters()
    headers = {name: value for name, value in letter.headers.items() if "Moonlink" in name}
    for _ in range(900):
        await rig.client.submit(rig.own_place, b"job", headers=headers, timeout=60)
    await rig.client.flush()
    assert len(await listed(rig, worker, rig.client)) == 900
