"""The ways of logging in to NATS, as fields of CONNECT.

Errors here never quote a value, and none is raised while an exception that holds one is being
handled.
"""

import os
from pathlib import Path

from ..._common.secrets import Provided, Secret, reveal
from ..._net.addresses import UrlLogin
from ..._net.disk import off_loop
from .credentials import SEED, Credentials, UserKey, proof, read_credentials, require_nkeys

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
