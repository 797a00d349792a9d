"""The quick chaos run of worker processes, and the proof that its witness finds what is planted."""

import pytest

from tests.chaos import broken_worker
from tests.support import real_nats_server
from tools.chaos.brokers import Stomp
from tools.chaos.processes import JetStreamSite, ProcessesRun, StompSite
from tools.chaos.worker_process import OPTIONS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]


@pytest.mark.parametrize("kind", OPTIONS)
async def test_on_jetstream(kind):
    async with real_nats_server(jetstream=True) as server:
        site = JetStreamSite(server, kind)
        run = ProcessesRun(site, kind, seed=1, faults=3, kills=1, messages=90)
        report = await run.perform()
    assert report.problems == []
    assert (report.counts["jobs finished"], report.counts["dead letters"]) == (86, 4)
    assert report.faults.keys() == {"kill_worker", "freeze", "cut"}


async def assert_finds_what_is_planted(site, patience):
    run = ProcessesRun(site, "ordered", seed=1, faults=1, kills=0, messages=50, patience=patience)
    run.program = broken_worker.__name__
    assert {
        f"1 job(s) have neither an output nor a dead letter, such as [{broken_worker.LOST}]",
        f"1 dead letter(s) were stored twice, such as [{broken_worker.DOUBLED}]",
        f"1 job(s) were overtaken within their key, such as [{broken_worker.OVERTAKEN}]",
    } <= set((await run.perform()).problems)


async def test_a_broken_worker_is_found_out_on_jetstream():
    async with real_nats_server(jetstream=True) as server:
        await assert_finds_what_is_planted(JetStreamSite(server, "broken"), patience=120)


@pytest.mark.xdist_group("activemq")
@pytest.mark.parametrize("stomp_broker", ["activemq"], indirect=True)
async def test_a_broken_worker_is_found_out_on_stomp(stomp_broker):
    # The witness waits for the lost job until its patience ends.
    await assert_finds_what_is_planted(StompSite(Stomp(stomp_broker, tls=False)), patience=15)
