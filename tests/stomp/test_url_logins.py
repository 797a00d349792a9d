"""Which broker gets the login in a URL."""

import pytest

from moonlink import ConnectFailed, stomp
from moonlink.testing._memory import memory_connection


@pytest.mark.parametrize(
    ("servers", "options", "told"),
    [
        ("ada:secret@one:1,two:2", {}, {"one"}),
        ("ada@one:1,two:2", {"password": "secret"}, {"one"}),
        ("bob:other@one:1,ada:secret@two:2", {}, {"two"}),
        ("one:1,two:2", {"user": "ada", "password": "secret"}, {"one", "two"}),
    ],
)
async def test_a_login_in_a_url_is_for_that_broker(servers, options, told, autojump_clock):
    brokers = {}

    async def dial(host, port):
        ours, brokers[host] = memory_connection(2**16)
        return ours

    with pytest.raises(ConnectFailed):
        async with stomp.connect(servers, dial=dial, **options):
            pass
    heard = {host: await stream.receive_some() for host, stream in brokers.items()}
    assert {host for host, frame in heard.items() if b"secret" in frame} == told
