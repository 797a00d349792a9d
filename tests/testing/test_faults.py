"""The four switches and the life of a block, on every way of reaching a peer."""

import os
import socket
import struct
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio
import trio.testing

from moonlink import testing
from moonlink.testing import _nats_peer, _peer
from moonlink.testing._memory import memory_connection
from tests.support import eventually, port_of
from tests.testing.raw import RawNats, open_socket, read_to_end


class EchoPeer(_peer.Peer):
    _scheme = "echo"

    def __init__(self, **options):
        super().__init__(**options)
        self.heard = bytearray()

    async def _serve(self, connection):
        while data := await connection.receive():
            self.heard += data
            if data == b"crash":
                raise ZeroDivisionError
            connection.send(data)
            if data == b"bye":
                return


@asynccontextmanager
async def reach(way):
    """The peer, the thing with the switches, and a function that connects through it."""
    async with EchoPeer()._running() as peer:
        if way == "proxy":
            async with testing.fault_proxy(peer.url) as proxy:
                yield peer, proxy, partial(open_socket, proxy.url)
        elif way == "socket":
            yield peer, peer, partial(open_socket, peer.url)
        else:
            yield peer, peer, partial(peer.dial, "anywhere", 1)


every_way = pytest.mark.parametrize("way", ["dial", "socket", "proxy"])


async def assert_echoes(stream):
    await stream.send_all(b"?")
    assert await stream.receive_some() == b"?"


async def assert_silent(stream):
    await trio.testing.wait_all_tasks_blocked(0.01)
    with trio.move_on_after(0.01) as waiting:
        await stream.receive_some()
    assert waiting.cancelled_caught


def descriptors():
    return set(os.listdir("/dev/fd"))


@every_way
async def test_a_pause_holds_old_and_new_connections_and_loses_nothing(way):
    async with reach(way) as (peer, faults, connect), await connect() as old:
        await assert_echoes(old)
        faults.pause()
        async with await connect() as new:
            for stream in (old, new):
                await stream.send_all(b"x")
                await assert_silent(stream)
            assert peer.heard == b"?"
            faults.resume()
            assert [await old.receive_some(), await new.receive_some()] == [b"x", b"x"]


@every_way
async def test_a_cut_ends_even_a_connection_just_made_and_drops_what_was_held(way):
    async with reach(way) as (peer, faults, connect), await connect() as old:
        await assert_echoes(old)
        faults.pause()
        await old.send_all(b"lost")
        async with await connect() as new:
            faults.cut()
            faults.resume()
            assert await read_to_end(old) == await read_to_end(new) == b""
        async with await connect() as later:
            await assert_echoes(later)
        assert peer.heard == b"??"


@every_way
async def test_refuse_spares_old_connections_and_ends_with_resume(way):
    async with reach(way) as (_, faults, connect), await connect() as old:
        faults.refuse()
        with pytest.raises(OSError, match=r"refused|failed"):
            await connect()
        await assert_echoes(old)
        faults.resume()
        faults.refuse()
        faults.resume()
        async with await connect() as new:
            await assert_echoes(new)


@every_way
async def test_last_words_arrive_before_the_hang_up(way):
    async with reach(way) as (_, _, connect), await connect() as stream:
        await stream.send_all(b"bye")
        assert await read_to_end(stream) == b"bye"


@every_way
async def test_megabytes_pass_whole_across_a_pause(way):
    data = os.urandom(3 * 2**20)
    echoed = bytearray()
    async with reach(way) as (_, faults, connect), await connect() as stream:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stream.send_all, data)
            while len(echoed) < len(data):
                echoed += await stream.receive_some()
                faults.pause()
                await trio.lowlevel.checkpoint()
                faults.resume()
        assert echoed == data


@every_way
@pytest.mark.parametrize("error", [KeyError(), SystemExit(), ExceptionGroup("own", [KeyError()])])
async def test_the_bodys_error_comes_out_bare_and_nothing_is_left(way, error):
    before = descriptors(), trio.lowlevel.current_statistics().tasks_living
    with pytest.raises(type(error)) as raised:  # noqa: PT012
        async with reach(way) as (_, faults, connect):
            stream = await connect()
            await assert_echoes(stream)
            faults.pause()
            raise error
    assert repr(raised.value) == repr(error)
    assert raised.value.__context__ is None
    assert await read_to_end(stream) == b""
    await stream.aclose()
    assert (descriptors(), trio.lowlevel.current_statistics().tasks_living) == before
    faults.resume()
    with pytest.raises(OSError, match=r"refused|failed"):
        await connect()


async def test_an_outer_deadline_ends_the_block(autojump_clock):
    with trio.move_on_after(3600) as scope:
        async with reach("dial") as (_, _, connect):
            await (await connect()).receive_some()
    assert scope.cancelled_caught
    assert trio.current_time() == 3600


@every_way
async def test_shielded_clean_up_is_still_served(way):
    with trio.CancelScope() as outer:
        async with reach(way) as (peer, _, connect), await connect() as old:
            outer.cancel()
            with trio.CancelScope(shield=True):
                await assert_echoes(old)
                async with await connect() as new:
                    await assert_echoes(new)
    assert peer.heard == b"??"


async def test_a_fault_in_the_peer_is_raised():
    with pytest.raises(ExceptionGroup) as raised:  # noqa: PT012
        async with reach("dial") as (_, _, connect):
            await (await connect()).send_all(b"crash")
            await trio.sleep_forever()
    assert raised.group_contains(ZeroDivisionError)


async def test_dialling_opens_no_socket():
    before = descriptors()
    async with reach("dial") as (peer, _, connect):
        await assert_echoes(await connect())
        assert descriptors() == before
    with pytest.raises(trio.ClosedResourceError):
        _ = peer.url


async def test_a_paused_peer_takes_exactly_its_buffer(autojump_clock):
    async with EchoPeer(buffer_size=10)._running() as peer:
        stream = await peer.dial("", 0)
        await assert_echoes(stream)
        peer.pause()
        await stream.send_all(bytes(10))
        with pytest.raises(trio.TooSlowError), trio.fail_after(3600):
            await stream.send_all(b"x")


async def test_what_a_client_sent_before_leaving_is_still_read():
    async with EchoPeer(buffer_size=2**20)._running() as peer:
        async with await peer.dial("", 0) as stream:
            await stream.send_all(bytes(2**20))
        await trio.testing.wait_all_tasks_blocked()
        assert len(peer.heard) == 2**20


async def test_a_client_that_never_reads_is_dropped(monkeypatch):
    monkeypatch.setattr(_nats_peer, "_MAX_BACKLOG_BYTES", 1000)
    async with testing.nats_peer(buffer_size=100) as peer:
        stream = await peer.dial("", 0)
        with pytest.raises(trio.BrokenResourceError):
            await stream.send_all(b"PING\r\n" * 1000)


async def test_a_dialled_connection_is_a_proper_stream():
    async def roomy():
        return memory_connection(1000)

    async def clogged():
        ends = memory_connection(1)
        for end in ends:
            await end.send_all(b"x")
        return ends

    await trio.testing.check_two_way_stream(roomy, clogged)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("wss://u:p%40@localhost:1/ws?v=1", "wss://u:p%40@127.0.0.1:{}/ws?v=1"),
        ("stomp+ssl://[::1]:1", "stomp+ssl://127.0.0.1:{}"),
        ("localhost:1", "127.0.0.1:{}"),
    ],
)
async def test_the_proxys_url_changes_only_host_and_port(target, expected):
    async with testing.fault_proxy(target) as proxy:
        assert proxy.url == expected.format(proxy._port)


@pytest.mark.parametrize("target", ["", "nats://localhost", "nats://localhost:x"])
async def test_the_proxy_needs_a_port(target):
    with pytest.raises(ValueError, match=r"[Pp]ort"):
        async with testing.fault_proxy(target):
            pass


async def test_the_proxy_hangs_up_when_the_target_is_down():
    async with reach("proxy") as (peer, _, connect):
        peer.refuse()
        async with await connect() as stream:
            assert await read_to_end(stream) == b""


async def test_a_paused_proxy_hides_the_targets_death():
    async with reach("proxy") as (peer, proxy, connect), await connect() as stream:
        await assert_echoes(stream)
        proxy.pause()
        peer.cut()
        await assert_silent(stream)
        proxy.resume()
        assert await read_to_end(stream) == b""


async def test_the_proxy_passes_on_a_half_close():
    async with reach("proxy") as (_, _, connect), await connect() as stream:
        await stream.send_all(b"x")
        await stream.send_eof()
        assert await read_to_end(stream) == b"x"


@pytest.mark.parametrize("way", ["socket", "proxy"])
async def test_a_reset_by_the_client_frees_the_connection(way):
    async with reach(way) as (peer, faults, connect):
        async with await connect() as stream:
            await assert_echoes(stream)
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        await eventually(lambda: not peer._lines and not faults._lines)


async def test_the_proxy_fixture_leads_to_the_server_fixture(nats_server, fault_proxy):
    async with RawNats.open(fault_proxy.url) as client:
        assert client.info["port"] == port_of(nats_server.url) != port_of(fault_proxy.url)
