"""Rejects an audience that is probably a mistake, because it has a misspelt name or ambiguous values."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import orjson

from ray_notify.campaigns.audiences import AUDIENCE_BATCH_SIZE, AudienceSource, sql
from ray_notify.campaigns.conditions import ConditionMatcher, UnreadableValue, is_blank
from ray_notify.campaigns.upload_summary import format_count
from ray_notify.model.campaigns import Audience
from ray_notify.model.errors import InvalidError
from ray_notify.model.validation import format_suggestion
from ray_notify.store.postgres import Executor
from ray_notify_client.model.conditions import check_new_condition

_MAX_SUGGESTION_CANDIDATES = 10_000
_MAX_QUOTE_LENGTH = 60  # characters of a condition or value that an error message repeats
_SEARCH_BATCH_SIZE = 4096  # small, because the first batch usually contains every operand
_ALLOW_UNKNOWN_HINT = (
    "If that is intended, allow values that nobody has yet (--allow-unknown, or audience.allow_unknown)"
)


class _ValueSearch:
    """Searches users' values for one condition's attribute, and for each of its operands."""

    def __init__(self, matcher: ConditionMatcher) -> None:
        self._matcher = matcher
        self._missing_operands = set(matcher.operands)
        self._seen_values: set[str] = set()

    @property
    def is_complete(self) -> bool:
        return bool(self._seen_values) and not self._missing_operands

    def add_values(self, values: Iterable[Any]) -> None:
        for value in values:
            if self.is_complete:
                return
            if is_blank(value):
                continue
            if len(self._seen_values) < _MAX_SUGGESTION_CANDIDATES:
                self._seen_values.update(map(str, value) if isinstance(value, list) else [str(value)])
            with suppress(ValueError):
                self._missing_operands -= self._matcher.find_equal_operands(value)

    async def describe_missing(self, db: Executor) -> str:
        text, attribute = self._matcher.text[:_MAX_QUOTE_LENGTH], self._matcher.attribute[:_MAX_QUOTE_LENGTH]
        if not self._seen_values:
            names = await db.fetchval(sql.list_attribute_names, _MAX_SUGGESTION_CANDIDATES)
            hint = format_suggestion(attribute, {*names, "locale", "timezone"} - {attribute})
            return f"{text!r}: no user has the attribute {attribute!r}{hint}"
        operand = min(self._missing_operands, key=self._matcher.operands.index)[:_MAX_QUOTE_LENGTH]
        candidates = (value[:_MAX_QUOTE_LENGTH] for value in self._seen_values)
        hint = await asyncio.to_thread(format_suggestion, operand, candidates)
        return f"{text!r}: no user's {attribute} is {operand!r}{hint}"


async def check_audience(db: Executor, audience: Audience, source: AudienceSource) -> int | None:
    """Raise InvalidError for a bad audience. Returns the member count if the checks computed it, else None."""
    for condition in audience.where:
        check_new_condition(condition)
    if audience.topic is not None and not audience.allow_unknown:
        await _check_topic_exists(db, audience.topic)
    can_be_unreadable = any(matcher.can_be_unreadable for matcher in source.matchers)
    member_count = await count_audience(db, source) if can_be_unreadable else None
    if source.matchers and not audience.allow_unknown:
        await _check_values_exist(db, source)
    return member_count


async def count_audience(db: Executor, source: AudienceSource) -> int:
    """Count the members. Raises InvalidError if a user has an unreadable value and meets all other conditions."""
    member_count = 0
    unreadable_counts: Counter[str] = Counter()
    examples: dict[str, UnreadableValue] = {}
    async for key_range in source.iter_ranges(db, AUDIENCE_BATCH_SIZE):
        if not source.matchers:
            member_count += await db.fetchval(
                sql.count_candidates, source.topic, source.upload_key, *key_range
            )
            continue
        selection = await source.evaluate_range(db, *key_range)
        member_count += len(selection.keys)
        unreadable_counts.update(unreadable.condition for unreadable in selection.unreadable_values)
        examples |= {unreadable.condition: unreadable for unreadable in selection.unreadable_values}
    for condition, user_count in unreadable_counts.most_common(1):
        _, value, cause = examples[condition]
        raise InvalidError(
            f"{condition[:_MAX_QUOTE_LENGTH]!r} cannot read the value of {format_count(user_count, 'user')}: "
            f"{str(value)[:_MAX_QUOTE_LENGTH]!r} {cause}. Correct those values, or exclude them with a != condition"
        )
    return member_count


async def _check_topic_exists(db: Executor, topic: str) -> None:
    if not await db.fetchval(sql.has_subscribers, topic):
        candidates = await db.fetchval(sql.list_adjacent_topics, topic, _MAX_SUGGESTION_CANDIDATES)
        hint = format_suggestion(topic, candidates)
        raise InvalidError(f"no user follows the topic {topic!r}{hint}. {_ALLOW_UNKNOWN_HINT}")


async def _check_values_exist(db: Executor, source: AudienceSource) -> None:
    """Searches all users, because a value that occurs only outside the topic or upload is not misspelt."""
    searches = list(map(_ValueSearch, source.matchers))
    all_users = source._replace(topic=None, upload_key=None)

    def search_columns(columns: Sequence[str]) -> None:
        for search, column in zip(searches, columns, strict=False):  # an empty range has no columns
            search.add_values(map(orjson.loads, set(column.split("\n"))))

    async for key_range in all_users.iter_ranges(db, _SEARCH_BATCH_SIZE):
        _, columns = await all_users.fetch_values(db, sql.list_candidate_values, None, None, *key_range, 1)
        await asyncio.to_thread(search_columns, columns)
        if all(search.is_complete for search in searches):
            return
    causes = [await search.describe_missing(db) for search in searches if not search.is_complete]
    raise InvalidError(f"{'; '.join(causes)}. {_ALLOW_UNKNOWN_HINT}")
