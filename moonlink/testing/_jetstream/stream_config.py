"""A stream's configuration: its fields, its defaults and what the server refuses."""

from itertools import combinations

from . import subjects
from .clock import MILLISECOND, SECOND
from .errors import NotModelled, forbid, forbid_config
from .fields import (
    LONGEST,
    MOST_METADATA,
    UNMODELLED,
    Count,
    Json,
    Schema,
    Small,
    echo,
    metadata_size,
    note_level,
    present,
)
from .formats import size_of

_LIMITS = ("max_consumers", "max_msgs", "max_bytes", "max_msgs_per_subject", "max_msg_size")
_SWITCHES = ("allow_direct", "sealed", "deny_delete", "deny_purge", "allow_rollup_hdrs")
_ALWAYS = {*_SWITCHES, "max_age", "allow_msg_ttl", "mirror_direct", "consumer_limits"}
SCHEMA: Schema = {
    "name": str,
    "description": str,
    "subjects": list[str],
    "retention": ("limits", "interest", "workqueue"),
    "storage": ("file", "memory"),
    "discard": ("old", "new"),
    "compression": ("none", "s2"),
    "first_seq": Count,
    "metadata": dict[str, str],
    "consumer_limits": {"inactive_threshold": int, "max_ack_pending": int},
    "mirror_direct": (False,),
    "persist_mode": ("", "default"),
    **dict.fromkeys(_LIMITS, int),
    **dict.fromkeys(("max_age", "duplicate_window", "subject_delete_marker_ttl"), int),
    "max_msg_size": Small,
    "num_replicas": int,
    "placement": {"cluster": str, "tags": list[str], "preferred": str},
    **dict.fromkeys((*_SWITCHES, "allow_msg_ttl", "discard_new_per_subject", "no_ack"), bool),
    **dict.fromkeys(("mirror", "sources", "subject_transform"), UNMODELLED),
    **dict.fromkeys(("republish", "allow_msg_counter", "allow_atomic"), UNMODELLED),
    **dict.fromkeys(("allow_msg_schedules", "allow_batched", "pedantic"), UNMODELLED),
}
_SHORTEST = 100 * MILLISECOND


def report(config: Json) -> Json:
    nested = {name: present(config[name]) for name in ("consumer_limits", "placement")}
    return echo(config | nested, SCHEMA, _ALWAYS)


def complete(config: Json) -> None:
    """Fill in the defaults, and check the result."""
    for name, most in LONGEST.items():
        too_long = f"stream {name} is too long, maximum allowed is {most}"
        forbid_config(size_of(config[name]) > most, too_long)
    too_large = f"stream metadata exceeds maximum size of {MOST_METADATA} bytes"
    forbid_config(metadata_size(config) > MOST_METADATA, too_large)
    forbid_config(config["num_replicas"] > 5, "maximum replicas is 5")
    forbid(config["num_replicas"] < 0, 10133, "replicas count cannot be negative")
    config["num_replicas"] = config["num_replicas"] or 1
    config["persist_mode"] = ""
    for name in _LIMITS:
        config[name] = config[name] if config[name] > 0 else -1
    _complete_ages(config)
    forbid_config(
        config["deny_purge"] and config["allow_rollup_hdrs"],
        "roll-ups require the purge permission",
    )
    if config["discard_new_per_subject"]:
        needs = "discard new per subject requires"
        forbid_config(config["discard"] != "new", f"{needs} discard new policy to be set")
        forbid_config(config["max_msgs_per_subject"] < 0, f"{needs} max msgs per subject > 0")
    if marker_ttl := config["subject_delete_marker_ttl"]:
        forbid_config(marker_ttl < 0, "subject delete marker TTL must not be negative")
        forbid_config(marker_ttl < SECOND, "subject delete marker TTL must be at least 1 second")
        config.update(allow_msg_ttl=True, allow_rollup_hdrs=True, deny_purge=False)
    config["subjects"] = config["subjects"] or [config["name"]]
    _check_subjects(config["subjects"])
    note_level(config, int(config["allow_msg_ttl"]))
    forbid_config(config["placement"]["preferred"], "preferred server not permitted in placement")


def _complete_ages(config: Json) -> None:
    age = config["max_age"]
    forbid_config(age < 0, "max age can not be negative")
    forbid_config(0 < age < _SHORTEST, "max age needs to be >= 100ms")
    window = config["duplicate_window"] or min(age or 120 * SECOND, 120 * SECOND)
    forbid_config(window < 0, "duplicates window can not be negative")
    forbid_config(0 < age < window, "duplicates window can not be larger then max age")
    forbid_config(window < _SHORTEST, "duplicates window needs to be >= 100ms")
    config["duplicate_window"] = window


def _check_subjects(patterns: list[str]) -> None:
    for pattern in patterns:
        forbid_config(not subjects.is_valid(pattern), "invalid subject")
        if any(subjects.collide(pattern, f"${own}.>") for own in ("JS", "JSC", "NRG", "SYS")):
            raise NotModelled(f"a stream on {pattern!a}, which overlaps the server's own subjects")
    for one, other in combinations(patterns, 2):
        forbid_config(subjects.collide(one, other), f'subject "{one}" overlaps with "{other}"')


def complete_update(old: Json, new: Json) -> None:
    cannot = "stream configuration update can not"
    forbid_config(new["storage"] != old["storage"], f"{cannot} change storage type")
    if new["retention"] != old["retention"]:
        forbid_config(
            "workqueue" in (new["retention"], old["retention"]),
            f"{cannot} change retention policy to/from workqueue",
        )
        raise NotModelled("a change of retention")
    for name, description in {
        "sealed": f"{cannot} unseal a sealed stream",
        "deny_delete": f"{cannot} cancel deny message deletes",
        "deny_purge": f"{cannot} cancel deny purge",
        "allow_msg_ttl": "message TTL status can not be disabled",
    }.items():
        forbid_config(old[name] and not new[name], description)
    if new["sealed"]:
        new.update(max_age=0, discard="new", deny_delete=True, deny_purge=True)
        new["allow_rollup_hdrs"] = False
