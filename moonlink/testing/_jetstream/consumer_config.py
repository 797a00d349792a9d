"""A consumer's configuration: its fields, its defaults and what the server refuses."""

from datetime import datetime
from itertools import permutations

from . import subjects
from .clock import MILLISECOND, SECOND
from .errors import forbid, forbid_config
from .fields import (
    LONGEST,
    MOST_METADATA,
    UNMODELLED,
    Count,
    Json,
    Schema,
    echo,
    metadata_size,
    note_level,
)
from .formats import format_duration, size_of

_STARTS = ("all", "last", "new", "by_start_sequence", "by_start_time", "last_per_subject")
_ZERO_IF_NEGATIVE = (
    "max_waiting",
    "max_batch",
    "max_expires",
    "max_bytes",
    "idle_heartbeat",
    "inactive_threshold",
)
SCHEMA: Schema = {
    **dict.fromkeys(("durable_name", "name", "description", "filter_subject"), str),
    **dict.fromkeys(("deliver_subject", "deliver_group"), str),
    "deliver_policy": _STARTS,
    "opt_start_seq": Count,
    "opt_start_time": datetime,
    "ack_policy": ("none", "all", "explicit"),
    "replay_policy": ("instant",),
    "priority_policy": ("", "none"),
    "backoff": list[int],
    "filter_subjects": list[str],
    "metadata": dict[str, str],
    "pause_until": datetime,
    **dict.fromkeys(("ack_wait", "max_deliver", "max_ack_pending", "num_replicas"), int),
    **dict.fromkeys(_ZERO_IF_NEGATIVE, int),
    **dict.fromkeys(("flow_control", "headers_only", "mem_storage"), bool),
    **dict.fromkeys(("rate_limit_bps", "sample_freq", "direct", "sourcing"), UNMODELLED),
    **dict.fromkeys(("priority_groups", "priority_timeout"), UNMODELLED),
}
_FIXED = {
    "deliver_policy": "deliver policy",
    "mem_storage": "storage type",
    "opt_start_seq": "start sequence",
    "opt_start_time": "start time",
    "ack_policy": "ack policy",
    "idle_heartbeat": "heart beats",
    "flow_control": "flow control",
}


def report(config: Json) -> Json:
    return echo(config, SCHEMA, {"num_replicas"})


def filters_of(config: Json) -> list[str]:
    return [config["filter_subject"]] if config["filter_subject"] else config["filter_subjects"]


def pause(config: Json, until: int | None) -> None:
    config["pause_until"] = until
    note_level(config, int(until is not None))


def complete(config: Json, stream: Json, old: Json | None) -> None:
    """Fill in the defaults, and check the result."""
    limits = stream["consumer_limits"]
    _fill(config, limits)
    forbid(config["num_replicas"] < 0, 10133, "replicas count cannot be negative")
    # A cluster also refuses fewer, unless only limits remove messages. A single server, where the
    # default stream has one replica, takes a consumer that asks for one, and so the peer does too.
    too_many = "consumer config replica count exceeds parent stream"
    forbid(config["num_replicas"] > stream["num_replicas"], 10126, too_many)
    backoff = config["backoff"]
    forbid(min(backoff, default=0) < 0, 10184, "consumer backoff needs to be positive")
    forbid(config["ack_wait"] < 0, 10183, "consumer ack wait needs to be positive")
    forbid(
        0 < config["max_deliver"] < len(backoff),
        10116,
        "max deliver is required to be > length of backoff values",
    )
    _check_sizes(config)
    (_check_push if config["deliver_subject"] else _check_pull)(config, stream)
    for name, err_code, show in (
        ("max_ack_pending", 10121, str),
        ("inactive_threshold", 10153, format_duration),
    ):
        text = f"consumer {name.replace('_', ' ')} exceeds system limit of {show(limits[name])}"
        forbid(0 < limits[name] < config[name], err_code, text)
    _check_filters(config)
    _check_start(config)
    forbid(
        config["flow_control"] and not config["idle_heartbeat"],
        10108,
        "consumer with flow control also needs heartbeats",
    )
    if not (config["durable_name"] and (old or config)["durable_name"]):
        config["inactive_threshold"] = config["inactive_threshold"] or 5 * SECOND


def _fill(config: Json, limits: Json) -> None:
    for name in _ZERO_IF_NEGATIVE:
        config[name] = max(config[name], 0)
    config["priority_policy"] = ""
    config["max_deliver"] = max(config["max_deliver"], -1) or -1
    config["max_ack_pending"] = max(config["max_ack_pending"], -1) or limits["max_ack_pending"]
    config["inactive_threshold"] = config["inactive_threshold"] or limits["inactive_threshold"]
    if not config["deliver_subject"]:
        config["max_waiting"] = config["max_waiting"] or 512
    if config["ack_policy"] != "none":
        config["ack_wait"] = config["ack_wait"] or 30 * SECOND
        config["max_ack_pending"] = config["max_ack_pending"] or 1000
    if config["backoff"]:
        config["ack_wait"] = config["backoff"][0]


def _check_sizes(config: Json) -> None:
    for name, err_code in ("description", 10107), ("name", 10102):
        too_long = f"consumer {name} is too long, maximum allowed is {LONGEST[name]}"
        forbid(size_of(config[name]) > LONGEST[name], err_code, too_long)
    too_large = "consumer metadata exceeds maximum size of 128KB"
    forbid(metadata_size(config) > MOST_METADATA, 10135, too_large)


def _check_push(config: Json, stream: Json) -> None:
    target = config["deliver_subject"]
    forbid(not subjects.is_literal(target), 10079, "consumer deliver subject has wildcards")
    forbid(not subjects.is_valid(target), 10112, "invalid push consumer deliver subject")
    forbid(
        subjects.passes(stream["subjects"], target), 10081, "consumer deliver subject forms a cycle"
    )
    forbid(config["max_waiting"], 10080, "consumer in push mode can not set max waiting")
    forbid(
        config["max_ack_pending"] > 0 and config["ack_policy"] == "none",
        10082,
        "consumer requires ack policy for max ack pending",
    )
    forbid(
        0 < config["idle_heartbeat"] < 100 * MILLISECOND,
        10083,
        "consumer idle heartbeat needs to be >= 100ms",
    )


def _check_pull(config: Json, stream: Json) -> None:
    forbid(
        config["ack_policy"] == "none" and stream["retention"] == "workqueue",
        10084,
        "consumer in pull mode requires explicit ack policy on workqueue stream",
    )
    needs_push = "requires a push based consumer"
    forbid(config["idle_heartbeat"], 10088, f"consumer idle heartbeat {needs_push}")
    forbid(config["flow_control"], 10089, f"consumer flow control {needs_push}")
    forbid(
        0 < config["max_expires"] < MILLISECOND,
        10115,
        "consumer max request expires needs to be >= 1ms",
    )


def _check_filters(config: Json) -> None:
    forbid(
        config["filter_subject"] and config["filter_subjects"],
        10136,
        "consumer cannot have both FilterSubject and FilterSubjects specified",
    )
    filters = filters_of(config)
    forbid("" in filters, 10139, "consumer filter in FilterSubjects cannot be empty")
    forbid_config(not all(map(subjects.is_valid, filters)), "invalid subject")
    forbid(
        any(subjects.covers(*pair) for pair in permutations(filters, 2)),
        10138,
        "consumer subject filters cannot overlap",
    )


def _check_start(config: Json) -> None:
    policy = config["deliver_policy"]
    but = f"consumer delivery policy is deliver {policy.replace('_', ' ')}, but optional"
    given = {"sequence": config["opt_start_seq"] > 0, "time": config["opt_start_time"] is not None}
    if (needed := policy.removeprefix("by_start_")) in given:
        forbid(not given.pop(needed), 10094, f"{but} start {needed} is not set")
    for name, is_given in given.items():
        repeated = "start " if needed == "time" else ""
        forbid(is_given, 10094, f"{but} start {repeated}{name} is also set")
    forbid(
        policy == "last_per_subject" and not filters_of(config),
        10094,
        f"{but} filter subject is not set",
    )


def check_update(old: Json, new: Json, is_bound: bool) -> None:
    for name, words in _FIXED.items():
        forbid(old[name] != new[name], 10012, f"{words} can not be updated", 500)
    if old["deliver_subject"] != new["deliver_subject"]:
        forbid(not old["deliver_subject"], 10012, "can not update pull consumer to push based", 500)
        forbid(not new["deliver_subject"], 10012, "can not update push consumer to pull based", 500)
        forbid(is_bound, 10013, "consumer name already in use")
    forbid(old["max_waiting"] != new["max_waiting"], 10012, "max waiting can not be updated", 500)
