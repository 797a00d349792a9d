"""Writes are wide only while the broker confirms them quickly."""

import pytest
import trio

from moonlink import Outcome
from moonlink._engine.link import WriteSizer
from tests.nats.scripted import scripted

KIB = 2**10


def test_the_width_is_2_ms_of_what_was_lately_confirmed_within_its_bounds():
    sizer, now, confirmed, widths = WriteSizer(0), 0, 0, []
    for bytes_a_second in (1e6, 200e6, 5e9, 0):
        now, confirmed = now + 0.02, confirmed + bytes_a_second * 0.02
        sizer.adapt(now, confirmed)
        widths.append(sizer.width // KIB)
    assert widths == [64, 384, 2048, 64]


@pytest.mark.parametrize(
    ("rates", "least", "most"),
    [([4e6], 16, 64), ([1e9], 1024, 2048), ([1e9, 4e6], 16, 64)],
    ids=["slow", "fast", "fast and then slow"],
)
async def test_what_a_cut_leaves_unknown_follows_the_links_pace(autojump_clock, rates, least, most):
    async def publish():
        while True:
            tickets.append(await nc.publish("a", bytes(16 * KIB - 16)))

    tickets = []
    async with scripted(polite=False) as (nc, server):
        publishing = server.spawn(publish)
        for rate in rates:
            for _ in range(2000 if rate > 1e8 else 200):
                op = await server.read()
                await (server.pong() if op.verb == "PING" else trio.sleep(len(op.body) / rate))
        publishing.cancel()
        server.cut()
        await nc.aclose()
    assert least <= 16 * sum(ticket.outcome is Outcome.UNKNOWN for ticket in tickets) <= most
