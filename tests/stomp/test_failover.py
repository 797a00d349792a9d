"""Addresses as ActiveMQ's operators hand them over."""

from contextlib import nullcontext
from functools import partial

import pytest
import trio

from moonlink import ConnectFailed, Reconnect, State, Tls, stomp
from moonlink.stomp._core.connect import unfold_failover
from tests.stomp.brokers import LOGIN
from tests.stomp.helpers import on

policy = partial(Reconnect, initial=True)


@pytest.mark.parametrize(
    "url",
    [
        "failover:(stomp+nio://a:61613,tcp://b:61613)?randomize=false",
        "\ufeff FAILOVER://( stomp://a , nio://b )? Randomize=False \r\n",
        "failover:a,b?randomize=false&amp;useExponentialBackOff=true",
        ["failover:(a,b)?randomize=false"],
    ],
)
async def test_a_failover_address_lists_servers_and_reconnects(script, clock, url):
    async with script.connect(url) as client:
        assert client.servers == ["a:61613", "b:61613"]
        script.line.hang_up()
        await trio.sleep(1)
        assert (client.state, client.statistics().server) == (State.CONNECTED, "b:61613")


@pytest.mark.parametrize(
    ("query", "shuffle", "settings"),
    [
        ("", None, (True, policy())),
        ("", False, (False, policy())),
        ("?maxReconnectAttempts=0", None, (True, None)),
        ("?maxReconnectAttempts=-1", None, (True, policy())),
        ("?maxReconnectAttempts=3", None, (True, policy(max_attempts=3))),
        ("?initialReconnectDelay=5000", None, (True, policy(min_delay=5, max_delay=5))),
        ("?maxReconnectDelay=10", None, (True, policy(min_delay=0.01, max_delay=0.01))),
        (
            "?maxReconnectDelay=9000&initialReconnectDelay=100",
            None,
            (True, policy(min_delay=0.1, max_delay=9)),
        ),
    ],
)
def test_its_options_are_honoured(query, shuffle, settings):
    assert unfold_failover(f"failover:(a,b){query}", shuffle, None) == ("a,b", *settings)


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        ("failover:(a)?priorityBackup=true", {}, "priorityBackup is not supported"),
        ("failover:(a)?jms.password=hunter2", {}, "jms.password is not supported"),
        ("failover:(a)?randomize=hunter2", {}, "randomize is not supported, or not with this"),
        ("failover:(a)?hunter2", {}, "not name=value"),
        ("failover:(a)?randomize=true&randomize=false", {}, "twice"),
        ("failover:(a)?maxReconnectDelay=0", {}, "from 1 ms"),
        ("failover:(a)?randomize=true", {"shuffle": False}, "contradicts"),
        ("failover:(a)?maxReconnectAttempts=1", {"reconnect": Reconnect()}, "not both"),
        ("failover:(me:hunter2@a", {}, r"reads failover:\(first"),
        ("failover:(tcp://a:1?soTimeout=5,b)", {}, "option soTimeout is not supported"),
        ("tcp://a:1?wireFormat.x=hunter2", {}, "option wireFormat.x is not supported"),
        ("a", {"dialect": "spring"}, "dialect must be one of"),
        ("a", {"receipts": "no"}, "receipts must be"),
    ],
)
async def test_any_other_option_is_refused_by_name(script, clock, url, options, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        await script.connect(url, **options).__aenter__()
    assert "hunter2" not in str(caught.value)
    assert script.lines == []


@on("activemq", real=True)
@pytest.mark.parametrize("scheme", ["ssl", "stomp+nio+ssl"])
async def test_the_ssl_schemes_use_tls(broker, scheme):
    url = f"failover:({scheme}://127.0.0.1:{broker.tls_port})"
    with pytest.raises(ConnectFailed, match="certificate"):
        await stomp.connect(f"{url}?maxReconnectAttempts=1", **LOGIN).__aenter__()
    async with stomp.connect(url, tls=Tls(ca_file=broker.ca_file), **LOGIN) as client:
        assert client.session.dialect == "activemq"


async def test_the_openwire_port_is_named(script, clock):
    script.reactions["CONNECT"] = lambda _: script.line.say_raw(b"\0\0\1\x52\1ActiveMQ\0\0\0\x0c")
    with pytest.raises(ConnectFailed, match="OpenWire port"):
        await script.connect("tcp://a:61616").__aenter__()


@pytest.mark.parametrize(
    ("query", "options", "dials"),
    [
        ("", {}, 6),
        ("?maxReconnectAttempts=3", {}, 3),
        ("?maxReconnectAttempts=0", {}, 1),
        ("", {"reconnect": Reconnect()}, 1),
    ],
)
async def test_the_first_connect_is_retried_too(script, clock, query, options, dials):
    dialled = []

    async def dial(host, port):
        dialled.append(host)
        if len(dialled) <= 5:
            raise ConnectionRefusedError
        return await script.dial(host, port)

    with nullcontext() if dials > 5 else pytest.raises(ConnectFailed):
        async with script.connect(f"failover:(a){query}", dial=dial, **options) as client:
            await client.flush()
    assert len(dialled) == dials
