import asyncio
import json

import nats as nats_py
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from moonlink import testing
from moonlink.testing._nats_parser import Parser, Publish, Violation
from tests.support import real_nats_server
from tests.testing.raw import RawNats, read_to_end

HEADERS = b"NATS/1.0\r\nA: 1\r\n\r\n"


@pytest.fixture(params=["peer", "server"])
async def url(request):
    """Each test that takes this shows that the peer does as nats-server does."""
    if request.param == "peer":
        broker = testing.nats_peer(max_payload=100)
    else:
        broker = real_nats_server(config="max_payload: 100")
    async with broker as running:
        yield running.url


CONVERSATIONS = {
    "binary body": (b"SUB a 1\r\nPUB a 4\r\n\0\r\n\xff\r\n", b"MSG a 1 4\r\n\0\r\n\xff\r\n"),
    "reply": (b"SUB a 1\r\nPUB a r 0\r\n\r\n", b"MSG a 1 r 0\r\n\r\n"),
    "loose syntax": (b"sub\ta  1\r\nPONG\r\npub a\t1\r\nx\r\n", b"MSG a 1 1\r\nx\r\n"),
    "headers": (
        b"SUB a 1\r\nHPUB a r 18 19\r\n" + HEADERS + b"x\r\n",
        b"HMSG a 1 r 18 19\r\n" + HEADERS + b"x\r\n",
    ),
    "garbage headers": (b"SUB a 1\r\nHPUB a 1 1\r\n?\r\n", b"HMSG a 1 1 1\r\n?\r\n"),
    "reused sid": (b"SUB a 1\r\nSUB b 1\r\nPUB b 0\r\n\r\nPUB a 0\r\n\r\n", b"MSG a 1 0\r\n\r\n"),
    "unsubscribe": (b"SUB a 1\r\nUNSUB 1\r\nUNSUB 7\r\nPUB a 0\r\n\r\n", b""),
    "count from the start": (
        b"SUB a 1\r\nPUB a 0\r\n\r\nUNSUB 1 2\r\n" + b"PUB a 0\r\n\r\n" * 2,
        b"MSG a 1 0\r\n\r\n" * 2,
    ),
    "count reached": (
        b"SUB a 1\r\nPUB a 0\r\n\r\nUNSUB 1 1\r\nPUB a 0\r\n\r\n",
        b"MSG a 1 0\r\n\r\n",
    ),
    "empty token": (b"SUB a..b 1\r\n", b"-ERR 'Invalid Subject'\r\n"),
    "inner tail": (b"SUB a.>.b 1\r\n", b"-ERR 'Invalid Subject'\r\n"),
    "no 503 to a queue": (b"SUB r q 1\r\nPUB a r 0\r\n\r\n", b""),
    "largest": (
        b"SUB a 1\r\nPUB a 100\r\n%b\r\n" % bytes(100),
        b"MSG a 1 100\r\n%b\r\n" % bytes(100),
    ),
}


@pytest.mark.parametrize(("said", "answer"), CONVERSATIONS.values(), ids=CONVERSATIONS)
async def test_conversation(url, said, answer):
    async with RawNats.open(url) as client:
        assert await client.exchange(said) == answer


async def test_wildcards(url):
    reached = {
        b"a": {b"a", b"*", b">"},
        b"a.b": {b"a.*", b"a.>", b">"},
        b"a.b.c": {b"a.>", b"*.b.*", b">"},
        b"ab": {b"*", b">"},
        b"a*": {b"a*", b"*", b">"},
        b"a..b": set(),
    }
    async with RawNats.open(url) as client:
        for pattern in set().union(*reached.values()):
            await client.send(b"SUB %b %b\r\n" % (pattern, pattern))
        for subject, patterns in reached.items():
            answer = await client.exchange(b"PUB %b 0\r\n\r\n" % subject)
            assert sorted(answer.split()[2::4]) == sorted(patterns)


async def test_each_queue_group_gets_one_copy(url):
    async with RawNats.open(url) as client:
        await client.send(b"SUB a q q1\r\nSUB * q q2\r\nSUB a r r1\r\nSUB a r r2\r\nSUB a s\r\n")
        answer = await client.exchange(b"PUB a 0\r\n\r\n")
        assert sorted(sid[:1] for sid in answer.split()[2::4]) == [b"q", b"r", b"s"]


async def test_queue_members_take_turns(nats_peer):
    async with RawNats.open(nats_peer.url) as client:
        answer = await client.exchange(b"SUB a q 1\r\nSUB a q 2\r\n" + b"PUB a 0\r\n\r\n" * 4)
        assert answer.split()[2::4] == [b"1", b"2", b"1", b"2"]


async def test_no_responders_goes_to_the_asker_alone_and_only_if_wanted(url):
    async with RawNats.open(url) as asker, RawNats.open(url, no_responders=False) as other:
        assert await other.exchange(b"SUB r 1\r\nPUB a r 0\r\n\r\n") == b""
        answer = await asker.exchange(b"SUB r 1\r\nPUB a r 0\r\n\r\n")
        assert answer.startswith(b"HMSG r 1 ")
        assert b"\r\nNATS/1.0 503\r\n" in answer
        assert await other.exchange(b"") == b""


async def test_without_echo_only_others_hear(url):
    async with RawNats.open(url, echo=False) as quiet, RawNats.open(url) as other:
        await other.exchange(b"SUB a 1\r\n")
        assert await quiet.exchange(b"SUB a 1\r\nPUB a 0\r\n\r\n") == b""
        assert await other.exchange(b"") == b"MSG a 1 0\r\n\r\n"


async def test_a_client_without_headers_gets_the_body(url):
    async with (
        RawNats.open(url, headers=False, no_responders=False) as plain,
        RawNats.open(url) as sender,
    ):
        await plain.exchange(b"SUB a 1\r\n")
        await sender.exchange(b"HPUB a 18 19\r\n" + HEADERS + b"x\r\n")
        assert await plain.exchange(b"") == b"MSG a 1 1\r\nx\r\n"


async def test_verbose(url):
    async with RawNats.open(url, verbose=True) as client:
        assert await client.exchange(b"SUB a 1\r\nUNSUB 1\r\nPUB a 0\r\n\r\n") == b"+OK\r\n" * 3


@pytest.mark.parametrize(
    ("said", "complaint"),
    [
        (b"HELLO\r\n", b"Unknown Protocol Operation"),
        (b"PUB a 1\r\nxx\r\n", b"Unknown Protocol Operation"),
        (b"PUB a 101\r\n", b"Maximum Payload Violation"),
        (b"PUB " + b"a" * 5000, b"maximum control line exceeded"),
        (b"PUB a -1\r\n", b""),
        (b"PUB a b c 1\r\n", b""),
        (b"HPUB a 2 1\r\n", b""),
        (b"CONNECT {\r\n", b""),
    ],
    ids=lambda value: value[:16].decode().strip(),
)
async def test_a_violation_ends_the_connection(url, said, complaint):
    async with RawNats.open(url) as client:
        await client.send(said)
        assert complaint in await read_to_end(client.stream)


async def test_subscriptions_end_with_their_connection(nats_peer):
    gone = await RawNats.greet(await nats_peer.dial("", 0))
    await gone.exchange(b"SUB a 1\r\nSUB a 2\r\nSUB * 3\r\n")
    nats_peer.cut()
    client = await RawNats.greet(await nats_peer.dial("", 0))
    assert b" 503" in await client.exchange(b"SUB r 1\r\nPUB a r 0\r\n\r\n")


@pytest.mark.parametrize("name", ["auth_token", "user", "nkey", "jwt"])
async def test_credentials_are_refused_with_the_reason(nats_peer, name):
    with pytest.raises(EOFError, match=r"Authorization Violation.*no authentication") as refusal:
        await RawNats.greet(await nats_peer.dial("", 0), **{name: "s3cret"})
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("subject", [b"$JS.API.INFO", b"$JS.hub.API.STREAM.NAMES"])
async def test_jetstream_is_refused_with_the_reason(nats_peer, subject):
    client = await RawNats.greet(await nats_peer.dial("", 0))
    answer = await client.exchange(b"SUB r 1\r\nPUB %b r 0\r\n\r\n" % subject)
    description = json.loads(answer.splitlines()[1])["error"]["description"]
    assert "nats_server(jetstream=True)" in description


@pytest.mark.parametrize("option", ["max_payload", "buffer_size"])
async def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=option):
        async with testing.nats_peer(**{option: 0}):
            pass


async def test_nats_py_is_at_home(nats_peer):
    async def converse(url):
        client = await nats_py.connect(url)

        async def answer(request):
            await client.publish(request.reply, request.data.upper(), headers=request.headers)

        try:
            await client.subscribe("rpc.*", queue="workers", cb=answer)
            with pytest.raises(nats_py.errors.NoRespondersError):
                await client.request("nobody", timeout=20)
            return await client.request("rpc.up", b"hi", headers={"Id": "7"}, timeout=20)
        finally:
            await client.close()

    reply = await trio.to_thread.run_sync(asyncio.run, converse(nats_peer.url))
    assert (reply.data, reply.headers) == (b"HI", {"Id": "7"})


@given(st.lists(st.tuples(st.binary(), st.binary()), max_size=5), st.integers(1, 40))
def test_the_parser_is_blind_to_chunking(messages, size):
    data = b"".join(
        b"HPUB a %d %d\r\n%b%b\r\n" % (len(headers), len(headers + body), headers, body)
        for headers, body in messages
    )
    parser = Parser(max_payload=2**20)
    chunks = (data[start : start + size] for start in range(0, len(data), size))
    parsed = [operation for chunk in chunks for operation in parser.feed(chunk)]
    assert parsed == [Publish(b"a", None, headers, body) for headers, body in messages]


@pytest.mark.parametrize("line", [b"", b"SUB", b"UNSUB 1 x", b"CONNECT []", b"CONNECT \xff"])
def test_the_parser_calls_nonsense_a_violation(line):
    with pytest.raises(Violation):
        list(Parser(max_payload=1).feed(line + b"\r\n"))
