"""The official asyncio client on the other side, in a thread with a loop of its own."""

import asyncio

import nats as nats_py
import trio
from nats.js import api

from moonlink.nats import ConsumerConfig, StreamConfig
from tests.jetstream.helpers import reaches


async def with_nats_py(server, use):
    url = server.url

    async def main():
        nc = await nats_py.connect(url)
        try:
            return await use(nc.jetstream())
        finally:
            await nc.close()

    return await trio.to_thread.run_sync(lambda: asyncio.run(main()))


async def test_moonlink_reads_what_nats_py_wrote(js, server):
    async def write(theirs):
        await theirs.add_stream(name="P", subjects=["p.*"], max_age=300.5)
        await theirs.add_consumer("P", api.ConsumerConfig(durable_name="c", ack_wait=7))
        await theirs.publish("p.a", b"\0\xff", headers={"Nats-Msg-Id": "1", "Trace": "t"})

    await with_nats_py(server, write)
    assert (await js.stream_info("P")).config.max_age == 300.5
    assert (await js.publish("p.a", msg_id="1")).duplicate
    consumer = await js.consumer("P", "c")
    assert (await consumer.info()).config.ack_wait == 7
    [msg] = await consumer.fetch()
    assert (msg.subject, msg.data, msg.headers["Trace"]) == ("p.a", b"\0\xff", "t")


async def test_nats_py_reads_what_moonlink_wrote(js, server):
    await js.update_stream(StreamConfig(name="S", max_age=300.5))
    consumer = await js.create_consumer("S", ConsumerConfig(durable_name="c"))
    await js.publish("s.a", b"\0\xff", msg_id="1", headers={"Trace": "t"})

    async def read(theirs):
        [msg] = await (await theirs.pull_subscribe_bind("c", "S")).fetch()
        await msg.ack_sync()
        return msg, await theirs.stream_info("S")

    msg, info = await with_nats_py(server, read)
    assert (msg.data, msg.headers) == (b"\0\xff", {"Nats-Msg-Id": "1", "Trace": "t"})
    assert info.config.max_age == 300.5
    await reaches(consumer, num_ack_pending=0, num_pending=0)
