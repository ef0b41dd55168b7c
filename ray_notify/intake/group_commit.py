"""Lets concurrent requests share a commit."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence

from ray_notify.catalog.published import Catalog
from ray_notify.intake.accept import Accepted, Submission, accept_notifications
from ray_notify.model.channels import LANES, Lane
from ray_notify.model.errors import NotifyError, OverloadedError
from ray_notify.model.ids import SLICE_SIZE
from ray_notify.store.backend import Backend

type IntakeResults = list[Accepted | NotifyError]
_MAX_PENDING_ITEMS = 20_000
# A request with at most this many submissions for a lane counts as a single send.
_MAX_SINGLE_SEND_SUBMISSIONS = 4


class GroupCommit[Item, Result]:
    """Commits together the items that arrived during the previous commit. `commit_batch` returns a result for each."""

    def __init__(self, commit_batch: Callable[[list[Item]], Awaitable[list[Result]]]) -> None:
        self._commit_batch = commit_batch
        self._pending_calls: deque[tuple[Sequence[Item], asyncio.Future[list[Result]]]] = deque()
        self._pending_item_count = 0
        self._worker: asyncio.Task[None] | None = None

    async def submit_items(self, items: Sequence[Item]) -> list[Result]:
        if self._pending_item_count >= _MAX_PENDING_ITEMS:
            raise OverloadedError("too many requests are waiting to be stored")
        future: asyncio.Future[list[Result]] = asyncio.get_running_loop().create_future()
        self._pending_calls.append((items, future))
        self._pending_item_count += len(items)
        self._worker = self._worker or asyncio.create_task(self._commit_pending_calls())
        return await future

    async def _commit_pending_calls(self) -> None:
        try:
            while self._pending_calls:
                calls, batch = [], list[Item]()
                while self._pending_calls and (
                    not batch or len(batch) + len(self._pending_calls[0][0]) <= SLICE_SIZE
                ):
                    items, future = self._pending_calls.popleft()
                    calls.append((slice(len(batch), len(batch) + len(items)), future))
                    batch += items
                await self._commit_and_resolve_futures(batch, calls)
                self._pending_item_count -= len(batch)
        finally:
            self._worker = None

    async def _commit_and_resolve_futures(
        self, batch: list[Item], calls: list[tuple[slice, asyncio.Future[list[Result]]]]
    ) -> None:
        try:
            results = await self._commit_batch(batch)
        except Exception as error:
            for _, future in calls:
                if not future.done():
                    future.set_exception(error)
            return
        for result_range, future in calls:
            if not future.done():
                future.set_result(results[result_range])


class IntakeWriter:
    """Stores submissions. Each lane commits single sends and batches separately, so that none delays another."""

    def __init__(self, backend: Backend, catalog: Catalog, notify_dispatcher: Callable[[], None]) -> None:
        self._backend, self._catalog, self._notify_dispatcher = backend, catalog, notify_dispatcher
        self._group_commits = {
            (lane, is_batch): GroupCommit(self._commit_batch) for lane in LANES for is_batch in (False, True)
        }

    async def submit_requests(self, submissions: Sequence[Submission]) -> IntakeResults:
        """Store the more urgent lanes first. An overloaded lane rejects only its own submissions."""
        if len(submissions) == 1:
            return await self._submit_to_lane(self._get_lane(submissions[0]), submissions)
        indices_by_lane = defaultdict(list)
        for index, submission in enumerate(submissions):
            indices_by_lane[self._get_lane(submission)].append(index)
        results: dict[int, Accepted | NotifyError] = {}
        for lane in sorted(indices_by_lane, key=LANES.index):
            indices = indices_by_lane[lane]
            lane_results = await self._submit_to_lane(lane, [submissions[index] for index in indices])
            results.update(zip(indices, lane_results, strict=True))
        return [results[index] for index in range(len(submissions))]

    def _get_lane(self, submission: Submission) -> Lane:
        """An unknown template counts as transactional: it may be a login code's that was just published."""
        request = submission.request
        template = self._catalog.templates.get(request.template)
        category = request.category or (template and template.category)
        return self._backend.settings.get_category(category).lane if category else "transactional"

    async def _submit_to_lane(self, lane: Lane, submissions: Sequence[Submission]) -> IntakeResults:
        is_batch = len(submissions) > _MAX_SINGLE_SEND_SUBMISSIONS
        try:
            return await self._group_commits[lane, is_batch].submit_items(submissions)
        except OverloadedError as error:
            return [error] * len(submissions)

    async def _commit_batch(self, batch: list[Submission]) -> IntakeResults:
        results = await accept_notifications(self._backend, self._catalog, batch)
        self._notify_dispatcher()
        return results
