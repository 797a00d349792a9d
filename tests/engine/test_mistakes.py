"""What users are told when they get something wrong, or the network does, in both protocols."""

import pytest
import trio

from moonlink import (
    Disconnected,
    LinkLost,
    Reconnect,
    State,
    Timeout,
    Tls,
    nats,
    stomp,
    testing,
)

both = pytest.mark.parametrize(
    ("protocol", "open_peer"),
    [(nats, testing.nats_peer), (stomp, testing.stomp_peer)],
    ids=["nats", "stomp"],
)


@both
async def test_awaiting_a_block_says_to_enter_it(protocol, open_peer):
    async with open_peer() as peer:
        connection = protocol.connect(dial=peer.dial)
        with pytest.raises(TypeError, match="use 'async with"):
            await connection
        async with connection as client:
            for block in (client.subscribe("/queue/a"), client.events()):
                with pytest.raises(TypeError, match="use 'async with"):
                    await block
        with pytest.raises(RuntimeError, match="only once"):
            await connection.__aenter__()


@both
async def test_a_timeout_in_an_outage_blames_the_outage(protocol, open_peer, autojump_clock):
    async with (
        open_peer() as peer,
        protocol.connect(dial=peer.dial, reconnect=Reconnect()) as client,
    ):
        peer.refuse()
        peer.cut()
        await client.wait_state(State.RECONNECTING)
        with pytest.raises(Timeout, match="while there was no link"):
            await client.request("/queue/a", b"", timeout=1)


@both
async def test_a_failed_exit_with_nothing_sent_is_about_no_message(protocol, open_peer):
    async def cut_and_leave():
        async with open_peer() as peer, protocol.connect(dial=peer.dial, reconnect=None):
            peer.cut()

    with pytest.raises(Disconnected) as caught:
        await cut_and_leave()
    assert caught.value.outcome is None


@both
async def test_a_payload_of_the_wrong_type_is_named(protocol, open_peer):
    async with open_peer() as peer, protocol.connect(dial=peer.dial) as client:
        with pytest.raises(TypeError, match="bytes-like, not dict: encode it"):
            await client.request("/queue/a", {})


async def test_a_lost_link_counts_the_write_that_broke_it(autojump_clock):
    async with (
        testing.stomp_peer(buffer_size=200) as peer,
        stomp.connect(dial=peer.dial) as client,
        client.events() as events,
    ):
        peer.pause()
        with trio.move_on_after(1):
            await client.send("/queue/a", bytes(9999))
        lost = await events.receive()
        assert isinstance(lost, LinkLost)
        assert (lost.not_sent, lost.in_doubt) == (0, 1)
        await client.aclose()


@pytest.mark.parametrize(
    ("make", "option"),
    [
        (Reconnect, "initial"),
        (Tls, "handshake_first"),
        (nats.connect, "echo"),
        (nats.connect, "dedicated_inboxes"),
    ],
)
def test_a_switch_takes_only_true_or_false(make, option):
    with pytest.raises(ValueError, match=f"{option} must be True or False"):
        make(**{option: "no"})


def test_a_failover_address_says_what_to_write():
    with pytest.raises(ValueError, match="list the addresses and pass reconnect="):
        nats.connect("failover:(tcp://a:1,tcp://b:1)")
