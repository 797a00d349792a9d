"""Keys, JWTs and .creds files for test servers, in the formats that ``nsc`` writes."""

import base64
import json
import os
import time

import nkeys

NO_USER_LIMITS = {"subs": -1, "data": -1, "payload": -1}  # A limit left out means zero.
NO_ACCOUNT_LIMITS = {**NO_USER_LIMITS, "conn": -1, "leaf": -1, "imports": -1, "exports": -1}

CREDS = """\
-----BEGIN NATS USER JWT-----
{jwt}
------END NATS USER JWT------

************************* IMPORTANT *************************
NKEY Seed printed below can be used to sign and prove identity.
NKEYs are sensitive and should be treated as secrets.

-----BEGIN USER NKEY SEED-----
{seed}
------END USER NKEY SEED------

*************************************************************
"""


def _base64(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class Key:
    def __init__(self, kind=nkeys.PREFIX_BYTE_USER):
        self.seed = nkeys.encode_seed(os.urandom(32), kind).decode()
        self._pair = nkeys.from_seed(self.seed.encode())
        self.public = self._pair.public_key.decode()

    def sign(self, text):
        return _base64(self._pair.sign(text.encode()))

    def issue(self, subject, kind, *, expires=None, **details):
        claims = {
            "iat": int(time.time()),
            "iss": self.public,
            "sub": subject.public,
            "name": kind,
            "nats": {"type": kind, "version": 2, **details},
            **({"exp": expires} if expires else {}),
        }
        parts = [{"typ": "JWT", "alg": "ed25519-nkey"}, claims]
        signed = ".".join(_base64(json.dumps(part).encode()) for part in parts)
        return f"{signed}.{self.sign(signed)}"


class Operator:
    """An operator with a system account and one ordinary account."""

    def __init__(self, folder):
        self._folder = folder
        self._key = Key(nkeys.PREFIX_BYTE_OPERATOR)
        self.system = Key(nkeys.PREFIX_BYTE_ACCOUNT)
        self.account = Key(nkeys.PREFIX_BYTE_ACCOUNT)

    def account_jwt(self, account=None, *, limits=(), **details):
        limits = NO_ACCOUNT_LIMITS | dict(limits)
        return self._key.issue(account or self.account, "account", limits=limits, **details)

    def config(self, **account_details):
        return f"""
            operator: "{self._key.issue(self._key, "operator")}"
            system_account: {self.system.public}
            resolver: MEMORY
            resolver_preload {{
                {self.system.public}: "{self.account_jwt(self.system)}"
                {self.account.public}: "{self.account_jwt(**account_details)}"
            }}
        """

    def write_creds(self, user=None, *, name="user", account=None, **details):
        user = user or Key()
        jwt = (account or self.account).issue(user, "user", **(NO_USER_LIMITS | details))
        path = self._folder / f"{name}.creds"
        path.write_text(CREDS.format(jwt=jwt, seed=user.seed))
        return path
