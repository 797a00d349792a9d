"""The manual says what becomes of each of nats-py's calls."""

import inspect
import re
from pathlib import Path

import pytest
from nats.js import JetStreamContext
from nats.js.kv import KeyValue
from nats.js.object_store import ObjectStore

MANUAL = Path(__file__).parents[2] / "docs" / "migrating.md"
CLASSES = {
    JetStreamContext: "js",
    JetStreamContext.PullSubscription: "sub",
    JetStreamContext.PushSubscription: "sub",
    KeyValue: "kv",
    KeyValue.KeyWatcher: "watcher",
    ObjectStore: "store",
    ObjectStore.ObjectWatcher: "watcher",
}


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_every_public_method_has_a_row(kind):
    table = MANUAL.read_text().partition("### JetStream and the stores")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))
    methods = inspect.getmembers(kind, inspect.isroutine)
    calls = {f"{CLASSES[kind]}.{name}" for name, _ in methods if not name.startswith("_")}
    assert calls
    assert calls - set(re.findall("`(.*?)`", first_cells)) == set()
