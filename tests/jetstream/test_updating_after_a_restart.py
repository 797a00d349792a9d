from moonlink import nats
from tests.jetstream.peer import connect_to


async def test_the_first_update_of_a_consumer_gives_the_new_settings(server):
    async with connect_to(server) as nc:
        js = nats.JetStream(nc)
        await js.create_stream(nats.StreamConfig(name="S"))
        await js.create_consumer("S", nats.ConsumerConfig(durable_name="c"))
    await server.restart()
    async with connect_to(server) as nc:
        config = nats.ConsumerConfig(durable_name="c", description="new")
        consumer = await nats.JetStream(nc).ensure_consumer("S", config)
        assert (await consumer.info()).config.description == "new"
