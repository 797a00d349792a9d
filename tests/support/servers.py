"""Real nats-servers, alone and in clusters."""

import inspect
from urllib.parse import urlsplit

import trio

from moonlink import testing
from moonlink.testing._nats_server import read_page
from tests.support.executables import nats_executable


def real_nats_server(*, series=None, **options):
    """`testing.nats_server` with the tests' own program."""
    return testing.nats_server(executable=nats_executable(series), **options)


def real_nats_cluster(size=3, *, series=None, **options):
    """`testing.nats_cluster` with the tests' own program."""
    return testing.nats_cluster(size, executable=nats_executable(series), **options)


def port_of(url):
    return urlsplit(url).port


async def monitor(server, path):
    """A monitoring page such as "/varz", parsed."""
    return await read_page(server, path)


async def eventually(condition, timeout=20):
    """Poll a plain or async function until it gives something true, for what has no event."""
    with trio.fail_after(timeout):
        while True:
            result = condition()
            if inspect.isawaitable(result):
                result = await result
            if result:
                return result
            await trio.sleep(0.01)
