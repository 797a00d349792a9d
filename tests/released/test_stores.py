"""Today's code reads all of a bucket and an object store that the released commit wrote."""

import json
from pathlib import Path

import pytest

from moonlink import nats
from tests.jetstream.conftest import nc, series, server
from tests.stores.helpers import initial

__all__ = ["nc", "series", "server"]

STREAMS = json.loads(Path(__file__).with_name("stores.json").read_text())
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
