import json
import subprocess
import sys
from dataclasses import FrozenInstanceError
from datetime import UTC, datetime, timedelta, timezone

import pytest

from moonlink.nats import (
    ConsumerConfig,
    JetStream,
    Placement,
    StreamConfig,
    StreamSource,
    connect,
)
from moonlink.nats._jetstream.mapping import dump, ignored_fields, load, updated


@pytest.mark.parametrize(
    "name", ["", "a.b", "a b", "a*", ">", "a/b", "a\\b", "a\r\nPUB x 0", "a\0", "x" * 256, 7]
)
def test_names_are_checked(name):
    with pytest.raises(ValueError, match="stream name"):
        StreamConfig(name=name)
    with pytest.raises(ValueError, match="consumer name"):
        ConsumerConfig(durable_name=name)


@pytest.mark.parametrize(
    "fields",
    [
        {"subjects": "orders.>"},
        {"subjects": [1]},
        {"retention": "forever"},
        {"max_age": timedelta(1)},
        {"max_age": float("inf")},
        {"max_msgs": "3"},
        {"metadata": {"a": 1}},
        {"metadata": ["a"]},
        {"mirror": "OTHER"},
        {"sources": [{"name": "OTHER"}]},
    ],
)
def test_a_bad_field_is_named(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        StreamConfig(name="S", **fields)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"opt_start_time": datetime(2026, 1, 1)}, "time zone"),
        ({"name": "a", "durable_name": "b"}, "differ"),
        ({"filter_subject": "a", "filter_subjects": ["b"]}, "either"),
    ],
)
def test_bad_consumer_configs(fields, text):
    with pytest.raises(ValueError, match=text):
        ConsumerConfig(**fields)


@pytest.mark.parametrize(
    "options",
    [{"domain": "a.b"}, {"domain": "a", "api_prefix": "b"}, {"api_prefix": "a b"}, {"timeout": 0}],
)
async def test_bad_contexts(options, nats_peer):
    async with connect(dial=nats_peer.dial) as nc:
        with pytest.raises(ValueError, match=list(options)[-1]):
            JetStream(nc, **options)


def test_configs_are_frozen():
    with pytest.raises(FrozenInstanceError):
        StreamConfig(name="S").name = "T"


def test_only_what_was_set_is_sent_in_the_servers_units():
    noon = datetime(2026, 1, 1, 13, tzinfo=timezone(timedelta(hours=1)))
    config = ConsumerConfig(ack_wait=2, backoff=(0.5, 1), opt_start_time=noon, headers_only=False)
    assert json.loads(json.dumps(dump(config))) == {
        "ack_wait": 2_000_000_000,
        "backoff": [500_000_000, 1_000_000_000],
        "opt_start_time": "2026-01-01T12:00:00+00:00",
        "headers_only": False,
    }


def test_a_newer_servers_words_are_read():
    document = {
        "ack_policy": "novel",
        "novelty": 1,
        "pause_until": "2026-01-01T00:00:00.123456789Z",
    }
    config = load(document, ConsumerConfig)
    assert config.ack_policy == "novel"
    assert config.pause_until == datetime(2026, 1, 1, 0, 0, 0, 123456, UTC)


def test_an_update_keeps_unknown_fields_at_any_depth():
    old_source = {"name": "A", "novel": 1, "opt_start_time": "2026-01-01T00:00:00.123456789Z"}
    current = {
        "name": "S",
        "novel": 2,
        "description": "old",
        "max_msgs": 5,
        "placement": {"cluster": "x", "tags": ["t"], "novel": 3},
        "sources": [old_source],
    }
    sources = [StreamSource(name="B"), load(old_source, StreamSource)]
    changes = StreamConfig(name="S", placement=Placement(cluster="y"), sources=sources)
    assert updated(current, changes, ["description"]) == {
        "name": "S",
        "novel": 2,
        "max_msgs": 5,
        "placement": {"cluster": "y", "novel": 3},
        "sources": [{"name": "B"}, old_source],
    }


def test_only_meaningful_fields_count_as_ignored():
    sent = {"a": 1, "b": 0, "c": {"d": True}, "priority_policy": "none", "e": 1}
    assert ignored_fields(sent, {"e": 2}) == ["a", "c.d"]


def test_importing_the_client_does_not_import_cattrs():
    program = "import sys, moonlink.nats; sys.exit('cattrs' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
