"""Declaring and tidying, on every deployment."""

import pytest
import trio

from moonlink import nats
from tests.deployments.places import DEPLOYMENTS, narrow
from tests.support import eventually

pytestmark = pytest.mark.slow


@pytest.mark.timeout(120)
@pytest.mark.parametrize("deployment", DEPLOYMENTS, ids=lambda each: each.__name__)
async def test_declaring_and_tidying(deployment, tmp_path):
    async with deployment("2.15") as place:
        js = place.js
        admin = place.admin if deployment is narrow else js
        await admin.ensure_stream(nats.StreamConfig(name="S", description="d"))
        await admin.ensure_consumer("S", nats.ConsumerConfig(durable_name="C", description="d"))
        await admin.ensure_key_value("B", history=3)
        kv = await js.ensure_key_value("B", history=3)
        revision = await kv.put("a", b"1")
        assert (await kv.get("a", consistent=True)).revision == revision
        await kv.delete("a")
        async with kv.watch(from_revision=revision) as watcher:
            assert len([entry async for entry in watcher.initial()]) == 2
        assert await (await admin.key_value("B")).purge_deletes(older_than=0) == 1

        store = await js.ensure_object_store("B")
        await store.put("a", b"data")
        await store.update("a", new_name="b")
        await (await admin.object_store("B")).seal()
        await store.download("b", tmp_path / "b")
        assert await trio.Path(tmp_path, "b").read_bytes() == b"data"

        if not deployment.__name__.endswith("down"):  # A new stream may be placed on that node.
            await kv.put("b", b"2")
            async with trio.open_nursery() as nursery:
                for _ in range(10):
                    nursery.start_soon(
                        admin.ensure_stream,
                        nats.StreamConfig(name="N", num_replicas=place.replicas),
                    )
            mirror = await admin.ensure_key_value("M", mirror=nats.StreamSource(name="B"))
            await eventually(lambda: mirror.get("b"))
            assert (await mirror.get("b", consistent=True)).value == b"2"
