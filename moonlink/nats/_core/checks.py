"""Checks of arguments that JetStream, the stores and services share."""

from collections.abc import Mapping

from .client import Client


def require_client(nc: object) -> None:
    if not isinstance(nc, Client):
        raise TypeError(
            "nc must be the client that 'async with nats.connect(...) as nc' gives, "
            f"not {type(nc).__name__}"
        )


def checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    copy = dict(metadata or {})
    if not all(isinstance(text, str) for pair in copy.items() for text in pair):
        raise ValueError(f"metadata must map str to str, and {copy!r} does not")
    return copy
