"""Parses and applies the setting `allow_list`, whose entries are user ids, addresses and "@domain"s."""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from ray_notify.model.addresses import get_address_key, normalise_contact, normalise_email
from ray_notify_client.values.text import clean_text, remove_invisible_characters


class AllowList(NamedTuple):
    user_ids: frozenset[str]
    addresses: frozenset[str]  # by `get_address_key`, with the "@domain"s

    def is_address_allowed(self, address: str, owner_id: str | None) -> bool:
        """A listed id allows only the addresses that this user has."""
        address = get_address_key(address)
        domain = "@" + address.rpartition("@")[2]
        return address in self.addresses or domain in self.addresses or owner_id in self.user_ids


@lru_cache(maxsize=8)
def parse_allow_list(entries: tuple[str, ...], default_country: str | None) -> AllowList:
    """An entry can be an id and an address at once, so each is kept both as written and normalized."""
    addresses = set(entries)
    for entry in map(clean_text, entries):
        with suppress(ValueError):
            if entry.startswith("@"):
                addresses.add(normalise_email(f"x{entry}").removeprefix("x"))
            else:
                addresses.add(normalise_contact(entry, default_country))
    return AllowList(
        frozenset(map(remove_invisible_characters, entries)), frozenset(map(get_address_key, addresses))
    )
