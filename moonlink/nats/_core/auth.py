"""The ways of logging in to NATS.

Errors here never quote a value, and none is raised while an exception that holds one is being
handled.
"""

import base64
import json
import os
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from ..._common.options import Provided, Secret, reveal
from ..._common.package import require_package
from ..._engine.tasks import off_loop
from ..._net.addresses import UrlLogin

# User JWTs and NKey seeds.


SEED = re.compile(r"S[A-Z2-7]{57}")
_JWT = re.compile(r"[\w=-]+\.[\w=-]+\.[\w=-]+", re.ASCII)
_END = re.compile(r"\s-{3,}\s*END ")
_SIGNATURE_BYTES = 64


class Credentials:
    """A user's JWT, and the means of proving that it is ours. Its repr shows neither.

    Args:
        jwt: The user's JWT.
        sign: A function, plain or async, from the server's nonce to the 64 bytes of its Ed25519
            signature. Left out, the JWT must be a bearer token.
    """

    __slots__ = ("_jwt", "_sign")

    def __init__(
        self, jwt: str, *, sign: Callable[[bytes], bytes | Awaitable[bytes]] | None = None
    ) -> None:
        if not isinstance(jwt, str) or not _JWT.fullmatch(jwt.strip()):
            raise ValueError(
                "jwt must be a str of three parts with dots between; "
                "for the text of a .creds file, use Credentials.parse"
            )
        if sign is not None and not callable(sign):
            raise ValueError(f"sign must be a function, not {type(sign).__name__}")
        self._jwt = jwt.strip()
        self._sign = sign

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        """Read the contents of a ``.creds`` file. Only a bearer JWT may come without a seed.

        A seed needs the ``nkeys`` extra.
        """
        if not isinstance(text, str | bytes):
            raise ValueError(f"text must be a str or bytes, not {type(text).__name__}")
        jwt, sign = _parse_creds("the text of the credentials", text)
        return cls(jwt, sign=sign)

    def __repr__(self) -> str:
        return f"<Credentials {'of a bearer' if self._sign is None else 'that sign'}>"

    async def _fields(self, nonce: str | None) -> dict[str, str]:
        return {"jwt": self._jwt, **await proof(self._sign, nonce)}


class UserKey:
    """The key pair of a user's seed. ``source`` says in errors where that came from."""

    def __init__(self, source: str, seed_text: str) -> None:
        require_nkeys(source)
        import nkeys  # type: ignore[import-untyped]

        seed_text = seed_text.removeprefix("\ufeff").strip()
        if not SEED.fullmatch(seed_text) or not seed_text.startswith("SU"):
            raise ValueError(
                f"{source} is not a user's seed, which is 58 characters starting with SU"
            )
        seed = seed_text.encode()
        intact = False
        with suppress(nkeys.NkeysError):
            # The package does not look at the checksum, but it writes one.
            kind, key = nkeys.decode_seed(seed)
            intact = nkeys.encode_seed(key, kind) == seed
        if not intact:
            raise ValueError(f"{source} fails its checksum, so a character in it is wrong")
        pair = nkeys.from_seed(seed)
        self.public: str = pair.public_key.decode()
        self.sign: Callable[[bytes], bytes] = pair.sign


async def proof(
    sign: Callable[[bytes], bytes | Awaitable[bytes]] | None, nonce: str | None
) -> dict[str, str]:
    """Return the field of CONNECT that shows that we hold the key.

    A server that sent no nonce takes no keys. It gets no signature, and decides for itself.
    """
    if sign is None or not nonce:
        return {}
    signature: object = await reveal(partial(sign, nonce.encode(errors="replace")))
    if not isinstance(signature, bytes | bytearray) or len(signature) != _SIGNATURE_BYTES:
        raise ValueError(
            f"sign must return the {_SIGNATURE_BYTES} bytes of an Ed25519 signature, not encoded"
        )
    return {"sig": base64.urlsafe_b64encode(signature).rstrip(b"=").decode()}


def _parse_creds(source: str, contents: str | bytes) -> tuple[str, Callable[[bytes], bytes] | None]:
    """Return the JWT, and what signs with the seed."""
    text = contents if isinstance(contents, str) else contents.decode("utf-8-sig", "replace")
    jwt, seed = _block("NATS USER JWT", text), _block("USER NKEY SEED", text)
    if not jwt or not (seed or _is_bearer(jwt)):
        title = "USER NKEY SEED" if jwt else "NATS USER JWT"
        raise ValueError(f"{source} has no {title} block; it must be a .creds file, in UTF-8")
    if not _JWT.fullmatch(jwt):
        raise ValueError(f"{source} has a NATS USER JWT block that holds no JWT")
    return (jwt, UserKey(f"the seed in {source}", seed).sign if seed else None)


def read_credentials(path: Path) -> Credentials:
    """Read a ``.creds`` file. This blocks."""
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise ValueError(f"credentials '{path}' cannot be read: {error.strerror}") from error
    jwt, sign = _parse_creds(f"credentials '{path}'", contents)
    return Credentials(jwt, sign=sign)


def require_nkeys(option: str) -> None:
    require_package("nkeys", "nkeys", option)


def _block(title: str, text: str) -> str:
    begin = re.search(rf"---\s*BEGIN {title}\s*-{{3,}}\s", text)
    if begin is None or (end := _END.search(text, begin.end())) is None:
        return ""
    return "".join(text[begin.end() : end.start()].split())  # Editors and mail wrap long lines.


def _is_bearer(jwt: str) -> bool:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        claims = json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))
        return claims["nats"]["bearer_token"] is True
    return False


# From the options of `connect` to the fields of CONNECT.


_FIELD_FOR = {"token": "auth_token", "user": "user", "password": "pass"}


class Login:
    """How a client logs in. Secrets are fetched only when a server is to get them."""

    def __init__(
        self,
        *,
        token: Secret | None,
        user: Secret | None,
        password: Secret | None,
        nkey_seed: Secret | None,
        credentials: Provided[Credentials | str | os.PathLike[str]] | None,
        is_in_url: bool,
    ) -> None:
        ways = {
            "a login in the address": is_in_url or None,
            "token": token,
            "user and password": password if user is None else user,
            "nkey_seed": nkey_seed,
            # An auth callout is sent a JWT together with a token or a password.
            "credentials": None if nkey_seed is None else credentials,
        }
        chosen = [name for name, value in ways.items() if value is not None]
        if len(chosen) > 1:
            raise ValueError(f"give only one way to log in, not {' as well as '.join(chosen)}")
        if (user is None) != (password is None):
            raise ValueError("password needs user" if user is None else "user needs password")
        if nkey_seed is not None:
            require_nkeys("nkey_seed")

        given = {"token": token, "user": user, "password": password, "nkey_seed": nkey_seed}
        self._secrets = {option: secret for option, secret in given.items() if secret is not None}
        self._credentials = credentials
        for option, secret in self._secrets.items():
            if not callable(secret):
                _require_text(option, secret)
        if isinstance(nkey_seed, str):
            UserKey("nkey_seed", nkey_seed)
        if not (
            credentials is None or callable(credentials) or isinstance(credentials, Credentials)
        ):
            require_nkeys("credentials")
            _require_path(credentials)

    async def fields(self, nonce: str | None, from_url: UrlLogin | None) -> dict[str, str]:
        """Return this connection's fields, asking the functions and reading the file anew."""
        values = {
            option: _require_text(option, await reveal(secret))
            for option, secret in self._secrets.items()
        }
        if from_url is not None:
            user, password = from_url.user, from_url.password
            values = {"token": user} if password is None else {"user": user, "password": password}
        if "nkey_seed" in values:
            key = UserKey("nkey_seed", values["nkey_seed"])
            return {"nkey": key.public, **await proof(key.sign, nonce)}
        fields = {_FIELD_FOR[option]: value for option, value in values.items()}
        if self._credentials is not None:
            credentials: object = await reveal(self._credentials)
            if not isinstance(credentials, Credentials):
                credentials = await off_loop(read_credentials, _require_path(credentials))
            fields |= await credentials._fields(nonce)
        return fields


def _require_text(option: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(
            f"{option} must be a str or a function that returns one, not {type(value).__name__}"
        )
    if not value and option != "password":
        raise ValueError(f"{option} is empty")
    return value


def _require_path(value: object) -> Path:
    wanted = "credentials must be Credentials or the path of a .creds file"
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{wanted}, not {type(value).__name__}")
    text = os.fspath(value)
    if not text:
        raise ValueError(f"{wanted}, and is empty")
    # Errors name the path, so it must not be the secret itself.
    if "-----" in text or text.startswith("eyJ") or SEED.search(text):
        raise ValueError(f"{wanted}, not its contents: see Credentials.parse")
    return Path(text)
