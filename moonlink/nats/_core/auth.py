"""The ways of logging in to NATS, as fields of CONNECT.

Errors here never quote a value, and none is raised while an exception that holds one is being
handled.
"""

import base64
import os
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from ..._common.secrets import Provided, Secret, reveal
from ..._net.addresses import UrlLogin
from ..._net.disk import off_loop

_SEED = re.compile(r"S[A-Z2-7]{57}")


class Login:
    """One way of logging in, or none. Secrets are fetched only when a server is to get them."""

    def __init__(
        self,
        *,
        token: Secret | None,
        user: Secret | None,
        password: Secret | None,
        nkey_seed: Secret | None,
        credentials: Provided[str | os.PathLike[str]] | None,
        from_url: UrlLogin | None,
    ) -> None:
        ways = {
            "a login in the address": from_url,
            "token": token,
            "user and password": password if user is None else user,
            "nkey_seed": nkey_seed,
            "credentials": credentials,
        }
        chosen = [name for name, value in ways.items() if value is not None]
        if len(chosen) > 1:
            raise ValueError(f"give only one way to log in, not {' as well as '.join(chosen)}")
        if (user is None) != (password is None):
            raise ValueError("password needs user" if user is None else "user needs password")
        if from_url is not None and from_url.password is None:
            token = from_url.user
        elif from_url is not None:
            user, password = from_url.user, from_url.password
        if nkey_seed is not None or credentials is not None:
            _require_nkeys(chosen[0])

        given = {"token": token, "user": user, "password": password, "nkey_seed": nkey_seed}
        self._secrets = {option: secret for option, secret in given.items() if secret is not None}
        self._credentials = credentials
        for option, secret in self._secrets.items():
            if not callable(secret):
                _require_text(option, secret)
        if isinstance(nkey_seed, str):
            _sign("nkey_seed", nkey_seed, None)
        if credentials is not None and not callable(credentials):
            _require_path(credentials)

    async def fields(self, nonce: str | None) -> dict[str, str]:
        """Return this connection's fields, asking the functions and reading the file anew.

        A server that sent no nonce takes no keys. It gets no signature, and decides for itself.
        """
        if self._credentials is not None:
            path = _require_path(await reveal(self._credentials))
            jwt, seed = await off_loop(_read_creds, path)
            _, signature = _sign(f"the seed in credentials '{path}'", seed, nonce)
            return {"jwt": jwt, **signature}

        values = {
            option: _require_text(option, await reveal(secret))
            for option, secret in self._secrets.items()
        }
        if "nkey_seed" in values:
            public_key, signature = _sign("nkey_seed", values["nkey_seed"], nonce)
            return {"nkey": public_key, **signature}
        if "token" in values:
            return {"auth_token": values["token"]}
        if "user" in values:
            return {"user": values["user"], "pass": values["password"]}
        return {}


def _require_nkeys(option: str) -> None:
    try:
        import_module("nkeys")
    except ImportError as error:
        raise ImportError(
            f"{option} needs the nkeys package: pip install 'moonlink[nkeys]'", name="nkeys"
        ) from error


def _require_text(option: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(
            f"{option} must be a str or a function that returns one, not {type(value).__name__}"
        )
    if not value and option != "password":
        raise ValueError(f"{option} is empty")
    return value


def _require_path(value: object) -> Path:
    wanted = "credentials must be the path of a .creds file"
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{wanted}, not {type(value).__name__}")
    text = os.fspath(value)
    if not text:
        raise ValueError(f"{wanted}, and is empty")
    # Errors name the path, so it must not be the secret itself.
    if "-----" in text or text.startswith("eyJ") or _SEED.search(text):
        raise ValueError(f"{wanted}, not its contents")
    return Path(text)


def _read_creds(path: Path) -> tuple[str, str]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise ValueError(f"credentials '{path}' cannot be read: {error.strerror}") from error

    def block(title: str) -> str:
        found = re.search(rf"---\s*BEGIN {title}\s*-{{3,}}\s(.*?)\s-{{3,}}\s*END ", text, re.S)
        if found is None or not found[1].strip():
            raise ValueError(
                f"credentials '{path}' has no {title} block; it must be a .creds file, in UTF-8"
            )
        return "".join(found[1].split())  # Editors and mail wrap the long lines.

    return block("NATS USER JWT"), block("USER NKEY SEED")


def _sign(source: str, seed_text: str, nonce: str | None) -> tuple[str, dict[str, str]]:
    """Return the seed's public key, and the field that proves we hold the seed."""
    import nkeys  # type: ignore[import-untyped]

    seed_text = seed_text.removeprefix("\ufeff").strip()
    if not _SEED.fullmatch(seed_text) or not seed_text.startswith("SU"):
        raise ValueError(f"{source} is not a user's seed, which is 58 characters starting with SU")
    seed = seed_text.encode()
    intact = False
    with suppress(nkeys.NkeysError):
        # The package does not look at the checksum, but it writes one.
        kind, key = nkeys.decode_seed(seed)
        intact = nkeys.encode_seed(key, kind) == seed
    if not intact:
        raise ValueError(f"{source} fails its checksum, so a character in it is wrong")

    pair = nkeys.from_seed(seed)
    public_key = pair.public_key.decode()
    if not nonce:
        return public_key, {}
    signature = base64.urlsafe_b64encode(pair.sign(nonce.encode()))
    return public_key, {"sig": signature.rstrip(b"=").decode()}
