from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies as st
from pydantic import ValidationError

from ray_notify.model.channels import LANES
from ray_notify.model.messages import SendResult, SendResultKind
from ray_notify.model.settings import Limits, Settings
from ray_notify.model.states import State
from ray_notify.policy import outcome
from ray_notify.policy.transitions import get_transition_for_result

CATEGORIES = Settings(simulate=True).categories
send_results = st.builds(
    SendResult,
    kind=st.sampled_from(SendResultKind),
    scope=st.sampled_from(["address", "connection", "gateway"]),
    retry_after=st.sampled_from([0, 1, 30, 5000]),
    recommended_delay=st.sampled_from([0, 900]),
)


def build_new_row(category, channel=0):
    return SimpleNamespace(
        lane=LANES.index(category.lane), channel=channel, step=0, attempts=0, expires_at=category.ttl
    )


@given(
    st.sampled_from(list(CATEGORIES.values())),
    st.lists(send_results, max_size=30),
    st.booleans(),
    st.randoms(),
)
def test_any_result_sequence_respects_attempts_ttl_and_retry_after(category, results, outage, rng):
    row, now = build_new_row(category), 0.0
    for result in results:
        transition = get_transition_for_result(result, row, category, Limits(), now, rng, outage=outage)
        row.attempts += transition.attempted
        assert row.attempts <= category.attempts
        assert transition.state is not State.DELIVERED
        if result.kind is SendResultKind.UNKNOWN:
            assert transition.state is State.UNKNOWN
        if result.kind in (
            SendResultKind.CONFIG,
            SendResultKind.SUSPECT,
            SendResultKind.THROTTLE,
            SendResultKind.UNSENT,
        ):
            assert not transition.attempted and transition.state in (State.HELD, State.EXPIRED)
        if transition.due_at is None:
            break
        assert now + result.retry_after <= transition.due_at < category.ttl
        now, row.step = transition.due_at, row.step + 1


@pytest.mark.parametrize(("attempts", "max_backoff"), [(0, 20), (1, 40), (4, 320)])
def test_backoff_is_full_jitter(attempts, max_backoff):
    category, rng = CATEGORIES["transactional"], Random(1)
    row = build_new_row(category)
    row.attempts = attempts
    delays = sorted(
        get_transition_for_result(
            SendResult(SendResultKind.RETRY), row, category, Limits(), 0, rng, outage=False
        ).due_at
        for _ in range(1000)
    )
    assert [round(delays[n] / max_backoff, 1) for n in (0, 500, 999)] == [0, 0.5, 1]


def test_a_recommended_delay_applies_to_bulk_but_not_to_a_login_code():
    def get_due_time(category_name):
        category, result = CATEGORIES[category_name], SendResult(SendResultKind.RETRY, recommended_delay=900)
        return get_transition_for_result(
            result, build_new_row(category), category, Limits(), 0, Random(1), outage=False
        ).due_at

    assert get_due_time("otp") <= 1 and get_due_time("marketing") >= 900


ledger_events = st.builds(
    outcome.LedgerEvent,
    notification=st.just(1),
    address=st.integers(1, 2),
    step=st.integers(0, 3),
    state=st.sampled_from(State),
    from_feedback=st.booleans(),
    attempts=st.just(1),
    channel=st.just(0),
    gateway=st.just("g"),
    reason=st.just(""),
)


@given(st.lists(ledger_events, min_size=1, max_size=10), st.randoms())
def test_an_outcome_does_not_depend_on_event_order_or_duplicates(events, rng):
    shuffled = events + rng.choices(events, k=3)
    rng.shuffle(shuffled)
    assert outcome.compute_outcome(shuffled) == outcome.compute_outcome(events)


@given(st.lists(ledger_events, max_size=10), ledger_events)
def test_only_a_bounce_of_the_same_attempt_overrides_a_receipt(events, receipt):
    receipt = receipt._replace(state=State.DELIVERED, from_feedback=True)
    has_bounce = any(
        event.is_bounce and (event.address, event.step) == (receipt.address, receipt.step) for event in events
    )
    assert has_bounce or outcome.compute_outcome([*events, receipt]) == State.DELIVERED


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"categories": {"otp": {"attempts": 20}}}, r"20 attempts can wait 1s \+ 2s \+ 4s \+ 5s.* ttl 1m"),
        ({"retention": {"dead_letters": "60d"}}, "dead_letters 60d > retention.history 30d"),
        ({"retention": {"dead_letters": "1h"}}, "ttl 24h > retention.dead_letters 1h"),
        (
            {"categories": {"transactional": {"attempts": 20, "retry_cap": "1h"}}},
            "request_keys 24h < 4 x",
        ),
    ],
)
def test_inconsistent_settings_are_rejected_with_the_conflicting_values(keys, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        Settings(simulate=True, **keys)
