"""Reads an audience in bounded ranges of user keys."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple, Self

from ray_notify.campaigns.conditions import ConditionMatcher, Selection, evaluate_conditions
from ray_notify.model.campaigns import Audience
from ray_notify.store.postgres import Executor, Record, fetch_one, format_pg_array
from ray_notify.store.queries import Queries

sql = Queries("audiences")

AUDIENCE_BATCH_SIZE = 65_536


class AudienceRange(NamedTuple):
    """Parameters $1 to $5 of the queries that read an audience's members."""

    topic: str | None
    upload_key: int | None
    after_key: int
    until_key: int
    # The keys of the users who meet the conditions, as a Postgres array literal. None if there are no conditions.
    matching_keys: str | None


class AudienceSource(NamedTuple):
    topic: str | None
    upload_key: int | None
    matchers: list[ConditionMatcher]

    @classmethod
    def from_audience(cls, audience: Audience, upload_row: Record | None) -> Self:
        """`upload_row` is the audience's row of `uploads`, or None if the audience has no upload."""
        key = None
        if audience.upload is not None:
            assert upload_row, (
                f"the upload {audience.upload} is missing, and a key of None would select all users"
            )
            key = upload_row["key"]
        return cls(audience.topic, key, list(map(ConditionMatcher, audience.where)))

    async def fetch_range_end(self, db: Executor, after_key: int, last_key: int, batch_size: int) -> int:
        arguments = self.topic, self.upload_key, after_key, last_key, batch_size
        return int(await db.fetchval(sql.find_range_end, *arguments))

    async def iter_ranges(self, db: Executor, batch_size: int) -> AsyncIterator[tuple[int, int]]:
        """Yield ranges (after_key, until_key] that each contain at most `batch_size` candidates."""
        after_key, last_key = 0, await db.fetchval(sql.get_max_user_key)
        while after_key < last_key:
            until_key = await self.fetch_range_end(db, after_key, last_key, batch_size)
            yield after_key, until_key
            after_key = until_key

    async def fetch_values(self, db: Executor, query: str, *arguments: Any) -> list[Any]:
        """Run `query`, with `{columns}` replaced by one `aggregate_condition_values` for each condition.

        Returns the arrays of the result's only row, with empty lists in place of NULL.
        """
        attributes = [matcher.attribute for matcher in self.matchers]
        columns = ", ".join(
            sql.aggregate_condition_values.format(number=index + 1) for index in range(len(attributes))
        )
        row = await fetch_one(db, query.format(columns=columns), attributes, *arguments)
        return [array if row[0] and array else [] for array in row]

    async def evaluate_values(self, keys: Sequence[int], columns: Sequence[str]) -> Selection:
        """Runs in a thread, so that the API's event loop keeps serving urgent requests."""
        return await asyncio.to_thread(evaluate_conditions, self.matchers, keys, columns)

    async def evaluate_range(
        self, db: Executor, after_key: int, until_key: int, stride: int = 1
    ) -> Selection:
        arguments = self.topic, self.upload_key, after_key, until_key, stride
        return await self.evaluate_values(*await self.fetch_values(db, sql.list_candidate_values, *arguments))

    async def select_range(
        self, db: Executor, after_key: int, until_key: int, stride: int = 1
    ) -> tuple[AudienceRange, int]:
        """Evaluate one user in every `stride`. Also returns the number excluded for an unreadable value."""
        if not self.matchers:
            return AudienceRange(self.topic, self.upload_key, after_key, until_key, None), 0
        selection = await self.evaluate_range(db, after_key, until_key, stride)
        keys = format_pg_array(selection.keys)
        audience_range = AudienceRange(self.topic, self.upload_key, after_key, until_key, keys)
        return audience_range, len(selection.unreadable_values)
