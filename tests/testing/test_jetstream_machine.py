"""Random operations on the peer and on nats-server, with every answer compared.

Times are those of stored messages, or far away. test_jetstream_twins.py has the cases that wait.
"""

from contextlib import ExitStack

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from moonlink.testing._jetstream import gets
from moonlink.testing._jetstream.stream import Stream
from tests.testing.twins import Difference, both_brokers, open_twins

HOUR = 3600 * 10**9
LATER, EARLIER = "2200-01-01T00:00:00Z", "2001-01-01T00:00:00Z"
one_of = st.sampled_from
subjects = one_of(["s.a", "s.b", "s.c.d"])
several_subjects = st.lists(subjects, min_size=1, max_size=4)
patterns = one_of(["s.a", "s.b", "s.*", "s.>", "s.c.*"])
sequences = st.integers(0, 8)
names = one_of(["c", "d"])


def some(**fields):
    """Each field is there in about one case out of three."""
    rarely = {name: st.tuples(st.integers(0, 2), values) for name, values in fields.items()}
    return st.fixed_dictionaries(rarely).map(
        lambda drawn: {name: value for name, (lot, value) in drawn.items() if lot == 2}
    )


limits = some(
    max_msgs=st.integers(1, 6),
    max_bytes=one_of([100, 250, 600]),
    max_msgs_per_subject=st.integers(1, 3),
    max_msg_size=one_of([60, 1000]),
    discard=st.just("new"),
)
streams = st.fixed_dictionaries(
    {
        "retention": one_of(["limits", "interest", "workqueue"]),
        "storage": one_of(["file", "memory"]),
        "allow_rollup_hdrs": one_of([True, True, False]),
        "allow_msg_ttl": st.booleans(),
        "placement": one_of([None, {"cluster": "east", "tags": ["ssd"]}]),
    }
)
changeable = some(
    max_deliver=st.integers(1, 3),
    max_ack_pending=st.integers(1, 3),
    headers_only=st.just(True),
    max_batch=st.just(3),
)
filters = one_of([{}, {"filter_subjects": ["s.a", "s.c.*"]}]) | st.fixed_dictionaries(
    {"filter_subject": patterns}
)
starts = one_of(["all", "all", "all", "last", "new", "last_per_subject"]).map(
    lambda policy: {"deliver_policy": policy}
) | st.builds(dict, deliver_policy=st.just("by_start_sequence"), opt_start_seq=sequences)
ack_policies = one_of(["explicit", "explicit", "explicit", "all", "none"])
headers = st.lists(
    st.one_of(
        st.tuples(st.just("Nats-Msg-Id"), one_of("xyz")),
        st.tuples(st.just("Nats-Rollup"), one_of(["sub", "all", "what"])),
        st.tuples(st.just("Nats-Expected-Last-Sequence"), sequences),
        st.tuples(st.just("Nats-Expected-Last-Subject-Sequence"), sequences),
        st.tuples(st.just("Nats-Expected-Last-Subject-Sequence-Subject"), patterns),
        st.tuples(st.just("Nats-Expected-Last-Msg-Id"), one_of("xyz")),
        st.tuples(st.just("Nats-Expected-Stream"), one_of("ST")),
        st.tuples(st.just("Nats-TTL"), one_of(["1h", "3600", "never", "1ms", "soon"])),
    ),
    max_size=2,
).map(dict)
queries = some(seq=sequences, last_by_subj=patterns, next_by_subj=patterns)
verdicts = one_of(["+ACK", "-NAK", "-NAK", f'-NAK {{"delay":{HOUR}}}', "+TERM", "+WPI"])


class Machine(RuleBasedStateMachine):
    def __init__(self, brokers, patience):
        super().__init__()
        self.stack = ExitStack()
        self.twins = self.stack.enter_context(open_twins(brokers, patience))
        self.consumers = {}
        self.inboxes = []
        self.bound = set()
        self.deliveries = []
        self.unacknowledged = self.removed = self.restarts = 0

    def teardown(self):
        self.stack.close()

    @initialize(
        kind=streams, limits=limits, filters=filters, more=changeable, first=several_subjects
    )
    def create_stream(self, kind, limits, filters, more, first):
        self.config = {"name": "S", "subjects": ["s.>"], "allow_direct": True, **kind}
        self.twins.api("STREAM.CREATE.S", self.config | limits)
        self.put_consumer("c", {"ack_policy": "explicit", **filters, **more}, "create")
        self.publish_plainly(first)

    @rule(limits=limits, per_subject=st.booleans())
    def update_stream(self, limits, per_subject):
        config = self.config | limits | {"discard_new_per_subject": per_subject}
        self.twins.api("STREAM.UPDATE.S", config)
        self.note_evictions()

    def count_removed(self):
        state = self.twins.settle("STREAM.INFO.S", {"subjects_filter": ">"})["state"]
        return state["last_seq"] - state["messages"]

    def note_evictions(self):
        """The server writes off evicted deliveries in threads, whose order decides the floor."""
        if self.unacknowledged and self.count_removed() > self.removed:
            self.twins.ignored.add("ack_floor")

    @rule(subjects=several_subjects)
    def publish_plainly(self, subjects):
        for subject in subjects:
            self.publish(subject, {}, 5)

    @rule(subject=subjects, headers=headers, size=one_of([0, 5, 50]))
    def publish(self, subject, headers, size):
        if self.unacknowledged:
            headers.pop("Nats-Rollup", None)  # See purge.
        with self.twins.ignoring_counts():
            self.twins.ask(subject, "x" * size, headers)
            self.note_evictions()
            self.both_agree()

    @rule(request=some(filter=patterns, seq=sequences, keep=st.integers(1, 2)))
    def purge(self, request):
        # The server writes off a lone purged delivery in a thread that races the purge itself.
        if self.unacknowledged and request.keys() & {"filter", "keep"}:
            request.pop("seq", None)
            info = self.twins.api("STREAM.INFO.S", {"subjects_filter": request.get("filter", ">")})
            if sum(info["state"].get("subjects", {}).values()) - request.get("keep", 0) == 1:
                return
        self.twins.api("STREAM.PURGE.S", request or "")

    @rule(seq=st.integers(1, 8))
    def delete_message(self, seq):
        self.twins.api("STREAM.MSG.DELETE.S", {"seq": seq, "no_erase": True})

    @rule(
        query=queries,
        batch=st.integers(1, 3),
        several=st.lists(patterns, min_size=1, max_size=2),
    )
    def get(self, query, batch, several):
        self.twins.api("STREAM.MSG.GET.S", query)
        self.twins.api("DIRECT.GET.S", query)
        self.twins.api(f"DIRECT.GET.S.{several[0]}")
        self.twins.api("DIRECT.GET.S", query | {"batch": batch})
        self.twins.api("DIRECT.GET.S", {"multi_last": several, "up_to_seq": query.get("seq", 0)})

    def put_consumer(self, name, config, action):
        config = {"durable_name": name, "ack_wait": HOUR, **config}
        request = {"stream_name": "S", "config": config, "action": action}
        if "error" not in self.twins.api(f"CONSUMER.CREATE.S.{name}", request):
            self.consumers[name] = config

    @rule(name=names, start=starts, filters=filters, policy=ack_policies, more=changeable)
    def create_consumer(self, name, start, filters, policy, more):
        self.put_consumer(name, {"ack_policy": policy, **start, **filters, **more}, "create")

    @rule(name=names, start=starts, filters=filters, policy=ack_policies, more=changeable)
    def create_push_consumer(self, name, start, filters, policy, more):
        self.create_consumer(name, start, filters, policy, more | {"deliver_subject": f"to.{name}"})
        self.both_agree()
        if name not in self.bound:
            self.bind_or_unbind(name)

    @rule(name=names)
    def bind_or_unbind(self, name):
        inbox = f"to.{name}"
        if name in self.bound:
            self.twins.unsubscribe(inbox)
        else:
            self.twins.listen(inbox)
            if inbox not in self.inboxes:
                self.inboxes.append(inbox)
        self.bound ^= {name}

    @rule(name=names, seq=sequences, filters=filters)
    def start_at_a_time(self, name, seq, filters):
        date = self.twins.date_of(seq) or (EARLIER, LATER)[seq % 2]
        self.twins.api("STREAM.MSG.GET.S", {"start_time": date})
        self.twins.api("DIRECT.GET.S", {"start_time": date, "batch": 2})
        self.twins.api("DIRECT.GET.S", {"multi_last": ["s.>"], "up_to_time": date})
        start = {"deliver_policy": "by_start_time", "opt_start_time": date}
        self.create_consumer(name, start, filters, "explicit", {})

    @rule(name=names, until=one_of([LATER, EARLIER, None]))
    def pause(self, name, until):
        self.twins.api(f"CONSUMER.PAUSE.S.{name}", {"pause_until": until})

    @precondition(lambda self: self.config["storage"] == "file" and self.restarts < 2)
    @rule()
    def restart(self):
        self.restarts += 1  # Each takes as long as ten other steps.
        self.twins.restart()
        self.bound.clear()

    @rule(name=names, more=changeable)
    def update_consumer(self, name, more):
        self.put_consumer(name, self.consumers.get(name, {}) | more, "update")

    @rule(name=names)
    def delete_consumer(self, name):
        self.twins.api(f"CONSUMER.DELETE.S.{name}")
        self.consumers.pop(name, None)

    @precondition(lambda self: self.consumers)
    @rule(
        lot=st.integers(0, 1),
        batch=st.integers(1, 4),
        patience=one_of([{"no_wait": True}, {"expires": HOUR}]),
        more=some(max_bytes=one_of([20, 150, 1000])),
    )
    def pull(self, lot, batch, patience, more):
        name = sorted(self.consumers)[lot % len(self.consumers)]
        self.inboxes.append(inbox := self.twins.listen())
        request = {"batch": batch, **patience, **more}
        self.twins.send(f"$JS.API.CONSUMER.MSG.NEXT.S.{name}", inbox, request)

    @precondition(lambda self: self.deliveries)
    @rule(choices=st.lists(st.tuples(st.integers(1, 5), verdicts), min_size=1, max_size=3))
    def answer(self, choices):
        for age, verdict in choices:
            self.inboxes.append(inbox := self.twins.listen())  # Not every ack is confirmed.
            self.twins.send(self.deliveries[-age % len(self.deliveries)], inbox, verdict)
            self.both_agree()

    @invariant()
    def both_agree(self):
        received = [message for inbox in self.inboxes for message in self.twins.compare(inbox)]
        self.deliveries = [message["reply"] for message in received if message["reply"]]
        infos = [self.twins.settle(f"CONSUMER.INFO.S.{name}") for name in self.consumers]
        self.unacknowledged = sum(info["num_ack_pending"] for info in infos)
        self.removed = self.count_removed()


@pytest.fixture(scope="module")
def brokers():
    with both_brokers() as brokers:
        yield brokers


def run(brokers, patience, examples):
    # No shrinking: each failing run waits for the server, so it would take many minutes.
    chosen = settings(
        max_examples=examples,
        stateful_step_count=30,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(lambda: Machine(brokers, patience), settings=chosen)


def test_the_peer_answers_as_the_server_does(brokers):
    run(brokers, patience=10, examples=settings().max_examples // 2)


def purge_everything(patch):
    purge = Stream.purge
    patch.setattr(Stream, "purge", lambda self, pattern, **options: purge(self, "", **options))


def leave_out_the_end_of_a_batch(patch):
    get = gets.get_directly
    patch.setattr(gets, "get_directly", lambda *request: (each := get(*request))[:-1] or each)


@pytest.mark.parametrize("plant", [purge_everything, leave_out_the_end_of_a_batch])
def test_a_planted_difference_is_found(brokers, monkeypatch, plant):
    plant(monkeypatch)
    with pytest.raises(Difference, match="the peer said"):
        run(brokers, patience=0.5, examples=200)
