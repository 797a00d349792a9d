"""Reading a JSON request against the fields that are modelled, so that none is ignored.

A schema gives each name a type, a tuple of choices with the default first, or another schema.
"""

import json
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, NewType, get_args, get_origin

from .errors import ApiError, NotModelled
from .formats import format_date, parse_date, size_of

Json = dict[str, Any]
Schema = Mapping[str, Any]
Count = NewType("Count", int)
"""An integer that cannot be negative."""
Small = NewType("Small", int)
"""An integer of 32 bits."""
UNMODELLED = object()
"""For a field that the server has. It may be there only if it asks for nothing."""

VERSION = "2.15.1"
API_LEVEL = 5
LONGEST = {"name": 255, "description": 4096}
MOST_METADATA = 128 * 1024
_RANGES: dict[object, range] = {
    int: range(-(2**63), 2**63),
    Count: range(2**64),
    Small: range(-(2**31), 2**31),
}


def parse(body: bytes, schema: Schema) -> Json:
    """Every field of the schema, with a zero for those that were left out."""
    try:
        return dict(_read("request", json.loads(body) if body.strip() else None, schema))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, 10025, f"invalid JSON: {error}") from None


def _read(name: str, value: Any, kind: Any) -> Any:
    if isinstance(kind, Mapping):
        given = _typed(name, value, dict)
        for key, item in given.items():
            if key not in kind or (kind[key] is UNMODELLED and item):
                raise NotModelled(f"the field {key!a}")
        modelled = (key for key in kind if kind[key] is not UNMODELLED)
        return {key: _read(key, given.get(key), kind[key]) for key in modelled}
    if isinstance(kind, tuple):
        if value is not None and value not in kind:
            raise NotModelled(f"{name}={value!a}")
        return value or kind[0]
    if kind is datetime:
        return None if value is None else parse_date(_typed(name, value, str))
    if kind in _RANGES:
        if (number := _typed(name, value, int)) not in _RANGES[kind]:
            raise ValueError(f"{name} is out of range")
        return number
    if get_origin(kind) is list:
        return [_read(name, item, *get_args(kind)) for item in _typed(name, value, list)]
    if get_origin(kind) is dict:
        return {key: _typed(name, item, str) for key, item in _typed(name, value, dict).items()}
    return _typed(name, value, kind)


def _typed(name: str, value: Any, kind: type) -> Any:
    if value is not None and type(value) is not kind:
        raise ValueError(f"{name} must be of type {kind.__name__}")
    return kind() if value is None else value


def present(fields: Json, always: Collection[str] = ()) -> Json:
    """Leave out the zeros, as the server does."""
    return {name: value for name, value in fields.items() if value or name in always}


def metadata_size(config: Json) -> int:
    return size_of(*config["metadata"], *config["metadata"].values())


def note_level(config: Json, level: int) -> None:
    """Put the server's own entries into the metadata."""
    ours = {"_nats.req.level": str(level), "_nats.level": str(API_LEVEL), "_nats.ver": VERSION}
    config["metadata"] = config["metadata"] | ours


def echo(config: Json, schema: Schema, always: Collection[str]) -> Json:
    """A configuration as the server reports it."""
    return {
        name: format_date(value) if schema[name] is datetime else value
        for name, value in present(config, always).items()
    }
