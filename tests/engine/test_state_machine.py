"""The engine under any order of calls, cancellations, server steps, faults and time.

Every message has a body of its own, so each outcome can be held against the bytes on the wires.
"""

import itertools
import logging
import re
from contextlib import suppress

import pytest
import trio
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    BudgetExceeded,
    ClientClosed,
    Disconnected,
    MailboxLimits,
    MoonlinkError,
    Outcome,
    PermissionDenied,
    Reconnect,
    SendBudget,
    State,
    Timeout,
    Unconfirmed,
    nats,
)
from tests.engine.model import SteppedLoop, Wire
from tests.support.pacing import pace_by_trios_clock

BODY = re.compile(rb"<\d+>")
MAX_ITEMS, MAX_BYTES = 6, 600
EXPECTED = (Disconnected, ClientClosed, BudgetExceeded, Timeout, PermissionDenied)

subjects = st.sampled_from(["echo", "echo", "silent", "denied"])
patience = st.sampled_from([float("inf"), float("inf"), 0, 0.05, 1])
# How many passes of the scheduler follow a rule. Few leave its effects half done for the next.
passes = st.sampled_from([0, 1, 2, 3, 20])


class Engine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop = None
        self.wires = []
        self.refusing = False
        self.numbers = itertools.count()
        self.calls = []
        self.tickets = {}  # By body, in the order of admission.
        self.published = []  # The tickets that a flush answers for.
        self.reported = set()  # Those whose failure a flush may have raised, and must have.
        self.surely_reported = set()
        self.denied = set()
        self.claims = {}  # What calls that have no ticket said about their messages.
        self.final = {}
        self.subscribed = {}  # For each entered subscription, the number of wires there were.

    @initialize(
        task_order=st.random_module(),
        capacity=st.sampled_from([40, 10_000]),
        prompt=st.booleans(),
        when_down=st.sampled_from(["wait", "reject"]),
        dedicated_inboxes=st.booleans(),
        ending=st.sampled_from(["healed", "healed", "normal", "aclose", "drain", "exception"]),
    )
    def connect(self, task_order, capacity, prompt, when_down, dedicated_inboxes, ending):
        self.capacity, self.prompt = capacity, prompt
        client = nats.connect(
            "one:1,two:2",
            dial=self._dial,
            reconnect=Reconnect(min_delay=0.05, max_delay=0.05, when_down=when_down),
            budget=SendBudget(max_items=MAX_ITEMS, max_bytes=MAX_BYTES),
            limits=MailboxLimits(max_messages=2),
            dedicated_inboxes=dedicated_inboxes,
            ping_interval=2,
        )
        self.loop = SteppedLoop(lambda: self._live(client, ending))
        self.loop.run(wait_all_tasks_blocked)

    def teardown(self):
        if self.loop is not None:
            self.loop.finish()

    @rule(subject=subjects, count=st.integers(1, 8), wait=patience, then=passes)
    def publish(self, subject, count, wait, then):
        async def call():
            for _ in range(count):
                body = self._new_body(subject, Outcome.NOT_SENT)
                self._admitted(body, await self.nc.publish(subject, body), flushed=True)

        self._start(call, wait, then)

    @rule(subject=subjects, count=st.integers(1, 4), wait=patience, then=passes)
    def publish_many(self, subject, count, wait, then):
        async def call():
            bodies = [self._new_body(subject, Outcome.NOT_SENT) for _ in range(count)]
            ticket = await self.nc.publish_many(subject, bodies)
            for body in bodies:
                self._admitted(body, ticket, flushed=True)
            await ticket.confirmed()

        self._start(call, wait, then)

    @rule(subject=subjects, then=passes)
    def publish_nowait(self, subject, then):
        body = self._new_body(subject, Outcome.NOT_SENT)
        with suppress(*EXPECTED):
            self._admitted(body, self.nc.publish_nowait(subject, body), flushed=True)
        self._pass(then)

    @rule(subject=subjects, timeout=st.sampled_from([0.05, 1.0]), wait=patience, then=passes)
    def request(self, subject, timeout, wait, then):
        async def call():
            body = self._new_body(subject, Outcome.UNKNOWN)
            deadline = trio.current_time() + timeout
            try:
                assert (await self.nc.request(subject, body, timeout=timeout)).data == body
                self.claims[body] = Outcome.CONFIRMED
            except MoonlinkError as error:
                self.claims[body] = error.outcome
                raise
            finally:
                assert trio.current_time() <= deadline + 0.06  # One full mailbox's delay.

        self._start(call, wait, then)

    @rule(subject=subjects, wait=patience, then=passes)
    def submit_request(self, subject, wait, then):
        async def call():
            body = self._new_body(subject, Outcome.NOT_SENT)
            ticket = await self.nc.submit_request(subject, body, timeout=1)
            self._admitted(body, ticket, flushed=False)
            try:
                await ticket.wait()
            finally:
                ticket.cancel()

        self._start(call, wait, then)

    @rule(wait=patience, then=passes)
    def flush(self, wait, then):
        self._start(self._flush, wait, then)

    @rule(denied=st.sampled_from([False, False, True]), wait=patience, then=passes)
    def subscribe(self, denied, wait, then):
        async def call():
            subject = b"denied" if denied else b"news.%d" % next(self.numbers)
            async with self.nc.subscribe(subject.decode()) as sub:
                assert not denied
                self.subscribed[subject] = len(self.wires)
                try:
                    await self._consume(sub, subject)
                finally:
                    del self.subscribed[subject]

        self._start(call, wait, then)

    @rule(which=st.integers(0, 7), then=passes)
    def cancel(self, which, then):
        if self.calls:
            self.calls[which % len(self.calls)].cancel()
        self._pass(then)

    @rule(operations=st.integers(1, 6), then=passes)
    def server_reads(self, operations, then):
        for wire in self._open_wires():
            wire.read(operations)
        self._pass(then)

    @rule(size=st.sampled_from([3, 6, 60, 10_000]), then=passes)
    def server_answers(self, size, then):
        for wire in self._open_wires():
            wire.answer(size)
        self._pass(then)

    @rule(count=st.integers(1, 5), then=passes)
    def server_delivers(self, count, then):
        for wire in self._open_wires():
            for subject in [name for name in wire.subscriptions.values() if b"news" in name]:
                for _ in range(count):
                    wire.deliver(subject, b"%d" % wire.number)
        self._pass(then)

    @rule(words=st.sampled_from([b"PING\r\n", b'INFO {"ldm":true}\r\n']), then=passes)
    def server_says(self, words, then):
        for wire in self._open_wires():
            wire.say(words)
        self._pass(then)

    @rule(prompt=st.booleans(), refusing=st.sampled_from([False, False, True]))
    def server_changes_mood(self, prompt, refusing):
        self._set_mood(prompt, refusing)

    @rule(then=passes)
    def cut(self, then):
        for wire in self._open_wires():
            wire.cut()
        self._pass(then)

    @rule(seconds=st.sampled_from([0.01, 0.05, 0.06, 0.11, 1, 7]))
    def time_passes(self, seconds):
        self.loop.run(trio.sleep, seconds)

    @rule()
    def look_at_the_budget(self):
        # Not an invariant, since looking keeps later messages out of the present batch.
        now = self.nc.statistics()
        assert 0 <= now.pending_sends <= MAX_ITEMS
        assert 0 <= now.pending_send_bytes <= MAX_BYTES

    @invariant()
    def no_outcome_lies(self):
        offered = [body for wire in self.wires for body in BODY.findall(wire.offered)]
        taken = {
            body for wire in self.wires for body in BODY.findall(wire.offered, 0, wire.accepted)
        }
        read = {body for wire in self.wires for body in wire.bodies}
        outcomes = self.claims | {body: ticket.outcome for body, ticket in self.tickets.items()}
        for body, outcome in outcomes.items():
            assert outcome is not None
            if outcome is Outcome.NOT_SENT:
                assert body not in offered
            elif outcome is Outcome.WRITTEN:
                assert body in taken
            elif outcome in (Outcome.CONFIRMED, Outcome.REJECTED):
                assert body in read
                assert (body in self.denied) == (outcome is Outcome.REJECTED)
        assert len(offered) == len(set(offered))
        in_order = [body for body in self.tickets if body in offered]
        assert [body for body in offered if body in self.tickets] == in_order

    @invariant()
    def an_outcome_that_is_done_never_changes(self):
        for body, ticket in self.tickets.items():
            if ticket.done or body in self.final:
                state = ticket.done, ticket.outcome
                assert self.final.setdefault(body, state) == state
                assert ticket.outcome is not Outcome.PENDING
                assert (ticket.error is None) == (ticket.outcome is Outcome.CONFIRMED)

    @invariant()
    def subscriptions_come_before_publishes(self):
        for subject, wires_before in self.subscribed.items():
            for wire in self.wires[wires_before:]:
                head, published, _ = wire.offered.partition(b"PUB ")
                assert not published or b"SUB %b " % subject in head

    async def _live(self, client, ending):
        async with trio.open_nursery() as self.nursery:
            with suppress(Unconfirmed, PermissionDenied, LookupError, _lost_draining(ending)):
                async with client as self.nc:
                    await self.loop.serve()
                    await self._end(ending)
                    leaving = trio.current_time()
                assert trio.current_time() - leaving <= 5.001
                if ending in ("healed", "normal"):
                    assert self._unreported(self.published, self.reported) == []
            assert self.nc.state is State.CLOSED
            await wait_all_tasks_blocked()
            assert not self.calls, "a call outlived the client"
        assert all(ticket.done for ticket in self.tickets.values())
        assert all(wire.closed for wire in self.wires)
        self.no_outcome_lies()
        self.an_outcome_that_is_done_never_changes()

    async def _end(self, ending):
        if ending == "exception":
            raise LookupError
        if ending == "aclose":
            await self.nc.aclose()
        elif ending == "drain":
            with trio.move_on_after(30):
                await self.nc.drain()
        elif ending == "healed":
            self._set_mood(prompt=True, refusing=False)
            await trio.sleep(10)
            assert self.nc.state is State.CONNECTED
            assert len(self.calls) == len(self.subscribed), "a call is stuck"
            assert all(ticket.done for ticket in self.tickets.values())
            now = self.nc.statistics()
            assert (now.pending_sends, now.pending_send_bytes, now.pending_requests) == (0, 0, 0)
            [wire] = self._open_wires()
            held = [name for name in wire.subscriptions.values() if name.startswith(b"news")]
            assert sorted(held) == sorted(self.subscribed)

    async def _flush(self):
        before, reported = list(self.published), set(self.reported)
        old_news, failed_before = set(self.surely_reported), self._failed()
        try:
            await self.nc.flush()
        except (Unconfirmed, PermissionDenied):
            assert self._failed() - old_news, "a failure was reported twice"
            self.reported |= self._failed()
            self.surely_reported |= failed_before
            raise
        assert self._unreported(before, reported) == []

    def _failed(self):
        return {ticket for ticket in self.published if ticket.error is not None}

    @staticmethod
    def _unreported(tickets, reported):
        return [
            each
            for each in tickets
            if each.outcome is not Outcome.CONFIRMED and each not in reported
        ]

    async def _consume(self, sub, subject):
        previous = next(wire.number for wire in self.wires if b"SUB %b " % subject in wire.offered)
        async for message in sub:
            assert message.gap_before == (int(message.data) != previous)
            previous = int(message.data)

    async def _dial(self, host, port):
        await trio.lowlevel.checkpoint()
        if self.refusing:
            raise ConnectionRefusedError
        self.wires.append(Wire(len(self.wires), self.capacity, self.prompt))
        return self.wires[-1]

    def _open_wires(self):
        return [wire for wire in self.wires if not (wire.broken or wire.closed)]

    def _set_mood(self, prompt, refusing):
        self.prompt, self.refusing = prompt, refusing
        for wire in self._open_wires():
            wire.prompt = prompt
            if prompt:
                wire.read()
                wire.answer()

    def _new_body(self, subject, unless_admitted):
        body = b"<%d>" % next(self.numbers)
        self.claims[body] = unless_admitted
        if subject == "denied":
            self.denied.add(body)
        return body

    def _admitted(self, body, ticket, *, flushed):
        self.tickets[body] = ticket
        if flushed:
            self.published.append(ticket)

    def _start(self, call, wait, then):
        async def run():
            with scope, suppress(*EXPECTED):
                await call()
            self.calls.remove(scope)

        scope = trio.move_on_at(trio.current_time() + wait)
        self.calls.append(scope)
        self.nursery.start_soon(run)
        self._pass(then)

    def _pass(self, count):
        for _ in range(count):
            self.loop.run(_nothing)


async def _nothing():
    pass


def _lost_draining(ending):
    """Only a drain makes a lost link final."""
    return Disconnected if ending == "drain" else Unconfirmed


@pytest.fixture(autouse=True)
def _quiet_and_repeatable(caplog, monkeypatch):
    caplog.set_level(logging.ERROR, logger="moonlink")
    # Turns are timed by the real clock, so a failing example would not fail twice alike.
    pace_by_trios_clock(monkeypatch)


TestEngine = pytest.mark.timeout(900)(Engine.TestCase)  # For the thorough profile.
TestEngine.settings = settings(max_examples=3 * settings().max_examples, stateful_step_count=40)
