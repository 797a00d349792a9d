"""The quick chaos run, and the proof that it can fail."""

import pytest

from moonlink import Outcome
from moonlink._engine.mailbox import Mailbox
from moonlink._engine.parcel import Parcel
from moonlink._engine.reports import Reports
from moonlink.nats._core.session import Routes
from tools.chaos.brokers import Stomp, open_nats
from tools.chaos.ledger import Ledger
from tools.chaos.run import Run

pytestmark = pytest.mark.timeout(120)
OVER_TCP_AND_TLS = pytest.mark.parametrize("tls", [False, True], ids=["tcp", "tls"])


def assert_sound(report):
    assert report.problems == []
    # A run in which nothing got through, or nothing was cut off, would prove nothing.
    assert 0 < report.outcomes[Outcome.CONFIRMED] <= report.counts["arrived"]
    assert report.counts["arrived"] < report.outcomes.total()
    assert report.counts["gaps"]
    assert report.counts["cancellations"]


@OVER_TCP_AND_TLS
async def test_nats(tls, certificates):
    async with open_nats(certificates if tls else None) as broker:
        assert_sound(await Run(broker, seed=tls, faults=13, kills=1, messages=40_000).perform())


@OVER_TCP_AND_TLS
@pytest.mark.slow
async def test_stomp(tls, stomp_broker):
    # These brokers take seconds to come back from a crash, which is left to the long run.
    run = Run(Stomp(stomp_broker, tls=tls), seed=tls, faults=6, kills=0, messages=3000)
    assert_sound(await run.perform())


def claim_for_every_loss(outcome):
    def sabotage(patch):
        def settle_falsely(parcel, true_outcome, error=None):
            settle(parcel, true_outcome if error is None else outcome, error)

        settle = Parcel.settle
        patch.setattr(Parcel, "settle", settle_falsely)

    return sabotage


def hide_losses_from_flush(patch):
    patch.setattr(Reports, "lost", lambda reports, losses, cause: None)


def hide_gaps(patch):
    patch.setattr(Mailbox, "gap", property(lambda mailbox: False, lambda mailbox, gap: None))


def forget_to_unsubscribe(patch):
    def remove_in_secret(routes, sid, *, tell_server):
        remove(routes, sid, tell_server=False)

    remove = Routes.remove
    patch.setattr(Routes, "remove", remove_in_secret)


@pytest.mark.parametrize(
    ("sabotages", "findings"),
    [
        (
            [claim_for_every_loss(Outcome.CONFIRMED), hide_gaps, forget_to_unsubscribe],
            ["CONFIRMED but never arrived", "gap(s) were not marked", "still held subscriptions"],
        ),
        (
            [claim_for_every_loss(Outcome.NOT_SENT), hide_losses_from_flush],
            ["NOT_SENT but arrived", "flush reported 0 of"],
        ),
    ],
    ids=["too hopeful", "too gloomy"],
)
async def test_a_client_broken_on_purpose_is_found_out(sabotages, findings, monkeypatch):
    for sabotage in sabotages:
        sabotage(monkeypatch)
    async with open_nats() as broker:
        run = Run(broker, seed=1, faults=12, kills=0, messages=30_000, patience=0.5)
        problems = "\n".join((await run.perform()).problems)
    for finding in findings:
        assert finding in problems


@pytest.mark.parametrize(
    ("first_outcome", "arrivals", "lie"),
    [
        (Outcome.CONFIRMED, [0, 1], None),
        (Outcome.CONFIRMED, [1], "CONFIRMED but never arrived"),
        (Outcome.CONFIRMED, [1, 0], "CONFIRMED but arrived out of order"),
        (Outcome.WRITTEN, [1], None),
        (Outcome.WRITTEN, [1, 0], None),
        (Outcome.UNKNOWN, [0, 1, 0], "arrived twice"),
        (Outcome.NOT_SENT, [0, 1], "NOT_SENT but arrived"),
        (Outcome.REJECTED, [1, 0], "REJECTED but arrived"),
        (Outcome.PENDING, [0, 1], "never ended"),
    ],
)
def test_the_ledger_knows_a_lie_from_a_doubt(first_outcome, arrivals, lie):
    ledger = Ledger(2)
    ledger.claim(0, first_outcome)
    ledger.claim(1, Outcome.CONFIRMED)
    for number in arrivals:
        ledger.arrived(1, number)
    assert ledger.lies() == ([f"1 message(s) {lie}"] if lie else [])
