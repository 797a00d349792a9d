"""Format version 1: what is stored, and that nats-py reads and writes the same.

The literals here are what users' servers hold. They must open in every later release.
"""

import json

import pytest
from nats.js import api, errors

from moonlink import nats
from moonlink.nats import KeyOperation
from tests.services.nats_py import nats_py
from tests.stores.helpers import initial, noise, pairs, stored_chunks

NAME, ENCODED_NAME = "???>>>é", "Pz8_Pj4-w6k="
HELLO_DIGEST = "SHA-256=LPJNul-wow4m6DsqxbninhsWHlwfp0JecwQzYpOLmCQ="
RECORD = {
    "name": NAME,
    "bucket": "files",
    "nuid": "0123456789abcdef012345",
    "size": 5,
    "chunks": 2,
    "digest": HELLO_DIGEST,
    "description": "d",
    "headers": {"Tag": ["a", "b"]},
    "metadata": {"k": "v"},
    "options": {"max_chunk_size": 3},
}


@pytest.fixture
async def other(server):
    async with nats_py(server.url) as other:
        yield other


async def everything_in(js, stream, count):
    stored = [await js.get_message(stream, seq) for seq in range(1, count + 1)]
    return [(each.subject, dict(each.headers.items()), each.data) for each in stored]


async def test_the_streams_are_configured_as_the_adrs_say(kv, store):
    keys, objects = [(await each.status()).stream_info.config for each in (kv, store)]
    assert (keys.name, keys.subjects) == ("KV_config", ["$KV.config.>"])
    assert (keys.max_msgs_per_subject, keys.deny_delete) == (5, True)
    assert (objects.name, objects.subjects) == ("OBJ_files", ["$O.files.C.>", "$O.files.M.>"])
    for config in (keys, objects):
        assert (config.discard, config.allow_direct, config.allow_rollup_hdrs) == (
            "new",
            True,
            True,
        )


async def test_keys_are_written_in_format_1(js, kv):
    await kv.put("a.b", b"1")
    await kv.delete("a.b")
    await kv.purge("c")
    assert await everything_in(js, "KV_config", 3) == [
        ("$KV.config.a.b", {}, b"1"),
        ("$KV.config.a.b", {"KV-Operation": "DEL"}, b""),
        ("$KV.config.c", {"KV-Operation": "PURGE", "Nats-Rollup": "sub"}, b""),
    ]


async def test_keys_in_format_1_are_read(js, kv):
    meanings = [
        ({}, KeyOperation.PUT),
        ({"KV-Operation": "PUT"}, KeyOperation.PUT),
        ({"KV-Operation": "DEL"}, KeyOperation.DELETE),
        ({"KV-Operation": "PURGE"}, KeyOperation.PURGE),
        ({"KV-Operation": "unheard of"}, KeyOperation.DELETE),
        ({"Nats-Marker-Reason": "MaxAge"}, KeyOperation.PURGE),
        ({"Nats-Marker-Reason": "Purge"}, KeyOperation.PURGE),
        ({"Nats-Marker-Reason": "Remove"}, KeyOperation.DELETE),
    ]
    for number, (headers, _) in enumerate(meanings):
        await js.publish(f"$KV.config.{number}", headers=headers)
    async with kv.watch() as watcher:
        assert [each.operation for each in await initial(watcher)] == [op for _, op in meanings]
    assert await kv.keys() == ["0", "1"]


async def test_objects_are_written_in_format_1(js, store):
    headers = [("Tag", "a"), ("Tag", "b")]
    info = await store.put(
        NAME, b"hello", description="d", headers=headers, metadata={"k": "v"}, chunk_size=3
    )
    *chunks, (subject, fields, record) = await everything_in(js, "OBJ_files", 3)
    assert chunks == [(f"$O.files.C.{info.nuid}", {}, data) for data in (b"hel", b"lo")]
    assert (subject, fields["Nats-Rollup"]) == (f"$O.files.M.{ENCODED_NAME}", "sub")
    assert json.loads(record) == RECORD | {"nuid": info.nuid}


@pytest.mark.parametrize(
    "variation",
    [
        {},
        {"mtime": "0001-01-01T00:00:00Z", "options": None, "metadata": None, "of_the_future": 1},
        {"digest": HELLO_DIGEST.replace("SHA", "sha").rstrip("=")},
    ],
)
async def test_objects_in_format_1_are_read(js, store, variation):
    for data in (b"hel", b"lo"):
        await js.publish(f"$O.files.C.{RECORD['nuid']}", data)
    await js.publish(f"$O.files.M.{ENCODED_NAME}", json.dumps(RECORD | variation).encode())
    assert await store.get(NAME) == b"hello"
    info = await store.info(NAME)
    assert (info.description, info.headers.get_all("Tag")) == ("d", ["a", "b"])
    assert info.modified.year > 2000


async def test_nats_py_reads_moonlinks_keys(kv, other):
    await kv.create("a", b"1")
    revision = await kv.put("a", b"\0\xff")
    await kv.put("empty", b"")
    await kv.put("deleted", b"x")
    await kv.delete("deleted")
    await kv.purge("purged")

    theirs = await other(other.js.key_value("config"))
    entry = await other(theirs.get("a"))
    assert (entry.value, entry.revision) == (b"\0\xff", revision)
    assert await other(theirs.keys()) == ["a", "empty"]
    assert [each.operation for each in await other(theirs.history("deleted"))] == [None, "DEL"]
    assert [each.operation for each in await other(theirs.history("purged"))] == ["PURGE"]
    assert (await other(theirs.status())).history == 5
    await kv.update("a", b"3", await other(theirs.update("a", b"2", last=revision)))


async def test_moonlink_reads_nats_pys_keys(js, other):
    theirs = await other(other.js.create_key_value(bucket="config", history=3, ttl=600))
    await other(theirs.create("a", b"1"))
    revision = await other(theirs.put("a", b"\0\xff"))
    await other(theirs.put("empty", b""))

    kv = await js.key_value("config")
    entry, status = await kv.get("a"), await kv.status()
    assert (entry.value, entry.revision, status.history, status.ttl) == (
        b"\0\xff",
        revision,
        3,
        600,
    )
    assert [each.value for each in await kv.history("a")] == [b"1", b"\0\xff"]
    async with kv.watch() as watcher:
        assert pairs(await initial(watcher)) == [("a", b"\0\xff"), ("empty", b"")]
        await other(theirs.delete("a"))
        await other(theirs.purge("empty"))
        assert (await watcher.receive()).operation is KeyOperation.DELETE
        assert (await watcher.receive()).operation is KeyOperation.PURGE
    assert await kv.keys() == []
    await kv.create("a", b"again")


async def test_nats_py_reads_moonlinks_objects(js, store, other):
    data = noise(300_000)
    await store.put(NAME, data, description="d", headers={"Tag": "a"})
    await store.put("empty", b"")
    await store.put("deleted", b"x")
    await store.delete("deleted")
    await store.link("link", NAME)

    theirs = await other(other.js.object_store("files"))
    result = await other(theirs.get(NAME))
    assert (result.data, result.info.description, result.info.headers) == (
        data,
        "d",
        {"Tag": ["a"]},
    )
    assert (await other(theirs.get("empty"))).data == b""
    assert (await other(theirs.get("link"))).data == data
    with pytest.raises(errors.ObjectNotFoundError):
        await other(theirs.get("deleted"))
    listed = await other(theirs.list(ignore_deletes=True))
    assert {info.name for info in listed} == {NAME, "empty", "link"}
    await other(theirs.delete(NAME))
    assert await stored_chunks(js) == {}


async def test_moonlink_reads_nats_pys_objects(js, other):
    data, theirs = noise(300_000), await other(other.js.create_object_store("files"))
    await other(theirs.put(NAME, data, api.ObjectMeta(description="d", headers={"Tag": "one"})))
    await other(theirs.put("empty", b""))
    await other(theirs.put("deleted", b"x"))
    await other(theirs.delete("deleted"))

    store = await js.object_store("files")
    assert (await store.get(NAME), await store.get("empty")) == (data, b"")
    with pytest.raises(nats.ObjectNotFound):
        await store.get("deleted")
    named, empty = await store.list()
    assert (named.name, named.description, named.headers) == (NAME, "d", {"Tag": "one"})
    assert (empty.name, empty.size) == ("empty", 0)
    replacement = await store.put(NAME, b"x")
    assert await stored_chunks(js) == {replacement.nuid: 1}
