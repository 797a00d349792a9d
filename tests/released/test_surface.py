"""Every way of using the released commit is still there. Planted breaks show a loss is seen."""

import dataclasses
import enum
import hashlib
import re
import tomllib
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

import moonlink
import pytest_moonlink
from moonlink import nats, stomp
from tests.released import surface

FIXTURES = {"nats_peer", "stomp_peer", "nats_server", "nats_server_executable", "fault_proxy"}
MARKERS = {"@pytest.mark.nats_server"}
EXTRAS = {"nkeys", "websocket", "otel", "test"}
PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


def test_the_list_is_the_released_one():
    text = surface.API.read_bytes()
    # git rev-parse d0f4a44:tests/public_api.txt
    blob = hashlib.sha1(b"blob %d\0%b" % (len(text), text)).hexdigest()
    assert blob == "f7ed00fd6f0f4328151d0d0e45ecb0d90982efdd"


def test_nothing_released_has_gone():
    assert surface.breaks() == []


def function(source):
    scope = {"asynccontextmanager": asynccontextmanager}
    exec(source, scope)
    return scope["f"]


# It was released as: async def delete(self, key, *, revision=None)
@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("async def f(self, key, revision=1, *more, extra=None): ...", None),
        ("async def f(self, key): ...", "revision is no longer a keyword"),
        ("async def f(self, name, *, revision=None): ...", "key is no longer a keyword"),
        ("async def f(self, key, /, *, revision=None): ...", "key is no longer a keyword"),
        ("async def f(self, *, key, revision=None): ...", "key is no longer in position 1"),
        ("async def f(self, revision=None, key=None): ...", "key is no longer in position 1"),
        ("async def f(self, key, *, revision): ...", "revision is now required"),
        ("async def f(self, key, *, why, revision=None): ...", "why is now required"),
        ("def f(self, key, *, revision=None): ...", "no longer used by await"),
        (
            "@asynccontextmanager\nasync def f(self, key, *, revision=None): yield",
            "no longer used by await",
        ),
    ],
)
def test_a_changed_call_is_found(monkeypatch, source, complaint):
    monkeypatch.setattr(nats.KeyValue, "delete", function(source))
    found = surface.breaks()
    assert f"moonlink.nats.KeyValue.delete: {complaint}" in found if complaint else found == []


GONE = object()
KEYWORDS_ONLY = dataclasses.make_dataclass("LameDuck", ["server"], frozen=True, kw_only=True)


@pytest.mark.parametrize(
    ("owner", "name", "value", "complaint"),
    [
        (nats, "KeyValue", GONE, "nats.KeyValue: gone"),
        (stomp, "__all__", [], "stomp.connect: not exported"),
        (nats.KeyValue, "purge", GONE, "nats.KeyValue.purge: gone"),
        (stomp.Message, "destination", GONE, "stomp.Message.destination: gone"),
        (stomp.Message, "headers", lambda self: None, "stomp.Message.headers: gone"),
        (stomp, "Message", type("Message", (), {}), "stomp.Message.body: gone"),
        (nats.KeyValue, "keys", function("async def f(self): ..."), "nats.KeyValue.keys: *patt"),
        (nats, "connect", function("async def f(): ..."), "nats.connect: no longer used by async"),
        (moonlink, "Timeout", moonlink.BrokerError, "Timeout: no longer a "),
        (moonlink, "State", enum.Enum("State", "CLOSED"), "State.CONNECTED: gone"),
        (moonlink, "LameDuck", KEYWORDS_ONLY, "LameDuck: server is no longer in position 0"),
        (moonlink, "LameDuck", type("LameDuck", (), {}), "LameDuck: no longer a dataclass"),
        (moonlink, "Payload", bytes, "Payload: no longer bytes | bytearray"),
    ],
)
def test_another_break_is_found(monkeypatch, owner, name, value, complaint):
    if value is GONE:
        monkeypatch.delattr(owner, name)
    else:
        monkeypatch.setattr(owner, name, value)
    assert any(each.startswith(f"moonlink.{complaint}") for each in surface.breaks())


def test_the_plugin_has_its_fixtures_and_markers(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def missing():
        listed = "\n".join(
            pytester.runpytest_inprocess(option, plugins=[pytest_moonlink]).stdout.str()
            for option in ("--fixtures", "--markers")
        )
        return (FIXTURES | MARKERS) - set(re.findall(r"^[@\w.]+", listed, re.M))

    assert missing() == set()
    monkeypatch.delattr(pytest_moonlink, "fault_proxy")
    monkeypatch.delattr(pytest_moonlink, "pytest_configure")
    assert missing() == {"fault_proxy", "@pytest.mark.nats_server"}


def test_the_package_has_its_extras_and_its_plugin():
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    assert project["optional-dependencies"].keys() >= EXTRAS
    assert project["entry-points"]["pytest11"]["moonlink"] == "pytest_moonlink"
