from random import Random

from hypothesis import given, strategies as st

from ray_notify.gateway.mailbox import Mailbox
from ray_notify.queue.capacity import SUBQUEUES
from ray_notify.queue.rows import SendRow


def list_deliveries(segments):
    return [(row.slice_id, index) for row, indices in segments for index in indices]


@given(rate=st.integers(1, 3000), seed=st.integers())
def test_a_mailbox_is_bounded_and_dequeues_each_delivery_once_in_order(rate, seed):
    rng, mailbox = Random(seed), Mailbox(rate)
    added = {subqueue: [] for subqueue in SUBQUEUES}
    dequeued = {subqueue: [] for subqueue in SUBQUEUES}
    for slice_id in range(40):
        size, lane, attempts = rng.randint(1, 300), rng.randrange(3), rng.randrange(2)
        offered_row = SendRow(
            slice_id,
            lane,
            0,
            "t",
            "c",
            0,
            None,
            list(range(size)),
            addresses=[],
            gateway="ios",
            channel=0,
            attempts=attempts,
        )
        for row in mailbox.select_admissible([offered_row]):
            mailbox.add_row(row)
            added[row.subqueue] += [(slice_id, index) for index in range(size)]
        subqueue = rng.choice(SUBQUEUES)
        segments = mailbox.dequeue_segments(subqueue, rng.randint(1, 400))
        if rng.random() < 0.3:
            mailbox.requeue_segments(segments)
        else:
            dequeued[subqueue] += list_deliveries(segments)
        assert all(mailbox.sizes[subqueue] < mailbox.max_sizes[subqueue] + 300 for subqueue in SUBQUEUES)
    for subqueue in SUBQUEUES:
        remaining = mailbox.dequeue_segments(subqueue, mailbox.sizes[subqueue])
        assert dequeued[subqueue] + list_deliveries(remaining) == added[subqueue]
