"""The tasks that use the client while its links break. Each is cancelled at random."""

import random
from collections import Counter, deque
from contextlib import AsyncExitStack, contextmanager, suppress

import trio

from moonlink import (
    BrokerError,
    BudgetExceeded,
    Disconnected,
    MailboxLimits,
    Outcome,
    SlowConsumer,
    SubscriptionClosed,
    Timeout,
    Unconfirmed,
)
from tools.chaos.ledger import stamp

_PATIENCE = (0, 0.0005, 0.005, 0.05, 0.5)
_TIMEOUTS = (0.002, 0.02, 0.3)
_PAUSE_PER_MESSAGE = 0.0002
_PADDING = (b"",) * 6 + (b"." * 200,) * 3 + (b"." * 1000,)
_LARGE = b"." * 200_000
_EXPECTED = (Disconnected, Timeout, BudgetExceeded)


class Sender:
    """One task's share of the numbers, which it uses in order."""

    def __init__(self, identity, seed):
        self.identity = identity
        self.random = random.Random(f"{seed} {identity}")
        self.numbers = deque()
        self.padding = b""

    def next(self):
        number = self.numbers.popleft()
        return number, stamp(self.identity, number) + self.padding


class Workload:
    """What the two protocols' workloads share."""

    tolerated = _EXPECTED

    def __init__(self, client, broker, ledger, seed):
        self.client = client
        self.broker = broker
        self.ledger = ledger
        self.seed = seed
        self.counts = Counter()
        self.problems = Counter()
        self.reported_by_flush = 0
        self.last_tick = 0

    async def send(self, identity, ways, burst, quota):
        sender = Sender(identity, self.seed)
        choose = sender.random.choice
        while numbers := await quota.take(sender.random.randint(1, burst)):
            sender.numbers.extend(numbers)
            while sender.numbers:
                sender.padding = choose(_PADDING)
                with self.impatience(sender.random):
                    await choose(ways)(sender)
            # Or the bulk senders would use up each share before anything else had happened.
            await trio.sleep(sender.random.uniform(0, len(numbers) * _PAUSE_PER_MESSAGE))

    @contextmanager
    def impatience(self, chooser):
        with trio.move_on_after(chooser.choice(_PATIENCE)) as scope, suppress(*self.tolerated):
            yield
        self.counts["cancellations"] += scope.cancelled_caught

    @contextmanager
    def claiming(self, number, if_cancelled):
        """Hold the client to what its error, or its documentation, says about a failed call."""
        self.ledger.claim(number, if_cancelled)
        try:
            yield
        except self.tolerated as error:
            self.ledger.claim(number, error.outcome or Outcome.PENDING)
            raise

    async def start_background(self, nursery):
        await nursery.start(self._keep, self.broker.ticks, self._check_tick)
        await nursery.start(self._keep, self.broker.service, self._echo)
        nursery.start_soon(self._repeat, "flush", self._flush_at_random)
        for name in ("first", "second"):
            nursery.start_soon(self._repeat, name, self.subscribe_briefly)

    async def flush(self):
        """Flush, and return whether that went well."""
        try:
            await self.client.flush()
        except Unconfirmed as error:
            self.reported_by_flush += error.not_sent + error.in_doubt
            return False
        except self.tolerated:
            return False
        return True

    async def subscribe_and_leave(self):
        """Do that a few times, and return whether it went well."""
        with suppress(*self.tolerated):
            for _ in range(2):
                async with self.subscribe(self.broker.ticks):
                    pass
            return True
        return False

    def check_reply(self, question, answer):
        self.counts["replies"] += 1
        if answer != question:
            self.problems["request(s) got another's reply"] += 1

    async def _repeat(self, name, action):
        chooser = random.Random(f"{self.seed} {name}")
        while True:
            with self.impatience(chooser):
                await action(chooser)
            await trio.sleep(chooser.uniform(0, 0.03))

    async def _flush_at_random(self, chooser):
        await self.flush()

    async def _keep(self, subject, consume, task_status):
        """Feed a consumer from one subscription, which has to outlive every fault."""
        limits = MailboxLimits(on_overflow="drop_oldest")
        async with AsyncExitStack() as stack:
            messages = None
            while messages is None:
                with suppress(Disconnected):  # A slow machine can miss a ping with no help.
                    entry = self.subscribe(subject, limits=limits)
                    messages = await stack.enter_async_context(entry)
            task_status.started()
            while True:
                await consume(await messages.receive())

    async def _check_tick(self, message):
        tick = int(self.body_of(message))
        if tick <= self.last_tick:
            self.problems["tick(s) came twice or out of order"] += 1
        elif self.last_tick and tick > self.last_tick + 1 and not message.gap_before:
            self.problems["gap(s) were not marked"] += 1
        self.counts["gaps"] += message.gap_before
        self.last_tick = tick

    async def _echo(self, message):
        with suppress(*self.tolerated):
            ticket = await message.respond(self.body_of(message))
            self.ledger.follow(None, ticket, fails_flush=True)


class NatsWorkload(Workload):
    flush_counts_every_loss = True

    def senders(self):
        """For each sending task, its ways to send and its longest burst."""
        publishing = [self._publish] * 6 + [self._publish_nowait, self._publish_many]
        return [
            *[(publishing, 400)] * 4,
            *[([self._publish_in_bulk], 1000)] * 4,
            ([self._publish_large, self._publish_and_wait], 2),
            *[([self._request, self._submit_request], 4)] * 3,
        ]

    def subscribe(self, subject, **options):
        return self.client.subscribe(subject, **options)

    @staticmethod
    def body_of(message):
        return message.data

    async def subscribe_briefly(self, chooser):
        limit = chooser.choice((None, 1, 5))
        limits = MailboxLimits(max_messages=chooser.choice((1, 64)))
        with suppress(SlowConsumer, SubscriptionClosed):
            async with self.subscribe(self.broker.ticks, max_messages=limit, limits=limits) as sub:
                self.counts["subscriptions"] += 1
                for received in range(1, 9):
                    await sub.receive()
                    if limit is not None and received > limit:
                        self.problems["message(s) came after max_messages"] += 1
                    if chooser.random() < 0.1:
                        sub._source.stop()

    async def _publish(self, sender):
        headers = sender.random.choice((None, None, None, {"Trace-Id": "7"}))
        publish, subject, ledger = self.client.publish, self.broker.watched, self.ledger
        while sender.numbers:
            number, body = sender.next()
            ledger.claim(number, Outcome.NOT_SENT)
            ledger.follow(number, await publish(subject, body, headers=headers), fails_flush=True)

    async def _publish_nowait(self, sender):
        await trio.lowlevel.checkpoint()
        while sender.numbers:
            number, body = sender.next()
            with self.claiming(number, Outcome.PENDING):
                ticket = self.client.publish_nowait(self.broker.watched, body)
            self.ledger.follow(number, ticket, fails_flush=True)

    async def _publish_many(self, sender):
        first, count = sender.numbers[0], min(len(sender.numbers), 50)
        bodies = [sender.next()[1] for _ in range(count)]
        self.ledger.claim(first, Outcome.NOT_SENT, count)
        ticket = await self.client.publish_many(self.broker.watched, bodies)
        self.ledger.follow(first, ticket, fails_flush=True, count=count)

    async def _publish_in_bulk(self, sender):
        """A batch that raises is sent again. Had it gone out after all, it would arrive twice."""
        numbers = range(sender.numbers[0], sender.numbers[-1] + 1)
        bodies = [stamp(sender.identity, number) for number in numbers]
        ticket = await self.client.publish_many(self.broker.watched, bodies)
        self.ledger.follow(numbers.start, ticket, fails_flush=True, count=len(numbers))
        sender.numbers.clear()

    async def _publish_large(self, sender):
        sender.padding = _LARGE
        await self._publish(sender)

    async def _publish_and_wait(self, sender):
        number, body = sender.next()
        with self.claiming(number, Outcome.NOT_SENT):
            ticket = await self.client.publish(self.broker.watched, body)
        self.ledger.follow(number, ticket, fails_flush=True)
        await ticket.confirmed()

    async def _request(self, sender):
        number, body = sender.next()
        timeout = sender.random.choice(_TIMEOUTS)
        with self.claiming(number, Outcome.UNKNOWN):
            reply = await self.client.request(self.broker.service, body, timeout=timeout)
        self.ledger.claim(number, Outcome.CONFIRMED)
        self.check_reply(body, reply.data)

    async def _submit_request(self, sender):
        number, body = sender.next()
        timeout = sender.random.choice(_TIMEOUTS)
        with self.claiming(number, Outcome.NOT_SENT):
            ticket = await self.client.submit_request(self.broker.service, body, timeout=timeout)
        self.ledger.follow(number, ticket)
        try:
            await ticket.confirmed()
        finally:
            ticket.cancel()
        self.check_reply(body, ticket.reply.data)


class StompWorkload(Workload):
    # A caller that is told of its own loss, or cancels it, takes it off the flush's account.
    flush_counts_every_loss = False
    # A broker objects to a reply whose requester has gone.
    tolerated = (*_EXPECTED, BrokerError)

    def senders(self):
        return [
            *[([self._submit] * 4 + [self._submit_and_cancel], 20)] * 4,
            *[([self._send], 5)] * 2,
            ([self._submit_large], 1),
        ]

    def subscribe(self, destination, **options):
        return self.client.subscribe(destination, ack="auto", **options)

    @staticmethod
    def body_of(message):
        return message.data

    async def start_background(self, nursery):
        await super().start_background(nursery)
        nursery.start_soon(self._repeat, "request", self._request)

    async def subscribe_briefly(self, chooser):
        async with self.client.subscribe(self.broker.ticks, prefetch=4) as sub:
            self.counts["subscriptions"] += 1
            for _ in range(8):
                await (await sub.receive()).ack(receipt=chooser.random() < 0.2)

    async def _submit_one(self, sender):
        number, body = sender.next()
        options = {"receipt": sender.random.random() < 0.8, "timeout": 2}
        with self.claiming(number, Outcome.NOT_SENT):
            ticket = await self.client.submit(self.broker.watched, body, **options)
        self.ledger.follow(number, ticket)
        return ticket

    async def _submit(self, sender):
        while sender.numbers:
            await self._submit_one(sender)

    async def _submit_and_cancel(self, sender):
        ticket = await self._submit_one(sender)
        try:
            await ticket.written()
        finally:
            ticket.cancel()

    async def _submit_large(self, sender):
        sender.padding = _LARGE
        await self._submit_one(sender)
        await trio.sleep(0.05)

    async def _send(self, sender):
        number, body = sender.next()
        timeout = sender.random.choice(_TIMEOUTS)
        with self.claiming(number, Outcome.UNKNOWN):
            ticket = await self.client.send(
                self.broker.watched, body, receipt=True, timeout=timeout
            )
        self.ledger.follow(number, ticket)

    async def _request(self, chooser):
        body = b"%d" % chooser.getrandbits(64)
        reply = await self.client.request(self.broker.service, body, timeout=0.3)
        self.check_reply(body, reply.data)
