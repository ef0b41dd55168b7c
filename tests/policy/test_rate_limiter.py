from bisect import bisect_right

from hypothesis import given, strategies as st

from ray_notify.policy.rate_limiter import BURST_SECONDS, AdaptiveRateLimiter, RetryBudget

send_steps = st.lists(st.tuples(st.floats(0, 3), st.booleans(), st.booleans()), min_size=1, max_size=200)


def consume_available_units(limiter, now, urgent=False):
    limiter.advance_time(now, has_bulk_backlog=True)
    units = int(limiter.get_available_units(urgent))
    limiter.consume_tokens(units, urgent)
    return units


@given(rate=st.floats(0.5, 20_000), steps=send_steps)
def test_no_second_exceeds_the_rate_plus_burst_even_across_restarts(rate, steps):
    now, limiter, times, unit_counts = 0.0, AdaptiveRateLimiter(rate, 0, 0.0), [], []
    for interval, urgent, restart in steps:
        now += interval**3 / 9
        limiter = AdaptiveRateLimiter(rate, 0, now) if restart else limiter
        times.append(now)
        unit_counts.append(consume_available_units(limiter, now, urgent))
    for index, start in enumerate(times):
        units_in_second = sum(unit_counts[index : bisect_right(times, start + 1)])
        assert units_in_second <= rate + max(rate * BURST_SECONDS, 1) + 1e-6


def test_a_saturating_sender_reaches_the_rate():
    limiter = AdaptiveRateLimiter(5000, 0, 0)
    assert sum(consume_available_units(limiter, tick / 25) for tick in range(251)) >= 49_990


def test_a_throttle_halves_the_rate_once_for_a_burst_and_recovers_gradually():
    limiter = AdaptiveRateLimiter(1000, 0, 0)
    for _ in range(50):
        limiter.record_throttle(0, retry_after=2)
    assert consume_available_units(limiter, 1.9) == 0
    rates = []
    for tick in range(20, 60):
        limiter.advance_time(tick / 10, has_bulk_backlog=True)
        rates.append(limiter.get_rate(urgent=False))
    assert (rates[0], rates[-1]) == (500, 1000)
    assert rates == sorted(rates) and len(set(rates)) > 20


def test_the_ramp_slows_bulk_only():
    limiter = AdaptiveRateLimiter(10_000, 60, 0)
    limiter.advance_time(30, has_bulk_backlog=True)
    assert (round(limiter.get_rate(urgent=False)), limiter.get_rate(urgent=True)) == (5200, 10_000)
    limiter.advance_time(90, has_bulk_backlog=False)
    assert limiter.get_rate(urgent=False) == 200


def test_the_retry_budget_is_a_tenth_of_successes_with_a_minimum():
    retry_budget = RetryBudget(1000, 0)
    assert retry_budget.get_available_tokens(5) == 10
    retry_budget.consume_tokens(10)
    retry_budget.add_tokens(1000)
    assert retry_budget.get_available_tokens(5) == 100
