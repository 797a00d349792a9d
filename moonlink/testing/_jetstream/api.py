"""The JSON requests under ``$JS.API``."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from . import consumer_config, gets, stream_config
from .account import Account
from .errors import ApiError, NotModelled, forbid, forbid_config, forbid_request
from .fields import API_LEVEL, UNMODELLED, Count, Json, Schema, parse, present
from .formats import format_date
from .stream import Stream

_NAME = r"\.([^.]+)"
_PAGE: Schema = {"offset": Count}
_STREAM_PAGE: Schema = {**_PAGE, "subject": str}
_CREATION: Schema = {
    "stream_name": str,
    "config": consumer_config.SCHEMA,
    "action": ("", "create", "update"),
    "pedantic": UNMODELLED,
}
_MISMATCH = 10056, "stream name in subject does not match request"
_SEALED = 10109, "invalid operation on sealed stream"
_NAMES_PER_PAGE, _INFOS_PER_PAGE, _SUBJECTS_PER_PAGE = 1024, 256, 100_000
_NO_PAGE = {"total": 0, "offset": 0, "limit": 0}
_EVEN_IN_ERRORS: dict[str, Json] = {
    "stream_info": _NO_PAGE,
    "stream_purge": {"purged": 0},
    "consumer_names": {**_NO_PAGE, "consumers": []},
    "consumer_list": {**_NO_PAGE, "consumers": []},
    "consumer_pause": {"paused": False, "pause_until": format_date(None)},
}

_Handler = Callable[..., Json]
_ENDPOINTS: list[tuple[re.Pattern[str], str, Schema, _Handler]] = []


def _endpoint(path: str, kind: str, schema: Schema) -> Callable[[_Handler], _Handler]:
    """The handler is given the request, and the groups of ``path``."""

    def register(handler: _Handler) -> _Handler:
        _ENDPOINTS.append((re.compile(path), kind, schema, handler))
        return handler

    return register


def _page(items: list[Any], request: Json, limit: int) -> tuple[list[Any], Json]:
    offset = min(request["offset"], len(items))
    return items[offset : offset + limit], {"total": len(items), "offset": offset, "limit": limit}


def _as_listed(info: Json) -> Json:
    """A list does not say which server it is from."""
    metadata = dict(info["config"]["metadata"])
    del metadata["_nats.level"], metadata["_nats.ver"]
    return info | {"config": info["config"] | {"metadata": metadata}}


class Api:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._calls = self._errors = self._unnamed = 0

    def call(self, path: str, body: bytes) -> Json:
        self._calls += 1
        answer: Json = {}
        try:
            for pattern, kind, schema, handler in _ENDPOINTS:
                if match := pattern.fullmatch(path):
                    answer = {"type": f"io.nats.jetstream.api.v1.{kind}_response"}
                    answer |= _EVEN_IN_ERRORS.get(kind, {})
                    return answer | handler(self, parse(body, schema), *match.groups(""))
            raise NotModelled(f"the call {path!a}")
        except ApiError as error:
            self._errors += 1
            return answer | {"error": error.report}

    @_endpoint("INFO", "account_info", {})
    def _account_info(self, request: Json) -> Json:
        usage = dict.fromkeys(("memory", "storage", "reserved_memory", "reserved_storage"), 0)
        for stream in self._account.streams.values():
            kind = "storage" if stream.log.in_file else "memory"
            usage[kind] += stream.log.size
            usage[f"reserved_{kind}"] += max(stream.config["max_bytes"], 0)
        limits = ["max_memory", "max_storage", "max_streams", "max_consumers", "max_ack_pending"]
        limits += ["memory_max_stream_bytes", "storage_max_stream_bytes"]
        return {
            **usage,
            "streams": len(self._account.streams),
            "consumers": len(self._account.all_consumers()),
            "limits": {**dict.fromkeys(limits, -1), "max_bytes_required": False},
            "api": {"level": API_LEVEL, "total": self._calls - 1, "errors": self._errors},
        }

    def _describe(self, stream: Stream) -> Json:
        return {
            "config": stream_config.report(stream.config),
            "created": format_date(stream.created),
            "state": stream.log.state() | {"consumer_count": len(stream.followers)},
            "ts": format_date(stream.clock.stamp()),
        }

    @_endpoint(rf"STREAM\.CREATE{_NAME}", "stream_create", stream_config.SCHEMA)
    def _create_stream(self, config: Json, name: str) -> Json:
        forbid(config["name"] != name, *_MISMATCH)
        forbid_config(config["sealed"], "stream configuration for create can not be sealed")
        return self._describe(self._account.create_stream(config)) | {"did_create": True}

    @_endpoint(rf"STREAM\.UPDATE{_NAME}", "stream_update", stream_config.SCHEMA)
    def _update_stream(self, config: Json, name: str) -> Json:
        forbid(config["name"] != name, *_MISMATCH)
        return self._describe(self._account.update_stream(config))

    @_endpoint(
        rf"STREAM\.INFO{_NAME}",
        "stream_info",
        {**_PAGE, "subjects_filter": str, "deleted_details": UNMODELLED},
    )
    def _stream_info(self, request: Json, name: str) -> Json:
        stream, pattern = self._account.stream(name), request["subjects_filter"]
        histories = stream.log.histories([pattern]) if pattern else {}
        names, paging = _page(sorted(histories), request, _SUBJECTS_PER_PAGE if histories else 0)
        info = self._describe(stream)
        info["state"] |= present({"subjects": {name: len(histories[name]) for name in names}})
        return info | paging | {"cluster": {"leader": "nats_peer"}}

    def _stream_page(self, request: Json, limit: int) -> tuple[list[str], Json]:
        streams = self._account.streams_on(request["subject"] or ">")
        return _page(sorted(stream.name for stream in streams), request, limit)

    @_endpoint(r"STREAM\.NAMES", "stream_names", _STREAM_PAGE)
    def _stream_names(self, request: Json) -> Json:
        names, paging = self._stream_page(request, _NAMES_PER_PAGE)
        return paging | {"streams": names or None}

    @_endpoint(r"STREAM\.LIST", "stream_list", _STREAM_PAGE)
    def _list_streams(self, request: Json) -> Json:
        names, paging = self._stream_page(request, _INFOS_PER_PAGE)
        infos = [self._describe(self._account.stream(name)) for name in names]
        return paging | {"streams": [_as_listed(info) for info in infos]}

    @_endpoint(rf"STREAM\.DELETE{_NAME}", "stream_delete", {})
    def _delete_stream(self, request: Json, name: str) -> Json:
        self._account.delete_stream(self._account.stream(name))
        return {"success": True}

    @_endpoint(
        rf"STREAM\.PURGE{_NAME}", "stream_purge", {"filter": str, "seq": Count, "keep": Count}
    )
    def _purge(self, request: Json, name: str) -> Json:
        forbid_request(request["seq"] and request["keep"])
        stream = self._account.stream(name)
        forbid(stream.config["sealed"], *_SEALED)
        forbid(stream.config["deny_purge"], 10110, "stream purge not permitted", 500)
        count = stream.purge(request["filter"], before=request["seq"], keep=request["keep"])
        return {"success": True, "purged": count}

    @_endpoint(rf"STREAM\.MSG\.GET{_NAME}", "stream_msg_get", gets.SCHEMA)
    def _get_message(self, query: Json, name: str) -> Json:
        gets.check(query)
        return gets.get(self._account.stream(name), query)

    @_endpoint(
        rf"STREAM\.MSG\.DELETE{_NAME}", "stream_msg_delete", {"seq": Count, "no_erase": bool}
    )
    def _delete_message(self, request: Json, name: str) -> Json:
        stream, seq = self._account.stream(name), request["seq"]
        log = stream.log
        forbid(stream.config["sealed"], *_SEALED)
        forbid(stream.config["deny_delete"], 10057, "message delete not permitted", 500)
        forbid(log.in_file and seq > log.last_seq, 10057, "stream store EOF", 500)
        forbid(log.in_file and seq < max(log.first_seq, 1), 10057, "no message found", 500)
        forbid(seq not in log.messages, 10043, f"sequence {seq} not found")
        stream.remove(log.messages[seq])
        return {"success": True}

    @_endpoint(rf"CONSUMER\.DURABLE\.CREATE{_NAME}{_NAME}()", "consumer_create", _CREATION)
    @_endpoint(rf"CONSUMER\.CREATE{_NAME}(?:{_NAME}(?:\.(.+))?)?", "consumer_create", _CREATION)
    def _create_consumer(self, request: Json, stream: str, name: str, pattern: str) -> Json:
        config, durable = request["config"], request["config"]["durable_name"]
        forbid(request["stream_name"] != stream, *_MISMATCH)
        forbid(
            durable and not name,
            10020,
            "consumer expected to be ephemeral but a durable name was set in request",
        )
        forbid(
            durable and durable != name,
            10017,
            "consumer name in subject does not match durable name in request",
        )
        forbid(
            pattern and config["filter_subjects"],
            10137,
            "consumer with multiple subject filters cannot use subject based API",
        )
        forbid(
            pattern and pattern != config["filter_subject"],
            10131,
            "Consumer create request did not match filtered subject from create subject",
        )
        self._unnamed += 1
        config["name"] = name or config["name"] or f"peer{self._unnamed:04}"
        account = self._account
        consumer = account.put_consumer(account.stream(stream), config, request["action"])
        return consumer.info_after_put()

    @_endpoint(rf"CONSUMER\.INFO{_NAME}{_NAME}", "consumer_info", {})
    def _consumer_info(self, request: Json, stream: str, name: str) -> Json:
        return self._account.consumer(stream, name).info()

    def _consumer_page(self, request: Json, stream: str, limit: int) -> tuple[list[str], Json]:
        names = self._account.consumers[self._account.stream(stream).name]
        return _page(sorted(names), request, limit)

    @_endpoint(rf"CONSUMER\.NAMES{_NAME}", "consumer_names", _PAGE)
    def _consumer_names(self, request: Json, stream: str) -> Json:
        names, paging = self._consumer_page(request, stream, _NAMES_PER_PAGE)
        return paging | {"consumers": names}

    @_endpoint(rf"CONSUMER\.LIST{_NAME}", "consumer_list", _PAGE)
    def _list_consumers(self, request: Json, stream: str) -> Json:
        names, paging = self._consumer_page(request, stream, _INFOS_PER_PAGE)
        infos = [self._account.consumer(stream, name).info() for name in names]
        return paging | {"consumers": [_as_listed(info) for info in infos]}

    @_endpoint(rf"CONSUMER\.DELETE{_NAME}{_NAME}", "consumer_delete", {})
    def _delete_consumer(self, request: Json, stream: str, name: str) -> Json:
        self._account.delete_consumer(self._account.consumer(stream, name))
        return {"success": True}

    @_endpoint(rf"CONSUMER\.PAUSE{_NAME}{_NAME}", "consumer_pause", {"pause_until": datetime})
    def _pause(self, request: Json, stream: str, name: str) -> Json:
        consumer, until = self._account.consumer(stream, name), request["pause_until"]
        consumer_config.pause(consumer.config, until)
        consumer.wake()
        remaining = consumer.pause_remaining()
        answer = {"paused": remaining > 0, "pause_until": format_date(until)}
        return answer | present({"pause_remaining": remaining})
