"""TLS: contexts made from the user's options, and the session as a layer that does no I/O.

`trio.SSLStream` does not fit a link. Its receive may write, which only the writer may do and
which makes cancelling it unsafe. A failed send also stops it from reading the alert that says
why, and it returns one 16 KiB record per trip through the scheduler.
"""

import os
import ssl
from typing import NoReturn

import trio

from .._common.errors import ProtocolError, TlsHandshakeFailed
from .._common.options import Tls
from .addresses import plain_host

_RECORD_BYTES = 2**14
_MAX_REPLY_BYTES = 2**16


def tls_context(tls: Tls) -> ssl.SSLContext:
    """Make a verifying context, reading the files as they are now. This blocks."""
    if tls.context is not None:
        # Contexts are mutable, so the check made when the option was built may be stale.
        if tls.context.verify_mode != ssl.CERT_REQUIRED or not tls.context.check_hostname:
            raise ValueError("context must verify the server's certificate and its host name")
        return tls.context

    _require_readable("ca_file", tls.ca_file)
    _require_readable("cert_file", tls.cert_file)
    _require_readable("key_file", tls.key_file)
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
    except OSError as error:
        raise ValueError(
            f"ca_file '{tls.ca_file}' holds no certificate in PEM form, saved as ASCII or UTF-8"
        ) from error
    if tls.ca_file is not None:
        # Python 3.13 added this check of a certificate's form, which a root that was made with
        # plain `openssl req -x509` fails. Names, dates and the chain are verified without it.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.options |= ssl.OP_NO_RENEGOTIATION
    if tls.cert_file is not None:
        _load_client_certificate(context, tls.cert_file, tls.key_file)
    return context


def _require_readable(option: str, path: str | os.PathLike[str] | None) -> None:
    # OpenSSL's own errors don't say which file they are about.
    if path is None:
        return
    if "-----BEGIN" in os.fspath(path):
        raise ValueError(f"{option} must be the path of a file, not its contents")
    try:
        open(path, "rb").close()
    except OSError as error:
        raise ValueError(f"{option} '{path}' cannot be read: {error.strerror}") from error


def _load_client_certificate(
    context: ssl.SSLContext,
    cert_file: str | os.PathLike[str],
    key_file: str | os.PathLike[str] | None,
) -> None:
    files = f"cert_file '{cert_file}'" + (f" with key_file '{key_file}'" if key_file else "")

    def refuse_to_prompt() -> NoReturn:
        raise ValueError(f"{files} has an encrypted key; load it yourself and pass Tls(context=)")

    try:
        context.load_cert_chain(cert_file, key_file, password=refuse_to_prompt)
    except OSError as error:
        if getattr(error, "reason", None) == "KEY_VALUES_MISMATCH":
            raise ValueError(f"{files}: the key does not belong to the certificate") from error
        raise ValueError(
            f"{files} is not a certificate and its key in PEM form, saved as ASCII or UTF-8"
        ) from error


def _explain(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        unknown_root = "issuer" in error.verify_message or "self-signed" in error.verify_message
        hint = " (a private root is trusted through Tls(ca_file=...))" if unknown_root else ""
        return f"the server's certificate was refused: {error.verify_message}{hint}"
    reason = getattr(error, "reason", None)
    if reason == "WRONG_VERSION_NUMBER":
        return "the server answered in plaintext"
    return reason.replace("_", " ").lower() if reason else str(error)


class TlsLayer:
    """The client's side of one TLS session."""

    def __init__(self, context: ssl.SSLContext, server_name: str) -> None:
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        try:
            self._session = context.wrap_bio(
                self._incoming, self._outgoing, server_hostname=plain_host(server_name)
            )
        except (ValueError, ssl.SSLError) as error:
            raise TlsHandshakeFailed(f"TLS cannot start for {server_name!r}: {error}") from error

    @property
    def reply_owed(self) -> bool:
        return self._outgoing.pending > 0

    def shake_hands(self, received: bytes) -> bool:
        """Take the handshake one step further, and return whether it is over."""
        self._incoming.write(received)
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        except ssl.SSLError as error:
            raise TlsHandshakeFailed(f"the TLS handshake failed: {_explain(error)}") from error
        return True

    def wrap(self, data: bytes, last: bool) -> bytes:
        try:
            if data:
                self._session.write(data)
        except ssl.SSLError as error:
            raise trio.BrokenResourceError(f"TLS failed: {_explain(error)}") from error
        return self._outgoing.read()

    def unwrap(self, data: bytes, into: list[bytes]) -> None:
        self._incoming.write(data)
        try:
            while record := self._session.read(_RECORD_BYTES):
                into.append(record)
        except ssl.SSLWantReadError:
            if self._outgoing.pending > _MAX_REPLY_BYTES:
                raise ProtocolError("the server asks for TLS replies and reads none") from None
        except ssl.SSLError as error:
            raise trio.BrokenResourceError(f"TLS failed: {_explain(error)}") from error
        else:
            raise EOFError
