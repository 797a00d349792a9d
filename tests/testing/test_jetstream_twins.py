"""Chosen cases on the peer and on nats-server: refusals, push consumers, and what takes time."""

import pytest

from tests.testing.twins import both_brokers, open_twins

MS = 10**6
SECOND = 10**9
HOUR = 3600 * SECOND
LATER, EARLIER = "2200-01-01T00:00:00.5+01:00", "2001-01-01T00:00:00Z"
PUSH = {"deliver_subject": "pushed"}


@pytest.fixture(scope="module")
def brokers():
    with both_brokers() as brokers:
        yield brokers


@pytest.fixture
def twins(brokers):
    with open_twins(brokers) as twins:
        yield twins


def stream(twins, action="CREATE", **fields):
    return twins.api(f"STREAM.{action}.S", {"name": "S", "subjects": ["s.>"], **fields})


def consumer(twins, path="CREATE.S.c", **fields):
    config = {"durable_name": "c", "ack_policy": "explicit", **fields}
    return twins.api(f"CONSUMER.{path}", {"stream_name": "S", "config": config})


def pull(twins, count, **request):
    """The first so many messages that a pull gets."""
    inbox = twins.listen()
    twins.send("$JS.API.CONSUMER.MSG.NEXT.S.c", inbox, request)
    return twins.compare(inbox, count)


def test_stream_configurations(twins):
    twins.api("STREAM.NAMES")
    twins.api("STREAM.CREATE.T", {"name": "T"})
    twins.api("STREAM.UPDATE.T", {"name": "S"})
    for fields in [
        {"name": "other"},
        {"sealed": True},
        *({"description": "é" * length} for length in (2048, 2049)),
        {"metadata": {"a": "x" * 2**17}},
        {"max_msg_size": 2**31 - 1},
        *({"num_replicas": count} for count in (-1, 1, 6)),
        *({"max_age": age} for age in (-1, MS, SECOND, HOUR)),
        *({"duplicate_window": window, "max_age": SECOND} for window in (-1, MS, HOUR)),
        *({"subject_delete_marker_ttl": ttl} for ttl in (-1, MS, SECOND)),
        *({"subjects": each} for each in (["a..b"], ["a", "a"], ["a.*", "a.b"], ["T"])),
        {"deny_purge": True, "allow_rollup_hdrs": True},
        {"discard_new_per_subject": True, "discard": "new"},
        {"first_seq": 100, "max_msgs": -5, "compression": "s2", "metadata": {"a": "b"}},
        *({"placement": each} for each in ({"cluster": "east", "tags": ["ssd"]}, {"tags": ["a"]})),
        {"placement": {"preferred": "n0"}},
        {"placement": {}, "mirror": None, "persist_mode": "default"},
    ]:
        stream(twins, **fields)
        stream(twins, **fields)
        stream(twins)
        twins.api("STREAM.DELETE.S")


def test_names_and_numbers_that_are_too_large(twins):
    stream(twins)
    name = "n" * 256
    assert "error" in twins.api(f"STREAM.CREATE.{name}", {"name": name})
    assert "error" in consumer(twins, f"CREATE.S.{name}", durable_name=name)
    twins.ignored.add("description")  # It is in the words of Go's JSON parser.
    for fields in {"max_msg_size": 2**31}, {"max_age": 2**63}, {"first_seq": 2**64}:
        assert "error" in stream(twins, "UPDATE", **fields)


def test_stream_updates_and_listings(twins):
    fixed = {"deny_delete": True, "deny_purge": True, "allow_msg_ttl": True}
    stream(twins, "UPDATE")
    stream(twins, **fixed)
    consumer(twins)
    for fields in [
        *({name: False} for name in fixed),
        {"storage": "memory"},
        {"retention": "workqueue"},
        {"consumer_limits": {"max_ack_pending": 5}},
        {"consumer_limits": {"inactive_threshold": HOUR}},
        {"sealed": True},
        {"sealed": False},
    ]:
        stream(twins, "UPDATE", **fixed | fields)
        twins.ask("s.a", "x")
        twins.api("STREAM.PURGE.S")
        twins.api("STREAM.MSG.DELETE.S", {"seq": 1})
    for path in ("STREAM.NAMES", "STREAM.LIST"):
        for request in ("", {"subject": "s.a"}, {"subject": "t"}, {"offset": 5}):
            twins.api(path, request)
    for path in ("CONSUMER.NAMES", "CONSUMER.LIST", "STREAM.INFO", "STREAM.PURGE"):
        twins.api(f"{path}.S")
        twins.api(f"{path}.T")


def test_consumer_configurations(twins):
    stream(twins, consumer_limits={"max_ack_pending": 10, "inactive_threshold": HOUR})
    policies = ("all", "new", "last_per_subject", "by_start_sequence", "by_start_time")
    starts = {}, {"opt_start_seq": 1}, {"opt_start_time": EARLIER}
    for fields in [
        *({"deliver_policy": each, **start} for each in policies for start in starts),
        {"deliver_policy": "by_start_time", **starts[1], **starts[2]},
        *({name: -2} for name in ("num_replicas", "ack_wait", "max_deliver", "max_batch")),
        *({"backoff": each, "max_deliver": 2} for each in ([-1], [HOUR] * 2, [HOUR] * 3)),
        *({"deliver_subject": each} for each in ("a.*", "a..b", "s.a")),
        *({"filter_subjects": each} for each in ([""], ["a..b"], ["s.*", "s.a"], ["t"])),
        *({"idle_heartbeat": MS, **mode} for mode in ({}, PUSH)),
        *({"flow_control": True, **mode} for mode in ({}, PUSH)),
        {"max_waiting": 1, **PUSH},
        {"ack_policy": "none", **PUSH},
        {"filter_subject": "s.a", "filter_subjects": ["s.b"]},
        {"num_replicas": 1},
        {"max_expires": 1},
        {"description": "x" * 4097},
        {"metadata": {"a": "x" * 2**17}},
        {"max_ack_pending": 11},
        {"inactive_threshold": 2 * HOUR},
        {"durable_name": "d"},
        {"durable_name": None, "mem_storage": True},
        {"pause_until": "2200-01-01T00:00:00Z"},
    ]:
        consumer(twins, **fields)
        twins.api("CONSUMER.DELETE.S.c")
    for path in ("CREATE.S", "CREATE.T.c", "CREATE.S.c.s.b", "DURABLE.CREATE.S.c"):
        consumer(twins, path, filter_subject="s.a")
    consumer(twins, "CREATE.S.c.s.a", filter_subjects=["s.a"])
    for fields in [PUSH, {"max_waiting": 1}, {"mem_storage": True}, {"filter_subject": "s.b"}]:
        consumer(twins, **fields)
    stream(twins, "UPDATE", max_consumers=1)
    consumer(twins, "CREATE.S.d", durable_name="d")


@pytest.mark.parametrize(
    ("limit", "most"), [(-1, 1000), pytest.param(1001, 1001, marks=pytest.mark.slow)]
)
def test_the_limit_on_consumers(twins, limit, most):
    stream(twins, storage="memory", max_consumers=limit)
    answers = [consumer(twins, f"CREATE.S.{n}", durable_name=str(n)) for n in range(most + 1)]
    assert ["error" in answer for answer in answers] == [False] * most + [True]
    assert "error" not in consumer(twins, "CREATE.S.0", durable_name="0", description="updated")


@pytest.mark.parametrize("read", [0, 1, 2])
def test_last_per_subject_after_a_restart(twins, read):
    stream(twins)
    for subject in "aabbcc":
        twins.ask(f"s.{subject}", subject)
    consumer(twins, deliver_policy="last_per_subject", filter_subject="s.*")
    for _ in range(read):
        twins.ask(pull(twins, 1, batch=1)[0]["reply"], "+ACK")
    twins.restart()
    twins.settle("CONSUMER.INFO.S.c")
    rest = ["abbcc", "bbcc", "cc"][read]
    assert "".join(each["body"] for each in pull(twins, len(rest), batch=9)) == rest


def test_the_first_update_after_a_restart_is_answered_with_the_old_settings(twins):
    stream(twins)
    consumer(twins, description="old")
    twins.restart()
    answers = [consumer(twins, description="new") for _ in range(2)]
    assert [answer["config"]["description"] for answer in answers] == ["old", "new"]


def test_a_restart_forgets_what_is_in_memory_and_a_start_beyond_the_end(twins):
    stream(twins)
    twins.api("STREAM.CREATE.T", {"name": "T", "storage": "memory"})
    consumer(twins, deliver_policy="by_start_sequence", opt_start_seq=7)
    consumer(twins, "CREATE.S.d", durable_name="d", mem_storage=True)
    twins.ask("s.a", "x")
    twins.restart()
    assert "error" in twins.api("STREAM.INFO.T")
    assert twins.api("CONSUMER.NAMES.S")["consumers"] == ["c"]
    assert twins.settle("CONSUMER.INFO.S.c")["delivered"]["stream_seq"] == 1


def test_a_consumer_that_becomes_durable(twins):
    stream(twins)
    consumer(twins, durable_name=None, name="c", inactive_threshold=HOUR)
    assert ["inactive_threshold" in consumer(twins)["config"] for _ in range(2)] == [True, False]


def test_pulls_that_are_refused(twins):
    stream(twins)
    consumer(twins, max_batch=5, max_bytes=500, max_expires=90 * SECOND, max_waiting=1)
    pull(twins, 1, batch=6)
    pull(twins, 1, batch=1, max_bytes=501)
    pull(twins, 1, batch=1, expires=HOUR)
    pull(twins, 1, batch=1, expires=SECOND, idle_heartbeat=SECOND)
    twins.send("$JS.API.CONSUMER.MSG.NEXT.S.c", waiting := twins.listen(), "1")
    pull(twins, 0, batch=1, expires=60 * SECOND, idle_heartbeat=30 * SECOND)
    pull(twins, 1, batch=1)
    twins.api("CONSUMER.DELETE.S.c")
    assert "Consumer Deleted" in twins.compare(waiting)[0]["headers"]
    pull(twins, 1, batch=1)


def test_gets_by_time(twins):
    stream(twins, allow_direct=True)
    for subject in ("s.a", "s.b", "s.a"):
        twins.ask(subject, "x", {"Mine": "1"})
    for time in (EARLIER, LATER):
        twins.api("STREAM.MSG.GET.S", {"start_time": time})
        twins.api("DIRECT.GET.S", {"start_time": time, "batch": 5, "max_bytes": 30})
        twins.api("DIRECT.GET.S", {"multi_last": ["s.*"], "up_to_time": time})
    twins.api("DIRECT.GET.S", "{")
    twins.api("DIRECT.GET.S.s.a", {"seq": 1})
    twins.api("DIRECT.GET.T")


def test_a_start_time_with_two_filters_can_pass_over_a_message(twins):
    stream(twins)
    for number, subject in enumerate("aabb", 1):
        twins.ask(f"s.{subject}", str(number))
    start = {"deliver_policy": "by_start_time", "opt_start_time": twins.date_of(2)}
    consumer(twins, filter_subjects=["s.a", "s.b"], **start)
    assert pull(twins, 1, batch=1)[0]["body"] == "3"


def test_a_push_consumer(twins):
    stream(twins)
    twins.ask("s.a", "first")
    config = {"deliver_group": "g", "idle_heartbeat": 100 * MS, **PUSH}
    consumer(twins, **config)
    pull(twins, 1, batch=1)
    consumer(twins)
    first, heartbeat = twins.compare(twins.listen("pushed", "g"), 2)
    assert "Idle Heartbeat" in heartbeat["headers"]
    twins.ask(first["reply"], "+ACK")
    consumer(twins, **config | {"deliver_subject": "elsewhere"})
    assert twins.settle("CONSUMER.INFO.S.c")["push_bound"]


def test_a_wildcard_does_not_bind_a_push_consumer(twins):
    stream(twins)
    twins.ask("s.a", "first")
    inbox = twins.listen("pushed.*")
    consumer(twins, deliver_subject="pushed.here")
    assert "push_bound" not in twins.settle("CONSUMER.INFO.S.c")
    assert twins.compare(inbox) == []


def test_a_pull_has_heartbeats_and_expires(twins):
    stream(twins)
    consumer(twins)
    assert "100 Idle" in pull(twins, 1, batch=1, expires=HOUR, idle_heartbeat=50 * MS)[0]["headers"]
    assert "408" in pull(twins, 1, batch=3, max_bytes=99, expires=50 * MS)[0]["headers"]


@pytest.mark.parametrize("attempts", [1, 3])
@pytest.mark.parametrize("waits", [{"ack_wait": 50 * MS}, {"backoff": [50 * MS]}])
def test_attempts_run_out(twins, waits, attempts):
    stream(twins, retention="workqueue")
    consumer(twins, max_deliver=attempts, **waits)
    twins.ask("s.a", "job")
    pull(twins, attempts, batch=9, expires=HOUR)
    twins.settle("CONSUMER.INFO.S.c", until=lambda info: not info["num_ack_pending"])
    assert twins.settle("STREAM.INFO.S")["state"]["messages"] == 1


@pytest.mark.parametrize("verdict", ["-NAK 50ms", '-NAK {"delay":50000000}', "-NAK {", "-NAK ?"])
def test_a_nak_with_a_delay(twins, verdict):
    stream(twins)
    consumer(twins, ack_wait=HOUR)
    twins.ask("s.a", "job")
    twins.ask(pull(twins, 1, batch=1)[0]["reply"], verdict)
    pull(twins, 1, batch=1)


def test_an_unused_consumer_goes(twins):
    stream(twins)
    consumer(twins, inactive_threshold=200 * MS, **PUSH)
    twins.settle("CONSUMER.INFO.S.c", until=lambda info: "error" in info)


def test_messages_expire_and_leave_markers(twins):
    stream(twins, max_age=SECOND, subject_delete_marker_ttl=90 * SECOND, allow_direct=True)
    consumer(twins, ack_policy="none", deliver_policy="by_start_sequence", opt_start_seq=3)
    twins.ask("s.kept", "x", {"Nats-TTL": "never"})
    twins.ask("s.a", "x", {"Nats-TTL": "1s", "Mine": "1"})
    assert "MaxAge" in pull(twins, 1, batch=1)[0]["headers"]
    assert twins.api("DIRECT.GET.S.s.kept") == "x"


def test_the_mark_of_a_purge_leaves_no_other(twins):
    stream(twins, subject_delete_marker_ttl=SECOND)
    twins.ask("s.a", "", {"KV-Operation": "PURGE", "Nats-TTL": "1s"})
    info = twins.settle("STREAM.INFO.S", until=lambda info: not info["state"]["messages"])
    assert info["state"]["last_seq"] == 1


def test_pausing(twins):
    stream(twins)
    twins.api("CONSUMER.PAUSE.S.c")
    consumer(twins)
    twins.ask("s.a", "job")
    twins.api("CONSUMER.PAUSE.S.c", {"pause_until": LATER})
    consumer(twins, description="an update leaves the pause")
    assert "404" in pull(twins, 1, batch=1, no_wait=True)[0]["headers"]
    twins.api("CONSUMER.PAUSE.S.c", {"pause_until": "0001-01-01T00:00:00Z"})
    assert pull(twins, 1, batch=1)[0]["body"] == "job"


def deliveries(twins, subjects):
    """Publish on each, and return the ack subjects."""
    for subject in subjects:
        twins.ask(f"s.{subject}", "x")
    twins.settle("CONSUMER.INFO.S.c")
    return [message["reply"] for message in pull(twins, len(subjects), batch=len(subjects))]


def test_one_ack_for_all_before_it(twins):
    stream(twins, retention="interest")
    consumer(twins, ack_policy="all")
    first, second, third, _ = deliveries(twins, "aaaa")
    twins.ask(third, "+WPI")
    for subject, verdict in (second, "+ACK"), (first, "+ACK"), ("$JS.ACK.S.c.1.9.9.1.0", "+ACK"):
        twins.send(subject, twins.listen(), verdict)
        twins.settle("CONSUMER.INFO.S.c")
    assert twins.settle("STREAM.INFO.S")["state"]["messages"] == 2


@pytest.mark.parametrize("storage", ["file", "memory"])
@pytest.mark.parametrize("own", ["", "s.*"])
def test_purges_of_what_is_delivered(twins, storage, own):
    stream(twins, storage=storage)
    consumer(twins, filter_subject=own)
    for subject in deliveries(twins, "aabbcc"):
        twins.ask(subject, "-NAK")
    pull(twins, 3, batch=3)
    for request in {"filter": "s.b"}, {"filter": "s.*", "keep": 2}, "":
        twins.api("STREAM.PURGE.S", request)
        twins.settle("CONSUMER.INFO.S.c")
    for subject in ("s.a", "s.b"):
        twins.ask(subject, "x")
    twins.settle("CONSUMER.INFO.S.c")
    twins.api("STREAM.PURGE.S", {"keep": 1})
    twins.settle("CONSUMER.INFO.S.c")


def test_an_evicted_delivery_is_written_off(twins):
    stream(twins, max_msgs=1)
    consumer(twins, deliver_policy="last", filter_subject="s.a")
    deliveries(twins, "a")
    twins.ask("s.a", "x")
    assert twins.settle("CONSUMER.INFO.S.c")["num_ack_pending"] == 0


def test_an_interest_stream_follows_its_consumers(twins):
    stream(twins, retention="interest")
    consumer(twins)
    for start in {}, {"deliver_policy": "by_start_sequence", "opt_start_seq": 8}:
        consumer(twins, "CREATE.S.d", durable_name="d", **start)
        twins.api("CONSUMER.DELETE.S.d")
        twins.settle("STREAM.INFO.S")
    for subject in ("s.a", "s.b"):
        twins.ask(subject, "x")
    twins.settle("CONSUMER.INFO.S.c")
    consumer(twins, filter_subject="s.b", inactive_threshold=HOUR)
    assert twins.settle("STREAM.INFO.S")["state"]["messages"] == 1
