from datetime import datetime

from ray_notify.campaigns.schedule import group_zones_by_clock


def test_zones_share_a_group_only_if_their_clocks_change_together():
    groups = group_zones_by_clock(datetime(2027, 3, 26, 9))
    assert groups["Europe/London"] == groups["Europe/Lisbon"] != groups["Africa/Abidjan"]
