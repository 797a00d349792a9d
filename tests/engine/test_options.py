"""Option objects are frozen and keyword-only, and a bad one cannot be made."""

import ssl
from dataclasses import FrozenInstanceError, asdict, fields

import pytest

from moonlink import MailboxLimits, Reconnect, SendBudget, Tls

KINDS = [SendBudget, MailboxLimits, Reconnect, Tls]


def test_the_defaults():
    assert SendBudget().when_full == "wait"
    assert Reconnect() == Reconnect(
        max_attempts=None, min_delay=0.05, max_delay=2.0, initial=False, when_down="wait"
    )
    assert not any(asdict(Tls()).values())


@pytest.mark.parametrize("kind", KINDS)
def test_options_are_frozen_and_keyword_only(kind):
    with pytest.raises(TypeError, match="positional"):
        kind(1)
    with pytest.raises(FrozenInstanceError):
        setattr(kind(), fields(kind)[0].name, 1)


@pytest.mark.parametrize("value", [0, -1, 1.5, "1", True])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (SendBudget, "max_items"),
        (SendBudget, "max_bytes"),
        (MailboxLimits, "max_messages"),
        (MailboxLimits, "max_bytes"),
        (Reconnect, "max_attempts"),
    ],
)
def test_a_count_is_a_whole_number_from_one(kind, name, value):
    assert getattr(kind(**{name: 1}), name) == 1
    with pytest.raises(ValueError, match=name):
        kind(**{name: value})


@pytest.mark.parametrize("value", [0, -1, float("nan"), "1", None, True])
@pytest.mark.parametrize("name", ["min_delay", "max_delay"])
def test_a_delay_is_a_positive_number(name, value):
    with pytest.raises(ValueError, match=name):
        Reconnect(**{name: value})


def test_the_delays_must_be_in_order():
    assert Reconnect(min_delay=1, max_delay=1).max_delay == 1
    with pytest.raises(ValueError, match="above max_delay"):
        Reconnect(min_delay=2, max_delay=1)


@pytest.mark.parametrize(
    ("kind", "name", "choices"),
    [
        (SendBudget, "when_full", "'wait', 'reject'"),
        (Reconnect, "when_down", "'wait', 'reject'"),
        (MailboxLimits, "on_overflow", "'close', 'drop_oldest', 'drop_newest'"),
    ],
)
def test_a_wrong_choice_lists_the_right_ones(kind, name, choices):
    with pytest.raises(ValueError, match=f"{name} must be one of {choices}, not 'drop'"):
        kind(**{name: "drop"})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"server_name": ""}, "server_name"),
        ({"key_file": "key.pem"}, "needs cert_file"),
        ({"context": "default"}, "SSLContext"),
        ({"context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "ca_file": "ca.pem"}, "either"),
    ],
)
def test_tls_settings_that_make_no_sense_are_refused(options, reason):
    with pytest.raises(ValueError, match=reason):
        Tls(**options)


@pytest.mark.parametrize("verify_mode", [ssl.CERT_NONE, ssl.CERT_REQUIRED])
def test_a_context_must_verify_both_certificate_and_name(verify_mode):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    assert Tls(context=context).context is context
    context.check_hostname = False
    context.verify_mode = verify_mode
    with pytest.raises(ValueError, match="must verify"):
        Tls(context=context)
