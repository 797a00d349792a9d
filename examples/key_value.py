"""Live configuration: a cache that follows a bucket, and a counter that no update is lost from.

It uses the server at NATS_URL, or else an in-process peer.
"""

import os
from contextlib import suppress

import trio

from moonlink import nats, testing


async def count_one(kv: nats.KeyValue, key: str) -> None:
    while True:
        entry = await kv.get(key)
        with suppress(nats.WrongLastSequence):  # somebody else was quicker: look again
            if entry is None:
                await kv.create(key, b"1")
            else:
                await kv.update(key, b"%d" % (int(entry.value) + 1), entry.revision)
            return


def apply(cache: dict[str, bytes], entry: nats.KeyValueEntry) -> None:
    if entry.operation is nats.KeyOperation.PUT:
        cache[entry.key] = entry.value
    else:
        cache.pop(entry.key, None)


async def run(url: str) -> None:
    async with nats.connect(url) as nc:
        js = nats.JetStream(nc)
        kv = await js.create_key_value("example-settings", history=5)
        await kv.put("ui.theme", b"light")
        await kv.put("ui.banner", b"Welcome")

        cache: dict[str, bytes] = {}
        async with kv.watch("ui.>") as entries:
            async for entry in entries.initial():
                apply(cache, entry)
            print("at first:", cache)

            await kv.put("ui.theme", b"dark")
            last = await kv.delete("ui.banner")
            async for entry in entries:
                apply(cache, entry)
                if entry.revision == last:
                    break
            print("after two changes:", cache)
        assert cache == {"ui.theme": b"dark"}

        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(count_one, kv, "visits")
        counts = [int(entry.value) for entry in await kv.history("visits")]
        print("the counter's last five values:", counts)
        assert counts == [6, 7, 8, 9, 10]

        await js.delete_key_value(kv.bucket)


async def main() -> None:
    if url := os.environ.get("NATS_URL"):
        await run(url)
    else:
        async with testing.nats_peer(jetstream=True) as peer:
            await run(peer.url)


if __name__ == "__main__":
    trio.run(main)
