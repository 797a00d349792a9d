"""ActiveMQ's ``failover:(a,b)?option=value``, which is a list of servers and a reconnect policy.

As with any address, an error never quotes more than an option's name.
"""

import re
from collections.abc import Iterable
from typing import TypeAlias

from ..._common.options import Reconnect, require_flag

Servers: TypeAlias = str | Iterable[str]

_PREFIX = re.compile(r"[\s\ufeff]*failover:(//)?\s*", re.IGNORECASE)
_BRACKETED = re.compile(r"\((.*)\)\s*(?:\?([^()]*))?", re.DOTALL)
_OPTION = re.compile(r"\s*([A-Za-z][\w.]{0,63})\s*=(.*)", re.DOTALL)
_NUMBER = re.compile(r"-1|[0-9]{1,9}")
_NUMERIC = ("maxreconnectattempts", "initialreconnectdelay", "maxreconnectdelay")


def unfold_failover(
    servers: Servers, shuffle: bool | None, reconnect: Reconnect | None
) -> tuple[Servers, bool, Reconnect | None]:
    """Return the plain addresses, and the two settings as the URL and the arguments give them."""
    if shuffle is not None:
        require_flag("shuffle", shuffle)
    if isinstance(servers, list | tuple) and len(servers) == 1:
        [servers] = servers
    if not isinstance(servers, str) or (prefix := _PREFIX.match(servers)) is None:
        return servers, bool(shuffle), reconnect
    rest = servers[prefix.end() :].strip()
    if not rest.startswith("("):
        addresses, _, query = rest.partition("?")
    elif bracketed := _BRACKETED.fullmatch(rest):
        addresses, query = bracketed[1], bracketed[2] or ""
    else:
        raise ValueError("a failover address reads failover:(first,second)?option=value")
    if "@" in query:  # What looks like an option's name may then be a piece of a password.
        raise ValueError("no failover option holds an @; in a login, write ? as %3F")
    randomize, numbers = _read_options(query)
    if None not in (randomize, shuffle) and randomize != shuffle:
        raise ValueError("randomize in the address contradicts shuffle=")
    if numbers and reconnect is not None:
        raise ValueError("give the reconnect policy in the address or as reconnect=, not both")
    # Unless told otherwise a Java client shuffles, and whoever wrote the address counts on that.
    return addresses, False not in (randomize, shuffle), reconnect or _policy(numbers)


def _read_options(query: str) -> tuple[bool | None, dict[str, int]]:
    randomize, numbers, seen = None, {}, set()
    for text in filter(str.strip, re.split("&(?:amp;)?", query)):  # It often comes out of XML.
        if (option := _OPTION.fullmatch(text)) is None:
            raise ValueError("an option of the failover address is not name=value")
        name, key, value = option[1], option[1].lower(), option[2].strip().lower()
        if key in seen:
            raise ValueError(f"the failover option {name} is given twice")
        seen.add(key)
        if key == "randomize" and value in ("true", "false"):
            randomize = value == "true"
        elif key in _NUMERIC and _NUMBER.fullmatch(value):
            numbers[key] = int(value)
        elif (key, value) != ("useexponentialbackoff", "true"):
            raise ValueError(
                f"the failover option {name} is not supported, or not with this value: there are "
                "randomize, maxReconnectAttempts, initialReconnectDelay, maxReconnectDelay and "
                "useExponentialBackOff=true"
            )
    return randomize, numbers


def _policy(numbers: dict[str, int]) -> Reconnect | None:
    attempts, default = numbers.get("maxreconnectattempts", -1), Reconnect()
    if attempts == 0:
        return None
    delays = [numbers[key] / 1000 for key in _NUMERIC[1:] if key in numbers]
    if delays != sorted(delays) or any(delay <= 0 for delay in delays):
        raise ValueError("initialReconnectDelay must be from 1 ms up to maxReconnectDelay")
    return Reconnect(
        initial=True,  # As in ActiveMQ's own client.
        max_attempts=None if attempts < 0 else attempts,
        min_delay=delays[0] if _NUMERIC[1] in numbers else min([default.min_delay, *delays]),
        max_delay=delays[-1] if _NUMERIC[2] in numbers else max([default.max_delay, *delays]),
    )
