from moonlink import nats, otel
from tests.support import real_nats_server


async def test_batches_increments_and_schedules_are_traced(spans):
    async with (
        real_nats_server(series="2.15", jetstream=True) as server,
        nats.connect(server.url) as nc,
    ):
        js = nats.JetStream(nc)
        await js.create_stream(nats.StreamConfig(name="n", allow_msg_counter=True))
        await js.create_stream(
            nats.StreamConfig(
                name="S", subjects=["s.*"], allow_atomic=True, allow_msg_schedules=True
            )
        )
        otel.instrument(nc)
        async with js.batch() as batch:
            await batch.publish("s.a")
        assert await js.increment("n", 5) == 5
        await js.publish("s.b", schedule="@yearly", schedule_target="s.c")
        assert spans.names == ["publish s.a", "send n", "publish s.b"]
        assert "traceparent" in (await js.get_message("S", 1)).headers
        assert (await js.get_message("S", 2)).headers["Nats-Schedule"] == "@yearly"
