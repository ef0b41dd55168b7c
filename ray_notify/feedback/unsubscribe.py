"""Reads and changes the preferences that an unsubscribe link gives access to."""

from collections.abc import Collection
from typing import NamedTuple

from ray_notify.feedback.delivery_events import build_annotation
from ray_notify.feedback.receiver import FeedbackReceiver
from ray_notify.model.channels import DEVICE_CHANNELS, EMAIL, Channel, get_traits
from ray_notify.model.errors import ConflictError
from ray_notify.model.settings import Settings
from ray_notify.model.signing import AttemptReference, UnsubscribeClaims
from ray_notify.policy.consent import ConsentState
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import Connection, Executor, fetch_one
from ray_notify.users import address_choices, preferences
from ray_notify.users.preferences import ConsentChoice, get_allowed_by_category
from ray_notify.users.repository import run_in_transaction


class PreferenceOption(NamedTuple):
    channel: Channel
    category: str
    enabled: bool

    @property
    def key(self) -> str:
        return f"{self.channel}:{self.category}"

    @property
    def applies_to_link_address(self) -> bool:
        return get_traits(self.channel).has_unsubscribe_link


class PreferencePage(NamedTuple):
    address: str | None  # masked; None if no user, named or anonymous, has it any longer
    subscribed: bool  # some bulk email could still be sent to the address
    options: list[PreferenceOption]
    user_keys: list[int]  # the users whose choices the page changes, in addition to those of the address


async def get_preference_page(
    db: Executor, settings: Settings, subscriber: UnsubscribeClaims
) -> PreferencePage:
    """The email options are those of the address. Device options appear if exactly one user has the address.

    There are no SMS options: that opt-in must come from the owner of the number, and an email can be forwarded.
    """
    bulk = {name: category for name, category in settings.categories.items() if not category.is_urgent}
    address_state = ConsentState(
        *await fetch_one(db, address_choices.sql.get_consent, subscriber.fingerprint)
    )
    allowed = {EMAIL.name: get_allowed_by_category(settings, EMAIL.name, address_state)}
    subscribed = any(allowed[EMAIL.name][name] for name in bulk)
    owners = await db.fetch(preferences.sql.list_owners, subscriber.fingerprint)
    if not owners:
        return PreferencePage(None, subscribed, [], [])

    users = [owner for owner in owners if owner["named"]]
    users = [user for user in users if user["user_key"] == subscriber.user_key] or users
    user_keys = [user["user_key"] for user in users]
    if len(users) == 1:
        state = ConsentState(user_choices=users[0]["preferences"])
        for traits in DEVICE_CHANNELS:
            allowed[traits.name] = get_allowed_by_category(settings, traits.name, state)
    elif not users and (recipient := await db.fetchrow(preferences.sql.get_user, subscriber.user_key)):
        user_keys = [recipient["key"]]
        if recipient["named"]:  # the request had both this address and a user id
            state = address_state._replace(user_choices=recipient["preferences"])
            allowed[EMAIL.name] = get_allowed_by_category(settings, EMAIL.name, state)
    options = [
        PreferenceOption(channel, name, allowed[channel][name])
        for name, category in bulk.items()
        for channel in allowed
        if channel in category.channels and settings.list_gateways(channel)
    ]
    address = owners[0]["value"]
    return PreferencePage(f"{address[0]}•••@{address.rpartition('@')[2]}", subscribed, options, user_keys)


async def unsubscribe_by_link(
    backend: Backend, receiver: FeedbackReceiver, subscriber: UnsubscribeClaims
) -> None:
    await preferences.unsubscribe_recipient(backend, subscriber, "link")
    await _record_unsubscribe(receiver, subscriber)


async def save_choices(
    backend: Backend,
    receiver: FeedbackReceiver,
    subscriber: UnsubscribeClaims,
    initial_keys: Collection[str],
    submitted_keys: Collection[str],
) -> None:
    """Store the difference between the options that were checked initially and those that were submitted.

    An unchanged option keeps its stored value, so that a stale page undoes no later opt-out.
    """
    settings = backend.settings

    async def store_changed_choices(db: Connection) -> list[PreferenceOption]:
        page = await get_preference_page(db, settings, subscriber)
        if page.address is None:
            raise ConflictError("these preferences no longer exist")
        changed = {
            option.key: option
            for option in page.options
            if (option.key in initial_keys) != (option.key in submitted_keys)
        }
        notification_id = subscriber.notification_id if subscriber.user_key in page.user_keys else None
        for option in page.options:
            lane_key = f"{option.channel}:{settings.get_category(option.category).lane}"
            # The category that is named after a lane is the default for the whole lane. When it changes, the
            # lane's other categories are stored with their current values, so that they do not follow it.
            if option.key in changed or lane_key in changed:
                enabled = option.key in submitted_keys if option.key in changed else option.enabled
                choice = ConsentChoice(option.channel, option.category, enabled, "page", notification_id)
                fingerprint = subscriber.fingerprint if option.applies_to_link_address else None
                await preferences.record_choice(db, settings, choice, page.user_keys, fingerprint)
        return list(changed.values())

    changed_options = await run_in_transaction(backend, store_changed_choices)
    if any(option.applies_to_link_address and option.key not in submitted_keys for option in changed_options):
        await _record_unsubscribe(receiver, subscriber)


async def _record_unsubscribe(receiver: FeedbackReceiver, subscriber: UnsubscribeClaims) -> None:
    reference = AttemptReference(subscriber.notification_id, 0, 0)
    await receiver.record_events([build_annotation(reference, EMAIL.number, "unsubscribed")])
