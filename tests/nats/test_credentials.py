"""Credentials that come from no file, and contexts that the ``nats`` command saved."""

import json
import sys

import nkeys
import pytest
import trio

from moonlink import AuthenticationFailed, nats
from tests.support import real_nats_server

from .minting import Key, Operator
from .scripted import scripted
from .test_auth import (
    assert_connects,
    assert_works,
    everything_said_by,
    fields,
    token_config,
    user_config,
)

USER = Key()
JWT = "eyJhunter.e30.c2ln"


def jwt_in(path):
    return path.read_text().splitlines()[1]


def sign(nonce):
    return nkeys.from_seed(USER.seed.encode()).sign(nonce)


async def sign_in_a_vault(nonce):
    await trio.lowlevel.checkpoint()
    return sign(nonce)


async def test_each_kind_of_credentials_logs_in(tmp_path):
    operator = Operator(tmp_path)
    path = operator.write_creds(USER)
    text, jwt = path.read_text(), jwt_in(path)
    bearer = operator.write_creds(name="bearer", bearer_token=True)
    async with real_nats_server(config=operator.config()) as server:
        for credentials in [
            nats.Credentials.parse(text),
            nats.Credentials.parse(text.replace("\n", "\r\n").encode("utf-8-sig")),
            nats.Credentials(jwt + "\n", sign=sign),
            nats.Credentials(jwt, sign=sign_in_a_vault),
            nats.Credentials(jwt_in(bearer)),
            nats.Credentials.parse(bearer.read_text().partition("***")[0]),
            lambda: nats.Credentials.parse(text),
        ]:
            await assert_connects(server.url, credentials=credentials)
            assert USER.seed not in repr(credentials)
            assert "eyJ" not in repr(credentials)
        with pytest.raises(AuthenticationFailed):
            await assert_connects(server.url, credentials=nats.Credentials(jwt))


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({"token": "t"}, {"auth_token": "t"}),
        ({"user": "u", "password": "p"}, {"user": "u", "pass": "p"}),
        ({"servers": "nats://u:p@scripted"}, {"user": "u", "pass": "p"}),
    ],
)
async def test_credentials_go_with_a_token_or_password(options, sent, monkeypatch, autojump_clock):
    monkeypatch.setitem(sys.modules, "nkeys", None)  # Only a seed needs it.
    credentials = nats.Credentials(JWT, sign=lambda nonce: bytes(64))
    async with scripted(credentials=credentials, info={"nonce": "n"}, **options) as (_, server):
        assert server.connect.items() >= {"jwt": JWT, "sig": "A" * 86, **sent}.items()


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda text: nats.Credentials(text), "use Credentials.parse"),
        (lambda text: nats.Credentials(USER.seed), "three parts"),
        (lambda text: nats.Credentials(JWT, sign=USER.seed), "sign must be a function"),
        (lambda text: nats.Credentials.parse(None), "not NoneType"),
        (lambda text: nats.Credentials.parse(USER.seed), "no NATS USER JWT block"),
        (lambda text: nats.Credentials.parse(text.encode("utf-16")), "in UTF-8"),
        (lambda text: nats.Credentials.parse(text.partition("***")[0]), "no USER NKEY SEED"),
        (lambda text: nats.Credentials.parse(text.replace(".", "")), "holds no JWT"),
        (lambda text: nats.Credentials.parse(text.replace("\nSU", "\nSA")), "not a user's seed"),
    ],
)
def test_bad_credentials_are_explained_and_not_quoted(mistake, cause, tmp_path):
    with pytest.raises(ValueError, match=cause) as caught:
        mistake(Operator(tmp_path).write_creds(USER).read_text())
    assert USER.seed[2:] not in everything_said_by(caught.value)


@pytest.mark.parametrize("signature", ["x" * 64, bytes(86), None])
async def test_a_signature_in_the_wrong_form(signature):
    with pytest.raises(ValueError, match="64 bytes"):
        await fields("nonce", credentials=nats.Credentials(JWT, sign=lambda nonce: signature))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / ".config"))
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".config/nats/context").mkdir(parents=True)
    return tmp_path / ".config/nats"


@pytest.fixture
def save(folder):
    """Saves and selects a context as Notepad would, with the empty fields of the command."""

    def save(name="prod", **settings):
        empty = dict.fromkeys(["token", "user", "creds", "nkey", "ca", "nsc", "socks_proxy"], "")
        rest = {"tls_first": False, "windows_ca_certs_match": None, "from_the_future": [1]}
        for path, text in [
            (f"context/{name}.json", json.dumps(empty | rest | settings, indent=2)),
            ("context.txt", f"{name}\n"),
        ]:
            (folder / path).write_text(text, encoding="utf-8-sig", newline="\r\n")

    return save


async def assert_context_works(*name, **overrides):
    async with nats.connect_context(*name, **overrides) as nc:
        await assert_works(nc)


async def no_dial(host, port):
    pytest.fail("it dialled")


async def test_the_selected_context_a_named_one_and_overrides(save, monkeypatch):
    async with real_nats_server(config=token_config("s3cret")) as server:
        save("old", url=server.url, user="me", password="stale")
        save("prod", url=server.url, token="s3cret", inbox_prefix="_MINE")
        async with nats.connect_context() as nc:
            assert nc.new_inbox().startswith("_MINE.")
        with pytest.raises(AuthenticationFailed):
            await assert_context_works("old")
        await assert_context_works("old", token="s3cret")
        monkeypatch.delenv("XDG_CONFIG_HOME")  # HOME is the test's own too.
        await assert_context_works(name="prod")


async def test_a_context_with_a_password_or_a_seed_file(save, tmp_path):
    (tmp_path / "me.nk").write_text(f"-----BEGIN USER NKEY SEED-----\n{USER.seed}\n")
    users = f"user: me, password: pw }}, {{ nkey: {USER.public}"
    async with real_nats_server(config=user_config(users)) as server:
        for login in [
            {"user": "me", "password": "pw", "nkey": "unused"},
            {"user": "me", "password": "pw", "token": "left over"},
            {"nkey": "~/me.nk", "token": "left over"},
            {"nkey": "$HOME/me.nk", "user_jwt": JWT},
        ]:
            save(url=server.url, **login)
            await assert_context_works()
        save(url=server.url.replace("//", "//me:stale@"), user="me", password="older")
        await assert_context_works(user="me", password="pw")
        await assert_context_works(servers=server.url.replace("//", "//me:pw@"))
        save(url=server.url, nkey="~/me.nk")
        (tmp_path / "me.nk").write_text("nothing")
        with pytest.raises(ValueError, match="holds no seed"):
            await assert_context_works()


async def test_a_context_with_a_jwt(save, tmp_path):
    operator = Operator(tmp_path)
    path = operator.write_creds(USER)
    async with real_nats_server(config=operator.config()) as server:
        for login in [
            {"creds": "~/user.creds", "nsc": "nsc://overridden/by/creds"},
            {"creds": f"file://{path}"},
            {"user_jwt": jwt_in(path), "user_seed": USER.seed},
            {"user_jwt": jwt_in(operator.write_creds(name="bearer", bearer_token=True))},
        ]:
            save(url=server.url, **login)
            await assert_context_works()
        save(url=server.url, creds="op://vault/item")
        await assert_context_works(credentials=path)


@pytest.mark.needs_nats(2, 10)
async def test_a_context_with_tls(save, certificates):
    config = certificates.nats_config("verify: true, handshake_first: true")
    cert, key = map(str, certificates.client)
    async with real_nats_server(config=config) as server:
        save(url=server.url, ca=str(certificates.ca_file), cert=cert, key=key, tls_first=True)
        await assert_context_works()


@pytest.mark.parametrize(
    ("settings", "given", "prefix"),
    [
        ({"jetstream_domain": "hub", "jetstream_api_prefix": "JS.A"}, {}, "$JS.hub.API"),
        ({"jetstream_api_prefix": "JS.A"}, {}, "JS.A"),
        ({"jetstream_api_prefix": "JS.A"}, {"domain": "leaf"}, "$JS.leaf.API"),
    ],
)
async def test_jetstream_is_where_the_context_says(settings, given, prefix, save, nats_peer):
    save(url=nats_peer.url, **settings)
    async with (
        nats.connect_context() as nc,
        nc.subscribe(">") as sub,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(nats.JetStream(nc, **given).account_info)
        assert (await sub.receive()).subject == f"{prefix}.INFO"
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"nsc": "nsc://hunter"}, "nsc is not supported; pass credentials="),
        ({"windows_cert_store": "hunter"}, "windows_cert_store is not supported"),
        ({"creds": "op://hunter"}, "creds must be a file's path, not op://"),
        ({"nkey": "data:;base64,hunter"}, "nkey must be a file's path, not data:"),
        ({"nkey": USER.seed}, "nkey must be a file's path, not its contents"),
        ({"token": "env://hunter"}, "token cannot be fetched from env://; pass token="),
        ({"key": "a.key"}, "key needs cert"),
        ({"user_seed": USER.seed}, "user_seed needs user_jwt"),
        ({"password": ["hunter"]}, "password must be a str, not list"),
        ({"tls_first": "yes"}, "tls_first must be a bool"),
    ],
)
async def test_a_setting_that_cannot_be_honoured_is_named(settings, cause, save):
    save(**settings)
    with pytest.raises(ValueError, match=cause) as caught:
        await assert_context_works(dial=no_dial)
    said = everything_said_by(caught.value)
    assert "hunter" not in said
    assert USER.seed not in said


async def test_a_proxy_needs_a_dial_in_its_place(save, nats_peer):
    save(url=nats_peer.url, socks_proxy="socks5://proxy")
    with pytest.raises(ValueError, match="socks_proxy is not supported; pass dial="):
        await assert_context_works()
    await assert_context_works(dial=nats_peer.dial)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        (None, b"{}", "no context is selected"),
        ("other", b"{}", "other.json' cannot be read"),
        ("../prod", b"{}", "not the name of a context"),
        ("prod", b'{"token": "hunter",', "not a JSON object: .* line 1"),
        ("prod", b"[]", "it is a list"),
        ("prod", b'{"token": "hunter\xff"}', "must be saved as UTF-8"),
    ],
)
async def test_a_context_that_cannot_be_read(name, contents, cause, folder):
    (folder / "context/prod.json").write_bytes(contents)
    with pytest.raises(ValueError, match=cause) as caught:
        await assert_context_works(name, dial=no_dial)
    assert "hunter" not in everything_said_by(caught.value)
