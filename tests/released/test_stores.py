"""Today's code reads the buckets, objects, leases and dead letters that releases wrote."""

import json
from pathlib import Path

import pytest
import trio

from moonlink import Worker, nats
from tests.jetstream.conftest import nc, series, server
from tests.jetstream.peer import PEER
from tests.stores.helpers import initial

__all__ = ["nc", "series", "server"]

STREAMS = [
    stream
    for name in ("stores.json", "leases_and_letters.json")
    for stream in json.loads(Path(__file__).with_name(name).read_text())
]
NAME, CONTENT = "résumé/日本 *.>", b"\0\xff three chunks"
HISTORY = {
    "counter": [(2, "PUT", b"2"), (3, "PUT", b"3"), (4, "PUT", b"4")],
    "a/b=c.d-e_f": [(5, "PUT", "é".encode()), (6, "PUT", b"\0\xff")],
    "empty": [(7, "PUT", b"")],
    "deleted": [(8, "PUT", b"old"), (9, "DELETE", b"")],
    "purged": [(11, "PURGE", b"")],
    "back": [(12, "PUT", b"old"), (13, "DELETE", b""), (14, "PUT", b"new")],
}


async def replay(nc, config, messages):
    """Rebuild a stream by Core NATS alone, with each message under its own sequence number."""

    async def ask(subject, body, headers=None):
        answer = json.loads((await nc.request(subject, body, headers=headers)).data)
        assert "error" not in answer
        return answer

    name, filler, last = config["name"], config["subjects"][0].replace(">", "filler"), 0
    await ask(f"$JS.API.STREAM.CREATE.{name}", json.dumps(config).encode())
    for seq, subject, headers, body in messages:
        for _ in range(last + 1, seq):
            await ask(filler, b"")
        # A condition may name a message that has been replaced since.
        kept = [pair for pair in headers if not pair[0].startswith("Nats-Expected-")]
        last = (await ask(subject, body.encode(errors="surrogateescape"), kept))["seq"]
        assert last == seq
    await ask(f"$JS.API.STREAM.PURGE.{name}", json.dumps({"filter": filler}).encode())


@pytest.fixture
async def js(nc):
    for stream in STREAMS:
        await replay(nc, **stream)
    return nats.JetStream(nc)


def facts(entries):
    return [(entry.revision, entry.operation.name, entry.value) for entry in entries]


async def test_the_bucket_is_read_whole_and_can_be_written(js):
    kv = await js.key_value("config")
    status = await kv.status()
    assert (status.history, status.entries, status.description) == (3, 12, "réglages")
    assert status.metadata["owner"] == "ops"
    assert {key: facts(await kv.history(key)) for key in HISTORY} == HISTORY
    async with kv.watch(include_history=True) as watcher:
        assert facts(await initial(watcher)) == [row for rows in HISTORY.values() for row in rows]
    live = {key: rows[-1:] for key, rows in HISTORY.items() if rows[-1][1] == "PUT"}
    assert {key: facts([await kv.get(key)]) for key in await kv.keys()} == live
    assert (await kv.get("deleted"), await kv.get("purged")) == (None, None)
    assert (await kv.get("counter", revision=2)).value == b"2"

    assert await kv.update("counter", b"5", 4) == 15
    assert await kv.create("purged", b"again") == 16


async def test_the_object_store_is_read_whole_and_can_be_written(js):
    store = await js.object_store("files")
    status = await store.status()
    assert (status.description, status.metadata["a"]) == ("fichiers", "b")
    listed = {info.name: info for info in await store.list()}
    contents = {NAME: CONTENT, "empty": b"", "replaced": b"new", "link": CONTENT}
    assert listed.keys() == {*contents, "shelf"}
    assert {name: await store.get(name) for name in contents} == contents
    info = await store.info(NAME)
    assert (info.size, info.chunks, info.chunk_size, info.description) == (15, 3, 6, "décrit")
    assert (info.headers.get_all("Tag"), info.metadata) == (["a", "b"], {"clé": "värde"})
    assert listed["link"].link == nats.ObjectLink(bucket="files", name=NAME)
    assert listed["shelf"].link == nats.ObjectLink(bucket="files")
    with pytest.raises(nats.ObjectNotFound):
        await store.get("deleted")
    async with store.watch() as watcher:
        assert [each.name for each in await initial(watcher) if each.deleted] == ["deleted"]

    await store.put(NAME, b"later")
    assert await store.get("link") == b"later"


async def test_leases_are_read_as_held_and_as_released(js):
    kv = await js.key_value("locks")
    assert await kv.keys() == ["held"]
    with trio.fail_after(10):  # Far less than the ttl that it was held with.
        async with kv.lease("released", ttl=0.5) as lease:
            assert lease.revision == 4


@pytest.mark.parametrize("series", [PEER])
async def test_a_held_lease_is_taken_over_after_its_own_ttl(js):
    kv, began = await js.key_value("locks"), trio.current_time()
    async with kv.lease("held", ttl=1) as lease:
        assert trio.current_time() - began == pytest.approx(30, abs=0.5)
        assert lease.revision == 4


async def test_dead_letters_can_be_run_again(js):
    async def handle(message):
        seen.append((message.subject, message.headers.get_all("Tag"), message.data))

    seen, worker = [], Worker(handle, dead_letter="dead.billing")
    consumer = await js.create_consumer("JOBS", nats.ConsumerConfig(durable_name="billing"))
    async with worker.dead_letters(consumer) as letters:
        rejected, failed = [letter async for letter in letters]
        await rejected.run()
    assert (rejected.code, failed.reason, failed.attempts) == (404, "KeyError: 'id'", 2)
    job = await js.get_message("JOBS", rejected.message.metadata.stream_seq)
    assert seen == [(job.subject, ["a", "b"], job.data)]
    assert (await js.stream_info("DEAD")).state.messages == 1


async def test_dead_letters_are_read_whole(js):
    async with js.ordered("DEAD") as messages:
        rejected, failed = [message async for message in messages.backlog()]
    assert (rejected.data, rejected.headers.get_all("Tag")) == (b"\0\xff", ["a", "b"])
    assert rejected.headers["Moonlink-Dead-Code"] == "404"
    notes = {name.removeprefix("Moonlink-Dead-"): value for name, value in failed.headers.items()}
    assert notes == {
        "Reason": "KeyError: 'id'",
        "Attempts": "2",
        "Origin": "jobs.failing",
        "Stream": "JOBS",
        "Consumer": "billing",
        "Sequence": "2",
    }
    job = await js.get_message(notes["Stream"], int(notes["Sequence"]))
    assert (job.subject, job.data) == (notes["Origin"], failed.data)
