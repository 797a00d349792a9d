"""What docs/threads.md says beside its programs, and the mistakes that it warns of."""

import ast
import asyncio
from contextlib import suppress

import pytest
from anyio.from_thread import start_blocking_portal

from moonlink import nats, testing
from tests.test_docs import ROOT, blocks_of


@pytest.fixture
def portal():
    with start_blocking_portal("trio") as portal:
        yield portal


@pytest.fixture
def nc(portal):
    enter = portal.wrap_async_context_manager
    with (
        enter(testing.nats_peer(jetstream=True)) as peer,
        enter(nats.connect(dial=peer.dial)) as nc,
    ):
        yield nc


def test_a_direct_call_is_refused_and_harms_nothing(portal, nc):
    with portal.wrap_async_context_manager(nc.subscribe("rows")) as rows:
        for mistake in (
            lambda: nc.publish_nowait("rows", b"from a thread"),
            lambda: asyncio.run(nc.publish("rows", b"from asyncio")),
            lambda: asyncio.run(rows.receive()),
        ):
            with pytest.raises(RuntimeError, match="client's own trio thread"):
                mistake()
        portal.call(nc.publish, "rows", b"by the portal")
        assert portal.call(rows.receive).data == b"by the portal"


def test_so_is_a_direct_call_on_jetstream_or_a_store(portal, nc):
    async def enter(block):
        async with block:
            pass

    js = nats.JetStream(nc)
    kv, files = portal.call(js.create_key_value, "b"), portal.call(js.create_object_store, "o")
    for mistake in (
        lambda: js.publish("a", b""),
        lambda: js.increment("a"),
        lambda: js.get_messages("KV_b"),
        lambda: enter(js.batch()),
        lambda: enter(js.publisher()),
        lambda: kv.put("a", b""),
        lambda: kv.create("a", b""),
        lambda: kv.get("a"),
        lambda: files.put("a", b""),
    ):
        with pytest.raises(RuntimeError, match="client's own trio thread"):
            asyncio.run(mistake())
    assert portal.call(kv.put, "a", b"") == 1


def test_cancelling_in_asyncio_cancels_the_call(portal, nc):
    async def give_up(rows):
        receiving = asyncio.wrap_future(portal.start_task_soon(rows.receive))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receiving, 0.01)

    with portal.wrap_async_context_manager(nc.subscribe("rows")) as rows:
        asyncio.run(give_up(rows))
        portal.call(nc.flush)
        portal.call(nc.publish, "rows", b"for the next call")
        assert portal.call(rows.receive).data == b"for the next call"


def test_the_manuals_way_to_receive_loses_nothing_to_timeouts(portal, nc):
    program = ast.parse(blocks_of(ROOT / "docs" / "threads.md")[1])
    program.body = [node for node in program.body if not isinstance(node, ast.With)]
    exec(compile(program, "threads.md", "exec"), recipe := {})
    received, waits = [], []

    async def race(rows):
        queue = asyncio.Queue(maxsize=1)
        async with asyncio.TaskGroup() as tasks:
            forwarding = tasks.create_task(recipe["forward"](portal, rows, queue))
            while received[-1:] != [b"end"]:
                # From no time at all up to about what a message takes to cross over.
                waits.append(len(waits) % 20 / 1e5)
                with suppress(TimeoutError):
                    received.append((await asyncio.wait_for(queue.get(), waits[-1])).data)
                if not rows.pending:
                    await recipe["call"](portal, nc.publish, "rows", b"end")
            forwarding.cancel()

    sent = [b"%d" % number for number in range(500)]
    with portal.wrap_async_context_manager(nc.subscribe("rows")) as rows:
        portal.call(nc.publish_many, "rows", sent)
        asyncio.run(race(rows))
    assert received == [*sent, b"end"]
    assert len(waits) > len(received)
