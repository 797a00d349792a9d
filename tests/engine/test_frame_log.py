"""The moonlink.wire logger."""

import logging

import pytest

from moonlink import AuthenticationFailed, nats, stomp
from tests.stomp.scripted import Script


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.DEBUG, "moonlink.wire")
    return lambda: [r.getMessage().split(": ", 1)[1] for r in caplog.records if "wire" in r.name]


async def test_stomp_frames_are_shown_without_bodies_or_secrets(stomp_peer, lines):
    login = {"user": "hunter1", "password": "hunter2", "headers": {"x-gateway": "hunter3"}}
    async with (
        stomp.connect(stomp_peer.url, **login) as client,
        client.subscribe("/queue/a") as subscription,
    ):
        headers = {"Authorization": "hunter4", "note": "two\nlines"}
        await client.send("/queue/a", b"hunter5", headers=headers)
        await (await subscription.receive()).ack()
    commands = {line.split()[0] for line in lines()}
    assert commands >= {"CONNECT", "CONNECTED", "SUBSCRIBE", "SEND", "MESSAGE", "ACK", "RECEIPT"}
    assert sum(r"Authorization='<hidden>' note='two\nlines'" in line for line in lines()) == 2
    assert "hunter" not in "".join(lines())


async def test_an_error_that_quotes_the_login_is_hidden(lines):
    script = Script()
    refusal = {"message": "User name [hunter1] or password is invalid."}
    script.reactions["CONNECT"] = lambda _: script.line.say("ERROR", refusal)
    with pytest.raises(AuthenticationFailed):
        await script.connect(user="hunter1").__aenter__()
    assert lines()[-1] == "ERROR message='<hidden>'"


@pytest.mark.parametrize(
    "login", [{"user": "hunter1", "password": "hunter2"}, {"token": "hunter3"}]
)
async def test_nats_frames_are_shown_without_bodies_or_secrets(nats_server, lines, login):
    async with nats.connect(nats_server.url, **login) as nc, nc.subscribe("a") as subscription:
        await nc.publish("a", b"hunter4\r\nPUB b 0\r\n\r\n")
        await nc.publish("a", b"", headers={"X-Api-Key": "hunter5", "Note": "n"})
        await subscription.receive()
        await subscription.receive()
    commands = [line.split()[0] for line in lines()]
    assert set(commands) >= {"INFO", "CONNECT", "PING", "PONG", "SUB", "HPUB", "MSG", "HMSG"}
    assert commands.count("PUB") == 1
    assert sum("X-Api-Key='<hidden>' Note='n'" in line for line in lines()) == 2
    assert "hunter" not in "".join(lines())


async def test_it_parses_nothing_while_off_and_can_be_turned_on(stomp_peer, caplog, monkeypatch):
    async with stomp.connect(stomp_peer.url) as client:
        with monkeypatch.context() as patch:
            patch.setattr(stomp._core.frame_log, "Decoder", None)
            patch.setattr(stomp._core.frame_log, "log_frame", None)
            await client.send("/queue/a", b"", receipt=True)
        with caplog.at_level(logging.DEBUG, "moonlink.wire"):
            await client.send("/queue/b", b"", receipt=True)
    assert ["/queue/b" in record.getMessage() for record in caplog.records] == [True, False]
