import json
import logging
import subprocess
import sys
import time
import traceback

import nkeys
import pytest
import trio

from moonlink import (
    AuthenticationFailed,
    ConnectFailed,
    Disconnected,
    LinkLost,
    LinkRestored,
    MessageTooLarge,
    Reconnect,
    State,
    nats,
)
from moonlink.nats._core.auth import Login
from tests.support import monitor, real_nats_server

from .minting import Key, Operator

EAGER = Reconnect(min_delay=0.001, max_delay=0.01, login_patience=0)
USER = Key()


def token_config(token):
    return f'authorization {{ token: "{token}" }}'


def user_config(user):
    return f"authorization {{ users: [{{ {user} }}] }}"


async def assert_works(nc):
    async with nc.subscribe("check") as sub:
        await nc.publish("check", b"\x00\r\n\xff")
        assert (await sub.receive()).data == b"\x00\r\n\xff"


async def assert_connects(*address, **options):
    async with nats.connect(*address, **options) as nc:
        await assert_works(nc)


async def next_event(events, kind):
    while not isinstance(event := await events.receive(), kind):
        pass
    return event


async def fields(nonce, **options):
    unset = dict.fromkeys(["token", "user", "password", "nkey_seed", "credentials", "is_in_url"])
    return await Login(**unset | options).fields(nonce, None)


def everything_said_by(error):
    """The text and repr of an error and of all that hangs on it, suppressed or not."""
    if error is None:
        return ""
    said = [*traceback.format_exception_only(error), repr(error)]
    return "".join([*said, *map(everything_said_by, {error.__cause__, error.__context__})])


@pytest.fixture
def operator(tmp_path):
    return Operator(tmp_path)


@pytest.mark.nats_server(config=token_config("s3cret"))
async def test_a_token(nats_server):
    await assert_connects(nats_server.url, token="s3cret")
    await assert_connects(nats_server.url.replace("//", "//s3cret@"))
    for wrong in ({"token": "guess"}, {}, {"nkey_seed": USER.seed}):
        with pytest.raises(AuthenticationFailed, match="Authorization Violation"):
            await assert_connects(nats_server.url, **wrong)


@pytest.mark.nats_server(config=user_config(r'user: "m\"e", password: "a\"\\\r\nPING\r\né,@"'))
async def test_a_password_may_hold_anything(nats_server):
    await assert_connects(nats_server.url, user='m"e', password='a"\\\r\nPING\r\né,@')
    login = "m%22e:a%22%5C%0D%0APING%0D%0A%C3%A9%2C%40"
    await assert_connects(nats_server.url.replace("nats://", f" NATS://{login}@") + "/\n")
    with pytest.raises(AuthenticationFailed):
        await assert_connects(nats_server.url, user='m"e', password='a"\\')


@pytest.mark.nats_server(config=user_config(f"nkey: {USER.public}"))
async def test_an_nkey(nats_server):
    await assert_connects(nats_server.url, nkey_seed=USER.seed)
    await assert_connects(nats_server.url, nkey_seed=lambda: f"\ufeff{USER.seed}\r\n")
    with pytest.raises(AuthenticationFailed):
        await assert_connects(nats_server.url, nkey_seed=Key().seed)


async def test_an_open_server_takes_a_login_that_it_does_not_need(nats_server, operator):
    await assert_connects(nats_server.url, token="unneeded")
    await assert_connects(nats_server.url, nkey_seed=USER.seed)
    await assert_connects(nats_server.url, credentials=operator.write_creds())


@pytest.mark.parametrize("flavour", ["plain", "async"])
async def test_a_function_is_asked_again_at_each_connect(flavour):
    tokens = ["first", "second"]

    async def fetch():
        await trio.lowlevel.checkpoint()
        return tokens.pop(0)

    token = fetch if flavour == "async" else lambda: tokens.pop(0)
    async with (
        real_nats_server(config=token_config("first")) as server,
        nats.connect(server.url, token=token, reconnect=EAGER) as nc,
        nc.events() as events,
    ):
        await server.reload(token_config("second"))
        await next_event(events, LinkRestored)
        await assert_works(nc)
    assert tokens == []


async def test_what_a_function_raises_at_the_first_connect_reaches_the_caller(nats_server):
    with pytest.raises(KeyError, match="NATS_TOKEN"):
        await assert_connects(nats_server.url, token=lambda: {}["NATS_TOKEN"])


@pytest.mark.nats_server(config=token_config("old"))
async def test_only_refusals_in_a_row_count(nats_server):
    answers = ["old", "old", OSError("the vault is down"), "old", "new"]

    def token():
        answer = answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async with (
        nats.connect(nats_server.url, token=token, reconnect=EAGER) as nc,
        nc.events() as events,
    ):
        await nats_server.reload(token_config("new"))
        await next_event(events, LinkRestored)
        await assert_works(nc)
    assert answers == []


@pytest.mark.nats_server(config=token_config("old"))
async def test_two_refusals_running_by_every_server_end_the_client(nats_server):
    asked = []

    def token():
        asked.append("old")
        return "old"

    async def run(urls):
        async with nats.connect(urls, token=token, reconnect=EAGER) as nc:
            await nats_server.reload(token_config("new"))
            await nc.wait_state(State.CLOSED)

    async with real_nats_server(config=token_config("new")) as other:
        with pytest.raises(AuthenticationFailed, match="Authorization Violation"):
            await run([nats_server.url, other.url])
    assert len(asked) == 1 + 2 * 2


@pytest.mark.nats_server(config=token_config("other"))
async def test_a_refusal_by_one_server_leads_to_the_next(nats_server):
    async with real_nats_server(config=token_config("mine")) as willing:
        await assert_connects([nats_server.url, willing.url], token="mine")


@pytest.mark.nats_server(config=token_config("right"))
async def test_retrying_the_first_connect_also_stops_at_refusals(nats_server):
    with pytest.raises(AuthenticationFailed):
        await assert_connects(nats_server.url, token="wrong", reconnect=Reconnect(initial=True))


@pytest.mark.nats_server(config='authorization { token: "t", timeout: 0.05 }')
async def test_an_authentication_timeout_is_not_a_refusal(nats_server):
    async def slow_token():
        while "uthentication" not in str(await monitor(nats_server, "/connz?state=closed")):
            await trio.sleep(0.01)
        return "t"

    with pytest.raises(ConnectFailed, match="Authentication Timeout") as caught:
        await assert_connects(nats_server.url, token=slow_token)
    assert not isinstance(caught.value, AuthenticationFailed)


async def test_a_creds_file(operator):
    async with real_nats_server(config=operator.config()) as server:
        creds = operator.write_creds()
        for given in (creds, str(creds), lambda: creds):
            await assert_connects(server.url, credentials=given)
        for wrong in ({"account": Key(nkeys.PREFIX_BYTE_ACCOUNT)}, {"expires": 1}):
            with pytest.raises(AuthenticationFailed, match="Authorization Violation"):
                await assert_connects(server.url, credentials=operator.write_creds(**wrong))


async def test_a_jwts_own_payload_limit_holds_from_the_first_call(operator):
    async with (
        real_nats_server(config=operator.config()) as server,
        nats.connect(server.url, credentials=operator.write_creds(payload=100)) as nc,
    ):
        with pytest.raises(MessageTooLarge, match="100"):
            nc.publish_nowait("a", bytes(101))
        await assert_works(nc)


async def test_a_full_account_is_not_a_refusal(operator):
    creds = operator.write_creds()
    async with (
        real_nats_server(config=operator.config(limits={"conn": 1})) as server,
        nats.connect(server.url, credentials=creds),
    ):
        with pytest.raises(ConnectFailed, match="maximum account active connections") as caught:
            await assert_connects(server.url, credentials=creds)
    assert not isinstance(caught.value, AuthenticationFailed)


async def test_an_expiring_jwt_is_renewed_from_the_file(operator):
    async with real_nats_server(config=operator.config()) as server:
        creds = operator.write_creds(expires=int(time.time()) + 3)
        async with (
            nats.connect(server.url, credentials=creds, reconnect=EAGER) as nc,
            nc.events() as events,
            nc.subscribe("kept") as sub,
        ):
            operator.write_creds(name="renewed").replace(creds)
            lost = await next_event(events, LinkLost)
            assert "User Authentication Expired" in str(lost.cause)
            await nc.publish("kept", b"still here")
            assert (await sub.receive()).data == b"still here"


async def update_account(server, operator, **details):
    admin = operator.write_creds(name="admin", account=operator.system)
    async with nats.connect(server.url, credentials=admin) as nc:
        subject = f"$SYS.REQ.ACCOUNT.{operator.account.public}.CLAIMS.UPDATE"
        reply = await nc.request(subject, operator.account_jwt(**details).encode())
    assert "error" not in json.loads(reply.data)


async def test_a_revoked_user_is_told_and_locked_out(operator):
    async def run(server):
        creds = operator.write_creds(USER)
        async with nats.connect(server.url, credentials=creds, reconnect=EAGER) as nc:
            await update_account(server, operator, revocations={USER.public: int(time.time())})
            await nc.wait_state(State.CLOSED)

    async with real_nats_server(config=operator.config()) as server:
        with pytest.raises(AuthenticationFailed, match=r"Revoked.*Authorization Violation"):
            await run(server)


async def test_an_expired_account_is_named_as_the_cause(operator):
    async def run(server):
        creds = operator.write_creds()
        async with nats.connect(server.url, credentials=creds, reconnect=None) as nc:
            await update_account(server, operator, expires=int(time.time()) + 2)
            await nc.wait_state(State.CLOSED)

    async with real_nats_server(config=operator.config()) as server:
        with pytest.raises(Disconnected, match="Account Authentication Expired"):
            await run(server)


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda text: text, id="as made"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="crlf"),
        pytest.param(lambda text: "\ufeff" + text, id="bom"),
        pytest.param(lambda text: text.rstrip("*\n"), id="no final newline"),
        pytest.param(lambda text: text.replace("\n", " \n\n  "), id="padded"),
        pytest.param(lambda text: text.replace(".", "\n."), id="wrapped"),
        pytest.param(lambda text: text.replace("\n", " "), id="one line"),
    ],
)
async def test_creds_work_as_people_save_them(operator, save):
    creds = operator.write_creds(USER)
    text = creds.read_text()
    creds.write_bytes(save(text).encode())
    expected = {"jwt": text.splitlines()[1], "sig": USER.sign("nonce")}
    assert await fields("nonce", credentials=creds) == expected


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text.encode("utf-16"), "no NATS USER JWT block.*UTF-8"),
        (lambda text: USER.seed.encode(), "no NATS USER JWT block"),
        (lambda text: text[: text.index("*")].encode(), "no USER NKEY SEED block"),
        (lambda text: text.replace(USER.seed, USER.seed[:-1]).encode(), "is not a user's seed"),
    ],
)
async def test_a_bad_creds_file_names_the_cause_and_no_secret(operator, spoil, cause):
    creds = operator.write_creds(USER)
    creds.write_bytes(spoil(creds.read_text()))
    with pytest.raises(ValueError, match=rf"user\.creds.*{cause}") as caught:
        await fields("nonce", credentials=creds)
    assert USER.seed[10:20] not in everything_said_by(caught.value)


async def test_a_missing_creds_file_is_the_callers_mistake(nats_server, tmp_path):
    with pytest.raises(ValueError, match=r"absent\.creds' cannot be read: No such file"):
        await assert_connects(nats_server.url, credentials=tmp_path / "absent.creds")


MISTYPED_SEED = USER.seed[:30] + ("B" if USER.seed[30] == "A" else "A") + USER.seed[31:]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"token": "hunter", "user": "me", "password": "hunter"}, "token as well as user"),
        ({"token": "hunter", "password": "hunter"}, "only one way"),
        ({"nkey_seed": USER.seed, "credentials": "a"}, "nkey_seed as well as credentials"),
        ({"servers": "nats://hunter@127.0.0.1", "token": "hunter"}, "login in the address"),
        ({"user": "me"}, "user needs password"),
        ({"password": "hunter"}, "password needs user"),
        ({"token": ""}, "token is empty"),
        ({"token": b"hunter"}, "token must be a str .* not bytes"),
        ({"nkey_seed": "hunter"}, "not a user's seed"),
        ({"nkey_seed": USER.public}, "not a user's seed"),
        ({"nkey_seed": Key(nkeys.PREFIX_BYTE_ACCOUNT).seed}, "not a user's seed"),
        ({"nkey_seed": MISTYPED_SEED}, "fails its checksum"),
        ({"credentials": "-----BEGIN NATS USER JWT-----\nhunter"}, "not its contents"),
        ({"credentials": USER.seed}, "not its contents"),
        ({"credentials": b"hunter"}, "path of a .creds file, not bytes"),
        ({"credentials": ""}, "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
async def test_a_bad_login_is_refused_before_dialling(options, cause):
    async def dial(host, port):
        pytest.fail("dialled")

    with pytest.raises(ValueError, match=cause) as caught:
        await assert_connects(dial=dial, **options)
    said = everything_said_by(caught.value)
    assert "hunter" not in said
    assert USER.seed[10:20] not in said


async def test_a_function_must_return_text():
    with pytest.raises(ValueError, match=r"password must be a str .* not NoneType"):
        await fields(None, user="me", password=lambda: None)


@pytest.mark.parametrize("option", ["nkey_seed", "credentials"])
def test_a_missing_extra_says_what_to_install(option, monkeypatch):
    monkeypatch.setitem(sys.modules, "nkeys", None)
    with pytest.raises(ImportError, match=rf"{option} .* pip install nkeys"):
        nats.connect(**{option: "anything"})


def test_no_extra_is_imported_until_it_is_used():
    program = """if True:
        import sys
        from moonlink import nats, stomp
        nats.connect("tls://127.0.0.1", token="t")
        print(sorted({"nkeys", "nacl", "wsproto"} & sys.modules.keys()))
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.nats_server(config=user_config("user: me, password: hunter2"))
async def test_a_secret_shows_nowhere(nats_server, caplog):
    caplog.set_level(logging.DEBUG, "moonlink")
    url = nats_server.url.replace("//", "//me:hunter2@")
    shown = []

    async def run():
        async with nats.connect(url, reconnect=EAGER) as nc, nc.events() as events:
            shown.extend([nc, nc.servers, nc.statistics()])
            await nats_server.reload(user_config("user: me, password: changed"))
            shown.extend([event async for event in events])

    with pytest.raises(AuthenticationFailed) as caught:
        await run()
    assert "gave up reconnecting" in caplog.text
    assert "LinkLost" in repr(shown)
    assert "hunter2" not in caplog.text + repr(shown) + everything_said_by(caught.value)
