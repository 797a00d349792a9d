"""The tree of errors, and what they say about an outbound message."""

import pickle

import pytest
import trio

import moonlink
from moonlink import MoonlinkError, Outcome, Unconfirmed
from moonlink._common.errors import restate

ALSO = {
    "ConnectFailed": (),
    "AuthenticationFailed": (moonlink.ConnectFailed,),
    "TlsHandshakeFailed": (moonlink.ConnectFailed,),
    "Disconnected": (),
    "HeartbeatTimeout": (moonlink.Disconnected,),
    "HeartbeatBackpressure": (moonlink.Disconnected,),
    "ProtocolError": (moonlink.Disconnected,),
    "Unconfirmed": (moonlink.Disconnected,),
    "Timeout": (TimeoutError, trio.TooSlowError),
    "BudgetExceeded": (trio.WouldBlock,),
    "ClientClosed": (trio.ClosedResourceError,),
    "SubscriptionClosed": (trio.EndOfChannel,),
    "SlowConsumer": (),
    "NoResponders": (),
    "PermissionDenied": (),
    "MessageTooLarge": (),
    "BrokerError": (),
}


@pytest.mark.parametrize("name", ALSO)
def test_an_error_is_caught_by_its_bases(name):
    error = getattr(moonlink, name)("why")
    assert all(isinstance(error, base) for base in (MoonlinkError, *ALSO[name]))
    assert str(error) == "why"


def test_an_overflow_cannot_pass_for_a_clean_end():
    assert not issubclass(moonlink.SlowConsumer, trio.EndOfChannel)


def test_the_outcome_is_unknown_when_the_message_may_have_arrived():
    errors = [moonlink.Timeout(outcome=outcome) for outcome in (None, *Outcome)]
    unknown = {error.outcome for error in errors if error.outcome_unknown}
    assert unknown == {Outcome.UNKNOWN, Outcome.WRITTEN}


def test_unconfirmed_is_safe_to_repeat_only_with_nothing_in_doubt():
    assert Unconfirmed(not_sent=2).outcome is Outcome.NOT_SENT
    assert Unconfirmed(not_sent=2, in_doubt=1).outcome_unknown


@pytest.mark.parametrize("name", ALSO)
def test_each_victim_of_one_cause_gets_its_own_error(name):
    cause = getattr(moonlink, name)("why")
    cause.__cause__ = OSError()
    cause.add_note("for all")
    before = cause.outcome
    own = restate(cause, Outcome.WRITTEN)
    own.add_note("for one")
    assert (type(own), str(own), own.__cause__) == (type(cause), "why", cause.__cause__)
    assert (own.outcome, cause.outcome) == (Outcome.WRITTEN, before)
    assert (own.__notes__, cause.__notes__) == (["for all", "for one"], ["for all"])


@pytest.mark.parametrize(
    "error",
    [moonlink.Timeout("why", outcome=Outcome.WRITTEN), Unconfirmed("why", not_sent=1, in_doubt=2)],
)
def test_an_error_survives_pickling(error):
    twin = pickle.loads(pickle.dumps(error))
    assert (type(twin), str(twin), vars(twin)) == (type(error), "why", vars(error))
