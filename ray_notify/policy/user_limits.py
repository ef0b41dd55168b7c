"""The per-user limits that a notification counts against."""

from typing import NamedTuple

from ray_notify.model.channels import Channel, get_traits
from ray_notify.model.field_types import WindowLimit
from ray_notify.model.settings import Settings


class LimitRule(NamedTuple):
    name: str  # part of the Redis key, so rules with the same name share their counts
    limits: tuple[WindowLimit, ...]
    reason: str


def get_refundable_rules(settings: Settings, category_name: str, template: str) -> list[LimitRule]:
    """Return the rules that are refunded if nothing was sent, and rebuilt from the ledger if Redis loses them."""
    category = settings.get_category(category_name)
    rules = []
    if category.throttle:
        rules.append(LimitRule(f"t:{template}", (category.throttle,), "throttled"))
    if category.budget:
        scope = category_name if category.own_budget else category.lane
        rules.append(LimitRule(f"b:{scope}", (category.budget,), "budget"))
    return rules


def get_user_rules(settings: Settings, category_name: str, template: str) -> list[LimitRule]:
    """Each category has its own safety limit, so that a runaway loop in another cannot block a login code."""
    budget, safety_limits = settings.get_category(category_name).budget, settings.limits.fuse
    is_budget_stricter = all(
        budget and budget.max_count <= limit.max_count and budget.window >= limit.window
        for limit in safety_limits
    )
    safety_rules = [] if is_budget_stricter else [LimitRule(f"f:{category_name}", safety_limits, "fuse")]
    return safety_rules + get_refundable_rules(settings, category_name, template)


def get_address_rule(settings: Settings, category_name: str, channel: Channel) -> LimitRule | None:
    limit = settings.get_category(category_name).address_limit
    if not limit or get_traits(channel).uses_devices:
        return None
    return LimitRule(f"a:{category_name}", (limit,), "address_limit")


def get_duplicate_rule(settings: Settings, campaign: int) -> LimitRule:
    """One message for each email address or number, however many users of the audience have it."""
    return LimitRule(f"d:{campaign}", (WindowLimit(1, settings.retention.history),), "duplicate_address")
