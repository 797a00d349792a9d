"""Steps that the scripted tests of reconnecting share."""

from trio.testing import wait_all_tasks_blocked

from moonlink import (
    Reconnect,
    State,
)
from tests.nats.scripted import scripted


def reconnecting(servers="nats://scripted", **options):
    return scripted(servers, **{"reconnect": Reconnect(), **options})


async def replace(server, **info):
    """Cut the link, and return the server's end of the next."""
    server.cut()
    server = await server.listener.greet(**info)
    await wait_all_tasks_blocked()
    return server


async def take_down(nc, server):
    server.listener.refusing = True
    server.cut()
    await nc.wait_state(State.RECONNECTING)


async def bring_back(server):
    server.listener.refusing = False
    return await server.listener.greet()
