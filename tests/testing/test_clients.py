"""Both peers under the real clients, with every fault, no socket and no real time."""

import socket
from types import SimpleNamespace

import pytest
import trio

from moonlink import ConnectFailed, HeartbeatTimeout, Reconnect, State, Timeout, nats, stomp

HOUR = 3600


@pytest.fixture(params=["nats", "stomp"])
async def kit(request, nats_peer, stomp_peer, monkeypatch):
    def no_socket(*args, **kwargs):
        raise AssertionError("a socket was opened")

    # An async fixture starts after trio has made the sockets that it needs itself.
    monkeypatch.setattr(socket.socket, "__init__", no_socket)
    is_nats = request.param == "nats"
    protocol, peer = (nats, nats_peer) if is_nats else (stomp, stomp_peer)
    return SimpleNamespace(
        peer=peer,
        connect=lambda: protocol.connect(dial=peer.dial, reconnect=Reconnect(max_delay=60)),
        send=lambda client, body: (client.publish if is_nats else client.submit)(
            "/queue/a", body, **({} if is_nats else {"receipt": True, "timeout": HOUR})
        ),
    )


async def test_an_hour_long_timeout_leaves_the_link_up(kit, autojump_clock):
    async with kit.connect() as client, client.subscribe("/queue/a"):
        with pytest.raises(Timeout):
            await client.request("/queue/a", b"never answered", timeout=HOUR)
        assert trio.current_time() == HOUR
        assert (client.state, client.statistics().reconnects) == (State.CONNECTED, 0)


async def test_a_short_pause_delays_and_loses_nothing(kit, autojump_clock):
    async with kit.connect() as client, client.subscribe("/queue/a") as subscription:
        kit.peer.pause()
        ticket = await kit.send(client, b"held")
        await trio.sleep(5)
        assert (ticket.done, subscription.pending) == (False, 0)
        kit.peer.resume()
        await ticket.confirmed()
        message = await subscription.receive()
        assert (message.data, message.gap_before) == (b"held", False)


async def test_a_long_pause_is_a_missed_heartbeat(kit, autojump_clock):
    async with kit.connect() as client, client.events() as events:
        kit.peer.pause()
        assert isinstance((await events.receive()).cause, HeartbeatTimeout)
        kit.peer.resume()
        await client.wait_state(State.CONNECTED)
        assert client.statistics().reconnects == 1


async def test_an_hour_long_outage_ends_with_a_reconnect(kit, autojump_clock):
    async with kit.connect() as client, client.subscribe("/queue/a") as subscription:
        kit.peer.refuse()
        await client.flush()  # A refusal spares the present link.
        kit.peer.cut()
        await trio.sleep(HOUR)
        assert client.state is State.RECONNECTING
        kit.peer.resume()
        await kit.send(client, b"after")
        message = await subscription.receive()
        assert (message.data, message.gap_before) == (b"after", True)
        assert client.statistics().reconnects == 1


async def test_a_refused_first_connect_fails(kit, autojump_clock):
    kit.peer.refuse()
    with pytest.raises(ConnectFailed, match="refused"):
        async with kit.connect():
            pass
