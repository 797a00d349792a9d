"""How leases_and_letters.json was made: this program, run on commit e9a1d27 and nats-server 2.15.

``PYTHONPATH=<a checkout of that commit> python write_leases_and_letters.py > <that file>``
"""

import trio
from write_stores import dump

from moonlink import Reject, Worker, nats, testing


async def write_dead_letters(js):
    async def handle(message):
        if message.subject == "jobs.rejected":
            raise Reject("no such café", code=404)
        raise KeyError("id")

    async def has_both():
        return (await js.stream_info("DEAD")).state.messages == 2

    await js.create_stream(nats.StreamConfig(name="JOBS", subjects=["jobs.>"]))
    await js.create_stream(nats.StreamConfig(name="DEAD", subjects=["dead.>"]))
    await js.publish("jobs.rejected", b"\0\xff", headers=[("Tag", "a"), ("Tag", "b")], msg_id="1")
    await js.publish("jobs.failing", b"{}")
    consumer = await js.create_consumer("JOBS", nats.ConsumerConfig(durable_name="billing"))
    worker = Worker(handle, retry=[0.1], dead_letter="dead.billing", on_error=lambda *_: None)
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, consumer)
        while not await has_both():
            await trio.sleep(0.1)
        await worker.stop()


async def main():
    async with testing.nats_server(jetstream=True) as server, nats.connect(server.url) as nc:
        await write_dead_letters(js := nats.JetStream(nc))
        kv = await js.create_key_value("locks")
        async with kv.lease("released", ttl=30):
            pass
        async with kv.lease("held", ttl=30):
            streams = [await dump(nc, js, stream) for stream in ("KV_locks", "JOBS", "DEAD")]
    print("[", ",\n".join(streams), "]", sep="\n")


if __name__ == "__main__":
    trio.run(main)
