"""Between JSON and the frozen classes.

A field's annotation is its whole rule: a `float` is seconds here and nanoseconds on the wire,
a `datetime` is aware, and `None` is never sent. A field named ``extra`` holds, as they are, the
fields of the JSON that the class does not have.
"""

import dataclasses
import functools
import json
import math
import types
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

from ..._common.options import require_choice, require_instance
from .errors import understanding

if TYPE_CHECKING:
    from _typeshed import DataclassInstance
    from cattrs import Converter

Json: TypeAlias = dict[str, Any]

_T = TypeVar("_T")

_NEVER = "0001-01-01T00:00:00Z"
# Choices that the server leaves out of its echo although it understood them.
_UNECHOED = {
    "priority_policy": "none",
    "persist_mode": "default",
    "compression": "none",
    "src": ">",
}
_ZERO_IS_THE_DEFAULT = (
    "ack_wait",
    "duplicate_window",
    "max_ack_pending",
    "max_waiting",
    "num_replicas",
)


class _Reported(str):
    """A choice that the server made. It is not checked: a newer server has more of them."""

    __slots__ = ()


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


@functools.cache
def _converter() -> "Converter":
    from cattrs import Converter  # here, so that only JetStream's users pay for the import

    converter = Converter(omit_if_default=True)
    converter.register_unstructure_hook(float, nanoseconds)
    converter.register_unstructure_hook(datetime, timestamp)
    converter.register_structure_hook(float, lambda value, _: value / 1e9)
    converter.register_structure_hook(datetime, lambda value, _: datetime.fromisoformat(value))
    converter.register_structure_hook_func(
        lambda kind: kind == datetime | None,
        lambda value, _: None if value in (None, _NEVER) else datetime.fromisoformat(value),
    )
    converter.register_structure_hook_func(_is_choice, lambda value, _: _Reported(value))
    converter.register_structure_hook_factory(_has_extra, _loader_with_extra)
    converter.register_unstructure_hook_factory(_has_extra, _dumper_with_extra)
    return converter


def _has_extra(kind: object) -> bool:
    return "extra" in getattr(kind, "__dataclass_fields__", ())


def _known_names(kind: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)} - {"extra"}


def _loader_with_extra(kind: type[_T]) -> Callable[[Json, object], _T]:
    from cattrs.gen import make_dict_structure_fn, override

    as_it_is = override(struct_hook=lambda value, _: value)
    load_fields = make_dict_structure_fn(kind, _converter(), extra=as_it_is)
    known = _known_names(kind)

    def load_all(document: Json, _: object) -> _T:
        extra = {name: value for name, value in document.items() if name not in known}
        return load_fields(document | {"extra": extra or None}, kind)

    return load_all


def _dumper_with_extra(kind: type[Any]) -> Callable[[Any], Json]:
    from cattrs.gen import make_dict_unstructure_fn, override

    dump_fields = make_dict_unstructure_fn(
        kind, _converter(), _cattrs_omit_if_default=True, extra=override(omit=True)
    )
    return lambda config: dump_fields(config) | (config.extra or {})


def field_value(config: Any, name: str) -> object:
    """Return the field that has this name in the JSON, which may be one of ``extra``."""
    return getattr(config, name) if name in _known_names(config) else (config.extra or {}).get(name)


def _is_choice(kind: object) -> bool:
    return get_origin(kind) is Literal


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat()


def load(document: Json, kind: type[_T]) -> _T:
    with understanding(f"reading a {kind.__name__}"):
        return _converter().structure(document, kind)


def dump(config: "DataclassInstance") -> Json:
    document: Json = _converter().unstructure(config)
    return document


def require_aware(name: str, value: object) -> None:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise ValueError(f"{name} must be a datetime with a time zone, not {value!r}")


def check_fields(config: "DataclassInstance") -> None:
    """Raise `ValueError` for a field that its annotation does not allow."""
    for name, kind, is_optional in _rules(config.__class__):
        value = getattr(config, name)
        if (value is None and is_optional) or (type(value) is kind and kind in (str, int, bool)):
            continue
        if name == "extra":
            _check_extra(value, _known_names(config))
        else:
            _check(name, value, kind)


@functools.cache
def _rules(config_class: Any) -> list[tuple[str, Any, bool]]:
    """Return each field's name, its type, and whether it may be left out."""
    return [
        (field.name, get_args(field.type)[0], True)
        if field.default is None
        else (field.name, field.type, False)
        for field in dataclasses.fields(config_class)
    ]


def require_json_object(name: str, value: object) -> None:
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise ValueError(f"{name} must be a dict whose keys are of type str, not {value!r}")
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold only what JSON can: {error}") from None


def _check_extra(extra: Json, known: set[str]) -> None:
    require_json_object("extra", extra)
    if clashes := sorted(known & extra.keys()):
        raise ValueError(f"give {', '.join(clashes)} directly: extra is for unknown fields")


def _check(name: str, value: Any, kind: Any) -> None:
    if _is_choice(kind):
        if not isinstance(value, _Reported):
            require_choice(name, value, *get_args(kind))
    elif isinstance(kind, types.GenericAlias):
        if not isinstance(value, dict if get_origin(kind) is dict else list | tuple):
            raise ValueError(f"{name} must be a {kind}, not {value!r}")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check(f"each item of {name}", item, get_args(kind)[0])
    elif kind is float:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ValueError(f"{name} must be a number of seconds, not {value!r}")
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite, not {value!r}")
    elif kind is datetime:
        require_aware(name, value)
    elif dataclasses.is_dataclass(kind):
        require_instance(name, value, kind)  # type: ignore[arg-type]
    elif not isinstance(value, kind):
        raise ValueError(f"{name} must be of type {kind.__name__}, not {value!r}")


def updated(current: Json, changes: "DataclassInstance", reset: list[str]) -> Json:
    """Apply ``changes`` to the server's configuration, keeping all that moonlink does not know."""
    known = dump(load(current, type(changes)))
    wanted = {name: value for name, value in known.items() if name not in reset} | dump(changes)
    document: Json = _overlay(current, known, wanted)
    return document


def _overlay(current: Any, known: Any, wanted: Any) -> Any:
    if wanted == known:
        return current
    if isinstance(known, dict) and isinstance(wanted, dict):
        unknown = {name: value for name, value in current.items() if name not in known}
        return unknown | {
            name: _overlay(current.get(name), known.get(name), value)
            for name, value in wanted.items()
        }
    if isinstance(known, list) and isinstance(wanted, list):
        return [current[known.index(item)] if item in known else item for item in wanted]
    return wanted


def ignored_fields(sent: Json, echo: Json) -> list[str]:
    """Name what was sent, means something, and is missing from the server's echo."""
    ignored = []
    for name, value in sent.items():
        if isinstance(value, dict) and name != "metadata":
            ignored += [f"{name}.{inner}" for inner in ignored_fields(value, echo.get(name) or {})]
        elif name not in echo and _is_meant(name, value):
            ignored.append(name)
    return ignored


def replaced_fields(sent: "DataclassInstance", echo: "DataclassInstance") -> dict[str, object]:
    """Return what the server has made of each plain value that means something and differs."""
    wanted, got = dump(sent), dump(echo)
    return {
        name: field_value(echo, name)
        for name, value in wanted.items()
        if not isinstance(value, dict | list) and _is_meant(name, value) and value != got.get(name)
    }


def differing_fields(given: "DataclassInstance", found: "DataclassInstance") -> list[str]:
    """Name the fields that ``given`` sets, and in which the server's configuration differs."""
    present, wanted = dump(found), dump(given)
    if wanted.get("backoff"):  # whose first takes its place
        wanted.pop("ack_wait", None)
    return [name for name, value in wanted.items() if not _agrees(name, value, present.get(name))]


def _agrees(name: str, given: Any, found: Any) -> bool:
    if name == "metadata":
        return users_metadata(given) == users_metadata(found or {})
    if isinstance(given, dict):
        found = found or {}  # An update replaces such a value as a whole.
        return all(_agrees(each, given.get(each), found.get(each)) for each in given | found)
    if given == 0 and name in _ZERO_IS_THE_DEFAULT:
        return True
    if isinstance(given, list) and len(given) == len(found or ()):
        if name in ("subjects", "filter_subjects", "tags"):
            return set(given) == set(found or ())
        return all(_agrees(name, *pair) for pair in zip(given, found or (), strict=True))
    return bool(given == found or not (_is_meant(name, given) or _is_meant(name, found)))


def users_metadata(metadata: dict[str, str]) -> dict[str, str]:
    return {name: text for name, text in metadata.items() if not name.startswith("_nats.")}


def _is_meant(name: str, value: object) -> bool:
    """Whether it asks for more than the default, or than no limit."""
    is_unlimited = isinstance(value, int | float) and value < 0
    return bool(value) and not is_unlimited and value != _UNECHOED.get(name)
