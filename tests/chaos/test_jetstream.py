"""The quick chaos run on JetStream, and the proof that each of its checks can fail."""

import os
from dataclasses import replace

import pytest
import trio

from moonlink import Outcome, nats
from moonlink.nats._jetstream.batch import Batch
from moonlink.nats._jetstream.jobs import _Job
from moonlink.nats._jetstream.ordered import Ephemeral
from moonlink.nats._stores.kv.lease import Claim
from moonlink.nats._stores.objects.index import Index
from moonlink.nats._stores.watcher import Watcher
from tests.support import real_nats_cluster, real_nats_server
from tools.chaos import cluster
from tools.chaos.audit import MAX_GROWTH_BYTES, Report
from tools.chaos.cluster import CONFIG, ClusterRun

pytestmark = [pytest.mark.timeout(120), pytest.mark.needs_nats(2, 12)]


@pytest.mark.slow
async def test_a_cluster_that_restarts_a_node(monkeypatch):
    monkeypatch.setattr(cluster, "EXPIRY", 2)
    async with real_nats_cluster(config=CONFIG) as servers:
        run = ClusterRun(servers.nodes, seed=1, faults=6, node_faults=1, messages=3000, pause=0.1)
        report = await run.perform()
    assert report.problems == []
    assert 0 < report.outcomes[Outcome.CONFIRMED] <= report.counts["arrived"]
    for proof_of_work in ("reconnects", "entries watched", "listings", "leases", "objects changed"):
        assert report.counts[proof_of_work]


def confirm_every_publish(patch):
    patch.setattr(nats.PublishTicket, "outcome", Outcome.CONFIRMED)


def misreport_sequences(patch):
    async def publish_and_misreport(js, subject, data, **options):
        ack = await publish(js, subject, data, **options)
        return replace(ack, seq=ack.seq + 1) if subject == "data" else ack

    publish = nats.JetStream.publish
    patch.setattr(nats.JetStream, "publish", publish_and_misreport)


def store_batches_piecemeal(patch):
    async def publish_the_first(batch, subject, data):
        if not vars(batch).setdefault("is_begun", False):
            batch.is_begun = True
            await batch._staging._api.request(subject, data)

    patch.setattr(Batch, "publish", publish_the_first)


def drop_dead_letters(patch):
    async def store_nothing(*arguments):
        pass

    patch.setattr(_Job, "store_dead_letter", store_nothing)


def give_finished_jobs_back(patch):
    async def give_some_back(job):
        metadata = job.message.metadata
        if job.is_repeat or metadata.stream_seq % 20:
            return await finish(job)
        job.nak()
        return False

    finish = _Job.finish
    patch.setattr(_Job, "finish", give_some_back)
    patch.setattr(_Job, "finish_nowait", lambda job: False)


def skip_entries(patch):
    def accept_most(watcher, msg):
        entry = accept(watcher, msg)
        return None if msg.subject.startswith(("$KV.keys.once.0", "$KV.keys.hot.0")) else entry

    accept = Watcher._accept
    patch.setattr(Watcher, "_accept", accept_most)


def take_held_leases(patch):
    patch.setattr(Claim, "_ttl_in", lambda claim, entry: 0.0)


def lose_chunks(patch):
    async def change_and_purge(index, name, successor, **options):
        earlier = await change(index, name, successor, **options)
        await index.js.purge_stream(index.stream, subject=index.all_chunks)
        return earlier

    change = Index.change
    patch.setattr(Index, "change", change_and_purge)


def keep_consumers(patch):
    async def remove_nothing(consumer):
        pass

    patch.setattr(Ephemeral, "begin_removing", lambda consumer: None)
    patch.setattr(Ephemeral, "remove", remove_nothing)


FINDINGS = {
    confirm_every_publish: ["CONFIRMED but never arrived"],
    misreport_sequences: ["not where their acknowledgement said"],
    store_batches_piecemeal: ["batch(es) were stored in part"],
    drop_dead_letters: ["neither finished nor dead letters"],
    give_finished_jobs_back: ["ran again with no fault to explain it"],
    skip_entries: ["missed by a watcher", "missing from a listing"],
    take_held_leases: ["a lease had two holders"],
    lose_chunks: ["neither whole nor absent"],
    keep_consumers: ["consumers were left", "consumers did not expire"],
}


@pytest.mark.slow
async def test_a_client_broken_on_purpose_is_found_out(monkeypatch):
    for sabotage in FINDINGS:
        sabotage(monkeypatch)
    async with real_nats_server(jetstream=True) as server:
        plan = {"faults": 15, "node_faults": 0, "messages": 15_000}
        report = await ClusterRun([server], seed=1, **plan, patience=1, pause=0.1).perform()
    problems = "\n".join(report.problems)
    assert [each for found in FINDINGS.values() for each in found if each not in problems] == []


async def test_leaks_are_found_out():
    report, hoard = Report(patience=0.05), []
    async with trio.open_nursery() as nursery:
        async with report.leaving_nothing():
            nursery.start_soon(trio.sleep_forever)
            pipe = os.pipe()
            for done in (2, 4, 6, 8, 10, 12):
                hoard += [b"." * 5 * MAX_GROWTH_BYTES] * (done == 12)
                report.note_progress(done, 20)
        nursery.cancel_scope.cancel()
    for end in pipe:
        os.close(end)
    tasks, descriptors, memory = report.problems
    assert (tasks, descriptors) == ("tasks were left", "descriptors were left")
    assert memory.startswith("memory grew by")
