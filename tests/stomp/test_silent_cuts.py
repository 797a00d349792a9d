"""Reconnecting while the broker has yet to notice that the old connection has gone."""

from contextlib import asynccontextmanager, suppress

import pytest
import trio

from moonlink import BrokerError, MoonlinkError, Reconnect, State, stomp
from tests.stomp.helpers import connect, on

EXCLUSIVE = {"exclusive": "true"}
NOT_FOUND = b"NOT_FOUND - no queue 'a' in vhost '/'"


class SilentStream(trio.abc.Stream):
    """A client's connection that can fail with no word to the broker."""

    def __init__(self, inner):
        self.inner = inner
        self._is_cut = False
        self._receiving = trio.CancelScope()

    def cut(self):
        self._is_cut = True
        self._receiving.cancel()

    async def receive_some(self, max_bytes=None):
        if not self._is_cut:
            with trio.CancelScope() as self._receiving:
                return await self.inner.receive_some(max_bytes)
        raise trio.BrokenResourceError

    async def send_all(self, data):
        await self.inner.send_all(data)

    async def wait_send_all_might_not_block(self):
        raise NotImplementedError

    async def aclose(self):
        if not self._is_cut:
            await self.inner.aclose()


@asynccontextmanager
async def silent_network(dial=trio.open_tcp_stream):
    streams = []

    async def dial_silent(host, port):
        streams.append(SilentStream(await dial(host, port)))
        return streams[-1]

    try:
        yield dial_silent, streams
    finally:
        for stream in streams:
            await trio.aclose_forcefully(stream.inner)


async def until(condition):
    while not condition():
        await trio.sleep(0.01)


@on("rabbitmq")
async def test_a_locked_queue_is_waited_for_and_holds_up_nothing_else(broker, queue):
    other = f"{queue}-other"
    async with (
        silent_network() as (dial, streams),
        connect(broker, dial=dial, reconnect=Reconnect()) as client,
        client.subscribe(queue, headers=EXCLUSIVE) as locked,
        client.subscribe(other) as unaffected,
    ):
        streams[0].cut()
        await until(lambda: client.statistics().reconnects == 2)
        for _ in range(2):  # The old connection's consumer takes its turn too.
            await client.send(other, b"meanwhile", receipt=True)
        assert (await unaffected.receive()).data == b"meanwhile"
        await streams[0].inner.aclose()
        while not locked.pending:
            with suppress(MoonlinkError):  # A send that meets the old queue's deletion fails.
                async with connect(broker) as sender:
                    await sender.send(f"/amq{queue}", b"again")
            await trio.sleep(0.1)
        assert (await locked.receive()).data == b"again"
        assert client.statistics().reconnects == 2


@pytest.mark.stomp_peer(dialect="rabbitmq")
@pytest.mark.parametrize(("heartbeat", "patience"), [(stomp.Heartbeat(), 40), (None, 900)])
async def test_a_queue_that_stays_locked_ends_its_subscription(
    stomp_peer, clock, heartbeat, patience
):
    async with (
        silent_network(stomp_peer.dial) as (dial, streams),
        stomp.connect(dial=dial, reconnect=Reconnect(), heartbeat=heartbeat) as client,
        client.subscribe("/queue/a", headers=EXCLUSIVE) as messages,
    ):
        streams[0].cut()
        with pytest.raises(BrokerError, match="RESOURCE_LOCKED"):
            await messages.receive()
        assert trio.current_time() == pytest.approx(patience, abs=2)
        assert client.state is State.CONNECTED


@on("activemq")
async def test_a_client_id_that_is_still_in_use_is_waited_for(broker, queue):
    async with (
        silent_network() as (dial, streams),
        connect(broker, dial=dial, reconnect=Reconnect(), client_id=queue) as client,
        client.subscribe(queue) as messages,
    ):
        streams[0].cut()
        await until(lambda: len(streams) > 3)
        assert client.state is State.RECONNECTING
        await streams[0].inner.aclose()
        await client.send(queue, b"again", timeout=30)
        assert (await messages.receive()).data == b"again"


@pytest.mark.parametrize("destination", ["/queue/a", "/amq/queue/a"])
async def test_a_queue_that_vanishes_as_it_is_declared_is_declared_again(
    script, clock, destination
):
    def refuse_once(_):
        del script.reactions["SUBSCRIBE"]
        script.line.say("ERROR", {"message": "not_found"}, NOT_FOUND)
        script.line.hang_up()

    async with (
        script.connect(server="RabbitMQ/4", reconnect=Reconnect()) as client,
        client.subscribe(destination) as messages,
    ):
        script.line.deliver(messages, b"first")
        await messages.receive()
        script.reactions["SUBSCRIBE"] = refuse_once
        script.line.hang_up()
        await trio.sleep(10)
        script.line.deliver(messages, b"again")
        if destination == "/queue/a":
            assert (await messages.receive()).data == b"again"
        else:  # Nothing would declare it.
            with pytest.raises(BrokerError, match="NOT_FOUND"):
                await messages.receive()
