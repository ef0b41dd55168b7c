from datetime import UTC, date, datetime

import pytest

from ray_notify_client.model.campaigns import Broadcast
from ray_notify_client.model.requests import Notification

EXPECTED_TIME = datetime(2027, 3, 14, 9, tzinfo=UTC)


@pytest.mark.parametrize(
    "value",
    [
        "2027-03-14T10:00:00+01:00",
        "2027-03-14 09:00:00 UTC",
        "Sun, 14 Mar 2027 09:00:00 GMT",
        EXPECTED_TIME,
        EXPECTED_TIME.timestamp(),
        str(int(EXPECTED_TIME.timestamp()) * 1000),
    ],
)
def test_a_time_is_read_in_any_unambiguous_form(value):
    assert Notification(to="ann", template="receipt", send_at=value).send_at == EXPECTED_TIME


@pytest.mark.parametrize("value", ["20270314", "2027-03-14", date(2027, 3, 14), "2027", 900, 20270314, True])
@pytest.mark.parametrize("field", ["start_at", "local_time"])
def test_a_value_without_a_time_of_day_is_rejected(field, value):
    with pytest.raises(ValueError, match=r"no time of day|must be a date"):
        Broadcast(template="offer", **{field: value})
