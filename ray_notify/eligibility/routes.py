"""Reads users' live addresses, and caches the route for each combination of address properties."""

from collections.abc import Iterable, Sequence

from ray_notify.model.channels import Channel, get_traits
from ray_notify.model.gateways import AddressInfo
from ray_notify.model.settings import Settings
from ray_notify.policy.fallback import Route, select_route
from ray_notify.store.postgres import Executor, fetch_one, format_pg_array
from ray_notify.store.queries import Queries

sql = Queries("routing")

# A user's live addresses: their keys, and for each its encoded `AddressInfo`. The second tuple is equal for most
# users, so it serves as a cache key, and is decoded once for each distinct value instead of once for each user.
type Addresses = tuple[tuple[int, ...], tuple[str, ...]]
NO_ADDRESSES: Addresses = ((), ())


def _decode_address_info(text: str) -> AddressInfo:
    """Decode the text that routing.sql builds, such as "0ttios" or "2ftUS".

    It has the channel's number (one digit), `sends_receipts` and `is_recently_seen` ("t" or "f"), and then a device's
    gateway or a phone number's country.
    """
    channel, suffix = get_traits(int(text[0])), text[3:]
    gateway, country = (suffix, None) if channel.uses_devices else (None, suffix)
    return AddressInfo(
        channel, gateway, country, sends_receipts=text[1] == "t", is_recently_seen=text[2] == "t"
    )


async def fetch_addresses(
    db: Executor, settings: Settings, user_keys: list[int], channels: Iterable[Channel]
) -> dict[int, Addresses]:
    """By user key. A user with no live address on `channels` is absent."""
    channel_numbers = [get_traits(channel).number for channel in channels]
    columns = await fetch_one(
        db,
        sql.list_live_addresses,
        format_pg_array(user_keys),
        channel_numbers,
        settings.limits.token_freshness,
    )
    addresses: dict[int, Addresses] = {}
    for user_key, key, info in zip(*(column or () for column in columns), strict=True):
        existing = addresses.get(user_key)
        addresses[user_key] = ((*existing[0], key), (*existing[1], info)) if existing else ((key,), (info,))
    return addresses


async def find_erased_users(db: Executor, user_keys: list[int]) -> set[int]:
    return set(await db.fetchval(sql.find_erased_users, format_pg_array(user_keys))) if user_keys else set()


class RouteCache(dict[tuple[str, ...], Route]):
    """Maps a user's encoded address infos to their route, which is computed at the first look-up."""

    def __init__(
        self,
        settings: Settings,
        category: str,
        campaign: int,
        fallback_channels: Sequence[Channel],
        channel_index: int,
    ) -> None:
        self._arguments = (
            settings,
            settings.get_category(category),
            campaign,
            fallback_channels,
            channel_index,
        )

    def __missing__(self, address_infos: tuple[str, ...]) -> Route:
        route = self[address_infos] = select_route(
            *self._arguments, list(map(_decode_address_info, address_infos))
        )
        return route
