"""What a server says about itself."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Self

from ..._common.errors import ProtocolError

_WIRE_NAMES = {"api_level": "api_lvl"}


@dataclass(frozen=True, kw_only=True, slots=True)
class ServerInfo:
    """The server at the other end of the latest link."""

    server_id: str = ""
    server_name: str = ""
    version: str = ""
    max_payload: int = 2**20
    """The most that a message's headers and body may take together."""
    jetstream: bool = False
    api_level: int = 0
    """JetStream's API level. Servers before 2.12 do not announce one."""

    def _updated(self, info: Mapping[str, object]) -> Self:
        changes = {}
        for field in fields(self):
            name = _WIRE_NAMES.get(field.name, field.name)
            if name in info:
                if type(info[name]) is not field.type:
                    raise ProtocolError(f"INFO has {info[name]!r} for {name}")
                changes[field.name] = info[name]
        updated = replace(self, **changes)  # type: ignore[arg-type]
        if not 0 <= updated.max_payload < 2**31:
            raise ProtocolError(f"INFO has {updated.max_payload} for max_payload")
        return updated
