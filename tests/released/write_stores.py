"""How stores.json was made: this program, run on commit d0f4a44 against nats-server 2.15.

``PYTHONPATH=<a checkout of that commit> python write_stores.py > stores.json``

Bodies are UTF-8, with lone surrogates for the bytes that are not.
"""

import json

import trio

from moonlink import nats, testing


async def write(js):
    kv = await js.create_key_value(
        "config", history=3, description="réglages", metadata={"owner": "ops"}
    )
    for value in (b"1", b"2", b"3", b"4"):
        await kv.put("counter", value)
    await kv.update("a/b=c.d-e_f", b"\0\xff", await kv.create("a/b=c.d-e_f", "é".encode()))
    await kv.put("empty", b"")
    for key, remove in (("deleted", kv.delete), ("purged", kv.purge), ("back", kv.delete)):
        await kv.put(key, b"old")
        await remove(key)
    await kv.create("back", b"new")

    store = await js.create_object_store("files", description="fichiers", metadata={"a": "b"})
    await store.put(
        "résumé/日本 *.>",
        b"\0\xff three chunks",
        description="décrit",
        headers=[("Tag", "a"), ("Tag", "b")],
        metadata={"clé": "värde"},
        chunk_size=6,
    )
    await store.put("empty", b"")
    await store.put("replaced", b"old")
    await store.put("replaced", b"new")
    await store.put("deleted", b"old")
    await store.delete("deleted")
    await store.link("link", "résumé/日本 *.>")
    await store.link_store("shelf", "files")


async def dump(nc, js, stream):
    info = json.loads((await nc.request(f"$JS.API.STREAM.INFO.{stream}")).data)
    config = info["config"]
    config["metadata"] = {k: v for k, v in config["metadata"].items() if not k.startswith("_nats")}
    messages = []
    for seq in range(1, info["state"]["last_seq"] + 1):
        try:
            message = await js.get_message(stream, seq)
        except nats.NotFound:
            continue
        body = message.data.decode(errors="surrogateescape")
        messages.append(json.dumps([seq, message.subject, message.headers.items(), body]))
    rows = ",\n  ".join(messages)
    return f'{{"config": {json.dumps(config)},\n "messages": [\n  {rows}\n]}}'


async def main():
    async with testing.nats_server(jetstream=True) as server, nats.connect(server.url) as nc:
        await write(js := nats.JetStream(nc))
        streams = [await dump(nc, js, stream) for stream in ("KV_config", "OBJ_files")]
    print("[", ",\n".join(streams), "]", sep="\n")


if __name__ == "__main__":
    trio.run(main)
