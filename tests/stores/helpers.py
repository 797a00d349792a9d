import random


def noise(size):
    return random.Random(size).randbytes(size)


async def fill(js, keys, value=b""):
    """Write many keys of the bucket "config" quickly."""
    async with js.publisher() as publisher:
        for key in keys:
            await publisher.publish(f"$KV.config.{key}", value)


def names(count):
    return [f"k{number:05}" for number in range(count)]


async def initial(watcher):
    return [entry async for entry in watcher.initial()]


async def take(watcher, count):
    return [await watcher.receive() for _ in range(count)]


def pairs(entries):
    return [(entry.key, entry.value) for entry in entries]


async def stored_chunks(js):
    """How many chunks the store "files" holds, for each nuid."""
    info = await js.stream_info("OBJ_files", subjects_filter="$O.files.C.>")
    return {subject.split(".")[-1]: count for subject, count in info.state.subjects.items()}
