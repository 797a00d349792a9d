"""The quick chaos run of workers on STOMP, and the proof that it can fail."""

import pytest

from moonlink._workers import policy
from moonlink.stomp._core.jobs import _Job
from tools.chaos.books import JobBook
from tools.chaos.brokers import Stomp
from tools.chaos.stomp_workers import WorkersRun

pytestmark = pytest.mark.timeout(120)


@pytest.mark.slow
async def test_workers(stomp_broker):
    run = WorkersRun(Stomp(stomp_broker, tls=False), seed=1, faults=5, kills=0, messages=400)
    report = await run.perform()
    assert report.problems == []
    for proof_of_work in ("reconnects", "jobs finished", "dead letters"):
        assert report.counts[proof_of_work]


@pytest.mark.xdist_group("activemq")
@pytest.mark.parametrize("stomp_broker", ["activemq"], indirect=True)
@pytest.mark.slow
async def test_a_worker_broken_on_purpose_is_found_out(stomp_broker, monkeypatch):
    async def run_it_twice(*args):
        await call_handler(*args)
        return await call_handler(*args)

    async def store_nothing(job):
        pass

    call_handler = policy.call_handler
    monkeypatch.setattr(policy, "call_handler", run_it_twice)
    monkeypatch.setattr(_Job, "store_dead_letter", store_nothing)
    broker = Stomp(stomp_broker, tls=False)
    run = WorkersRun(broker, seed=1, faults=1, kills=0, messages=200, patience=1)
    problems = "\n".join((await run.perform()).problems)
    assert "neither finished nor dead letters" in problems
    assert "ran again with no fault to explain it" in problems


@pytest.mark.parametrize(
    ("fault_at", "repeats", "unexplained"),
    [(None, 0, 2), (1.5, 2, 0), (1.5, 1, 1), (-5, 2, 2), (5, 2, 2)],
    ids=["no fault", "as the acks travel", "more than it held", "long before", "long after"],
)
def test_a_fault_explains_only_the_jobs_that_it_could_touch(fault_at, repeats, unexplained):
    book, now = JobBook(2, slack=1), 0
    book._now = lambda: now
    if fault_at is not None:
        now = fault_at
        with book.fault(repeats):
            pass
    for now in (1, 10):  # noqa: B007
        with book.run(0), book.run(1):
            pass
    _, problems = book.audit([0, 1])
    assert problems.total() == unexplained


@pytest.mark.parametrize(("stores_once", "unexplained"), [(True, 1), (False, 0)])
def test_only_a_broker_with_no_atomic_move_may_double_a_job_that_waits(stores_once, unexplained):
    book, now = JobBook(1, slack=1, stores_once=stores_once), 1
    book._now = lambda: now
    book.sent(0)
    with book.fault(1):
        now = 2
    for now in (10, 11):  # noqa: B007
        with book.run(0):
            pass
    assert book.audit([0])[1].total() == unexplained
