"""A bucket's calls under `instrument`."""

from moonlink import nats, otel, testing


async def test_modify_is_traced_as_a_put_is_and_a_view_as_a_watcher(spans):
    async with testing.nats_peer(jetstream=True) as peer, nats.connect(dial=peer.dial) as nc:
        otel.instrument(nc)
        kv = await nats.JetStream(nc).create_key_value("config")
        await kv.put("a", b"1")
        await kv.modify("a", lambda value: value + b"2")
        async with kv.view() as flags:
            assert flags == {"a": b"12"}
    assert spans.names == ["publish $KV.config.>"] * 2
