"""Lists, previews, replays and purges dead letters."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import batched, chain
from typing import Any

from ray_notify.catalog.published import Catalog
from ray_notify.intake.accept import Accepted
from ray_notify.intake.outbox_dead_letters import read_dead_letter_text
from ray_notify.intake.outbox_rows import (
    OutboxRow,
    format_dead_letter_cause,
    has_secret_params,
    parse_json_object,
    submit_outbox_rows,
)
from ray_notify.model.dead_letters import (
    Letter,
    LetterFilter,
    LetterGroup,
    LetterItem,
    LetterPage,
    LetterPreview,
    Purged,
    PurgeRequest,
    Replayed,
    ReplayRequest,
)
from ray_notify.model.errors import InvalidError, NotFoundError, NotifyError
from ray_notify.model.states import State
from ray_notify.model.validation import MAX_INT64
from ray_notify.outcomes.slices import Slice
from ray_notify.outcomes.transaction import SliceTransaction, begin_slice_transaction
from ray_notify.policy.fallback import FALLBACK_CANCELLED
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import Record
from ray_notify.store.queries import Queries

sql = Queries("dead_letters")

_SLICE_BATCH_SIZE = 8  # kept small, because one transaction locks all of these slices


def _get_filter_values(filters: LetterFilter) -> list[Any]:
    values = (getattr(filters, name) for name in LetterFilter.model_fields)
    return [value.timestamp() if isinstance(value, datetime) else value for value in values]


async def _fetch_matching(backend: Backend, query: str, filters: LetterFilter, *args: object) -> list[Record]:
    query = query.format(matching=sql.match_filter)
    return await backend.general_pool.fetch(query, *_get_filter_values(filters), *args)


async def fetch_dead_letter_groups(backend: Backend, filters: LetterFilter) -> list[LetterGroup]:
    """Group by source, origin and cause, and return the 1,000 largest groups."""
    return [LetterGroup(**record) for record in await _fetch_matching(backend, sql.list_groups, filters)]


async def fetch_dead_letters(backend: Backend, page: LetterPage) -> list[Letter]:
    records = await _fetch_matching(backend, sql.list_dead_letters, page, page.before, page.limit)
    return [Letter(**record) for record in records]


async def build_dead_letter_preview(backend: Backend, catalog: Catalog, id: int) -> LetterPreview:
    letters = await fetch_dead_letters(backend, LetterPage(ids=[id])) if 0 <= id <= MAX_INT64 else None
    if not letters or not (content := await backend.general_pool.fetchrow(sql.get_content, id)):
        raise NotFoundError(f"no dead letter {id}")
    letter, items, replayable = letters[0], [], True
    if letter.source == "delivery":
        replayable = bool(content["is_replayable"])
        deliveries = await backend.general_pool.fetch(sql.list_first_deliveries, id)
        items = [
            LetterItem(notification=str(notification), user=user, state=State(state).label, params=params)
            for notification, user, state, params in deliveries
        ]
    elif letter.source == "outbox":
        await catalog.refresh_templates()
        fields = parse_json_object(read_dead_letter_text(backend, content["text"])) or {}
        replayable = bool(fields) and not has_secret_params(backend.settings, catalog, fields)
        # If the template is unknown, any param may be secret.
        can_show_params = replayable and letter.template in catalog.templates
        params = fields["params"] if can_show_params and isinstance(fields.get("params"), dict) else None
        items = [LetterItem(notification=None, user=content["user_id"], state=None, params=params)]
    return LetterPreview(**dict(letter), replayable=replayable, items=items)


async def purge_dead_letters(backend: Backend, request: PurgeRequest) -> Purged:
    if not request.everything and all(value is None for value in _get_filter_values(request)):
        raise InvalidError("choose letters with a filter, or ask for all of them")
    max_id = await backend.general_pool.fetchval(sql.get_max_id)
    last_id, purged_count = 0, 0
    while True:
        ((last_id, size),) = await _fetch_matching(backend, sql.purge_batch, request, last_id, max_id)
        if last_id is None:
            return Purged(purged=purged_count)
        purged_count += size


async def replay_dead_letters(
    backend: Backend,
    catalog: Catalog,
    request: ReplayRequest,
    on_progress: Callable[[Replayed], None] = lambda _: None,
) -> Replayed:
    """Requeue the matching letters, with due times spaced at `request.rate`. Safe to interrupt and to repeat."""
    await catalog.refresh_templates()
    replay = _DeadLetterReplay(backend, catalog, request.rate)
    max_id = await backend.general_pool.fetchval(sql.get_max_id)
    cursor = 0, 0
    while letters := await _fetch_matching(backend, sql.list_replay_batch, request, *cursor, max_id):
        await replay.replay_batch(letters)
        cursor = letters[-1]["slice"], letters[-1]["id"]
        on_progress(replay.result)
    return replay.result


class _DeadLetterReplay:
    def __init__(self, backend: Backend, catalog: Catalog, rate: float) -> None:
        self.result = Replayed()
        self._backend, self._catalog, self._rate = backend, catalog, rate
        self._next_due_at = 0.0

    async def replay_batch(self, letters: Sequence[Record]) -> None:
        letters_by_outbox, webhook_due_times = defaultdict(list), {}
        for letter in letters:
            if letter["source"] == "outbox":
                letters_by_outbox[letter["origin"]].append(letter)
            elif letter["source"] == "webhook":
                webhook_due_times[letter["id"]] = self._reserve_due_time(letter["size"])
                self.result.replayed += letter["size"]
        await self._backend.general_pool.execute(
            sql.schedule_webhook_replays, list(webhook_due_times), list(webhook_due_times.values())
        )
        for outbox_name, outbox_letters in letters_by_outbox.items():
            await self._resubmit_outbox_rows(outbox_name, outbox_letters)
        slice_ids = sorted({letter["slice"] for letter in letters if letter["source"] == "delivery"})
        for chunk in batched(slice_ids, _SLICE_BATCH_SIZE, strict=False):
            letter_ids = [letter["id"] for letter in letters if letter["slice"] in chunk]
            await self._requeue_deliveries(chunk, letter_ids)

    def _reserve_due_time(self, item_count: int) -> float:
        """Return the next free due time, and advance it by the time that `item_count` items take at the rate."""
        now = time.time()
        due_at = max(self._next_due_at, now)
        self._next_due_at = due_at + item_count / self._rate
        self.result.seconds = round(due_at - now, 1)
        return due_at

    async def _resubmit_outbox_rows(self, outbox_name: str, letters: list[Record]) -> None:
        """Rows keep their insertion time, so that a cancellation made since then still applies to them."""
        backend, letter_ids, rows = self._backend, [], []
        for letter in letters:
            text = read_dead_letter_text(backend, letter["text"])
            fields = parse_json_object(text)
            if fields and not has_secret_params(backend.settings, self._catalog, fields):
                letter_ids.append(letter["id"])
                rows.append(OutboxRow(letter["outbox_row"], letter["asked_at"], letter["template"], text))
        first_due_at = self._reserve_due_time(0)
        rows = [row._replace(not_before=first_due_at + index / self._rate) for index, row in enumerate(rows)]
        results = await submit_outbox_rows(backend, self._catalog, outbox_name, rows)
        rejection_causes = {
            id: format_dead_letter_cause(result)
            for id, result in zip(letter_ids, results, strict=True)
            if isinstance(result, NotifyError)
        }
        new_indices = [
            index
            for index, result in enumerate(results)
            if isinstance(result, Accepted) and not result.replayed
        ]
        if new_indices:
            # In two steps, so that `result.seconds` is the due time of the last new notification.
            self._reserve_due_time(new_indices[-1])
            self._reserve_due_time(1)
        await backend.general_pool.executemany(sql.set_cause, rejection_causes.items())
        await backend.general_pool.execute(sql.delete_dead_letters, letter_ids - rejection_causes.keys())
        deleted_count = len(results) - len(rejection_causes)
        self.result.replayed += len(new_indices)
        self.result.skipped += deleted_count - len(new_indices)
        self.result.kept += len(letters) - deleted_count

    async def _requeue_deliveries(self, slice_ids: Sequence[int], letter_ids: list[int]) -> None:
        async with begin_slice_transaction(self._backend, slice_ids) as transaction:
            letters = await transaction.db.fetch(sql.lock_dead_letters, letter_ids)
            positions_by_slice: dict[int, dict[int, list[int]]] = defaultdict(dict)
            for id, slice_id, positions in letters:
                positions_by_slice[slice_id][id] = positions
            empty_ids, updates = [], []
            for slice_id, positions_by_letter in sorted(positions_by_slice.items()):
                slice = transaction.slices.get(slice_id)
                all_positions = list(chain.from_iterable(positions_by_letter.values()))
                resolved = self._requeue_slice(transaction, slice, all_positions) if slice else set()
                for id, positions in positions_by_letter.items():
                    remaining = [position for position in positions if position not in resolved]
                    self.result.kept += len(remaining)
                    if not remaining:
                        empty_ids.append(id)
                    elif len(remaining) < len(positions):
                        updates.append((id, remaining))
            await transaction.db.executemany(sql.set_positions, updates)
            await transaction.db.execute(sql.delete_dead_letters, empty_ids)

    def _requeue_slice(self, transaction: SliceTransaction, slice: Slice, positions: list[int]) -> set[int]:
        """Return the positions to remove from their letters: those requeued, cancelled or already sent."""
        skipped = {
            position
            for position in positions
            if slice.outcomes[position] >= State.CANCELLED
            or slice.channel_indices[position] == FALLBACK_CANCELLED
        }
        requeued = set(transaction.requeue_recipients(slice, positions, transaction.now))
        if requeued:
            # One row for each tenth of a second at the replay rate.
            for row in transaction.new_rows.pop().split_rows(max(int(self._rate / 10), 1)):
                due_at = self._reserve_due_time(len(row.positions))
                row.expires_at = row.expires_at and row.expires_at + due_at - row.due_at
                row.due_at = due_at
                transaction.new_rows.append(row)
        self.result.replayed += sum(position in requeued for position in positions)
        self.result.skipped += sum(position in skipped for position in positions)
        return requeued | skipped
