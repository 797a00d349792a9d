"""Streams a file into an object store and back out through a link, never holding all of it.

It uses the server at NATS_URL, or else an in-process peer.
"""

import filecmp
import os
import tempfile
from pathlib import Path

import trio

from moonlink import nats, testing

MIB = 2**20


def show_progress(stored: int) -> None:
    if stored % (2 * MIB) == 0:
        print(f"{stored // MIB} MiB stored")


async def run(url: str, original: Path, copy: Path) -> None:
    async with nats.connect(url) as nc:
        js = nats.JetStream(nc)
        store = await js.create_object_store("example-backups")

        async with await trio.open_file(original, "rb") as file:
            info = await store.put("monday.bin", file, progress=show_progress)
        print(f"{info.name}: {info.size} bytes in {info.chunks} chunks, {info.digest}")
        await store.link("latest", "monday.bin")

        async with store.open("latest") as stream, await trio.open_file(copy, "wb") as file:
            async for piece in stream:
                await file.write(piece)

        assert [each.name for each in await store.list()] == ["latest", "monday.bin"]
        await js.delete_object_store(store.bucket)


async def main(original: Path, copy: Path) -> None:
    if url := os.environ.get("NATS_URL"):
        await run(url, original, copy)
    else:
        async with testing.nats_peer(jetstream=True) as server:
            await run(server.url, original, copy)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        original, copy = Path(folder, "original"), Path(folder, "copy")
        original.write_bytes(os.urandom(8 * MIB))
        trio.run(main, original, copy)
        assert filecmp.cmp(original, copy, shallow=False)
        print("the copy equals the original")
