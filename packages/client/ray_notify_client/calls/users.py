"""Client methods for users, devices, preferences, topics and timelines."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from ray_notify_client.base import BaseClient, build_path
from ray_notify_client.drivers import api_method
from ray_notify_client.encoding import drop_none
from ray_notify_client.model.channels import Channel
from ray_notify_client.model.timeline import Timeline
from ray_notify_client.model.users import (
    AddressExport,
    ConsentEvent,
    ConsentHistory,
    Device,
    Erasure,
    MembersChanged,
    Preferences,
    Revived,
    Topic,
    Topics,
    User,
    UserExport,
)
from ray_notify_client.retry import Steps


class UserChangeFields(TypedDict, total=False):
    email: str | None
    phone: str | None
    locale: str | None
    timezone: str | None
    quiet_hours: str | None
    attributes: Mapping[str, Any] | None


class UserCalls(BaseClient):
    @api_method
    def put_user(self, id: str, **changes: Unpack[UserChangeFields]) -> Steps[User]:
        """Create or update a user. Omitted fields keep their values, and None clears a field."""
        return self._request_json(User, "PUT", build_path("users", id), changes)

    @api_method
    def user(self, id: str) -> Steps[User]:
        return self._request_json(User, "GET", build_path("users", id))

    @api_method
    def export_user(self, id: str) -> Steps[UserExport]:
        return self._request_json(UserExport, "GET", build_path("users", id, "export"))

    @api_method
    def erase_user(self, id: str) -> Steps[Erasure]:
        """Erase a user. Opt-outs are retained under a hash of each address."""
        return self._request_json(Erasure, "DELETE", build_path("users", id))

    @api_method
    def export_address(self, address: str) -> Steps[AddressExport]:
        """Export all data about an email address or phone number, and about the users who have it."""
        path = build_path("addresses", "export")
        return self._request_json(AddressExport, "POST", path, {"address": address})

    @api_method
    def erase_address(self, address: str) -> Steps[Erasure]:
        """Erase an address and every user who has it. Its opt-outs are retained."""
        return self._request_json(Erasure, "POST", build_path("addresses", "erase"), {"address": address})

    @api_method
    def add_device(self, user: str, *, gateway: str, token: str, receipts: bool = False) -> Steps[Device]:
        """Register or refresh a device. A `token` that belongs to another user moves to `user`."""
        body = {"gateway": gateway, "token": token, "receipts": receipts}
        return self._request_json(Device, "POST", build_path("users", user, "devices"), body)

    @api_method
    def remove_device(self, user: str, token: str) -> Steps[None]:
        """Remove a device, which also stops its queued pushes."""
        return self._request_no_content("DELETE", build_path("users", user, "devices", token))

    @api_method
    def set_preference(
        self, user: str, channel: Channel, category: str, *, enabled: bool
    ) -> Steps[Preferences]:
        """Store an opt-in or opt-out. The category `*` means all categories outside the transactional lane."""
        path = build_path("users", user, "preferences", channel, category)
        return self._request_json(Preferences, "PUT", path, {"enabled": enabled})

    @api_method
    def preferences(self, user: str) -> Steps[Preferences]:
        return self._request_json(Preferences, "GET", build_path("users", user, "preferences"))

    @api_method
    def consent_history(self, user: str) -> Steps[list[ConsentEvent]]:
        history = yield from self._request_json(ConsentHistory, "GET", build_path("users", user, "consent"))
        return history.events

    @api_method
    def revive_address(self, address: str) -> Steps[bool]:
        """Reactivate an email address or phone number, and return whether it was marked dead."""
        path = build_path("addresses", "revive")
        return (yield from self._request_json(Revived, "POST", path, {"address": address})).revived

    @api_method
    def subscribe(self, user: str, topic: str) -> Steps[None]:
        return self._request_no_content("PUT", build_path("users", user, "topics", topic))

    @api_method
    def unsubscribe(self, user: str, topic: str) -> Steps[None]:
        return self._request_no_content("DELETE", build_path("users", user, "topics", topic))

    @api_method
    def subscribe_many(self, users: Sequence[str], topic: str) -> Steps[MembersChanged]:
        path = build_path("topics", topic, "subscribe")
        return self._request_json(MembersChanged, "POST", path, {"users": users})

    @api_method
    def unsubscribe_many(self, users: Sequence[str], topic: str) -> Steps[MembersChanged]:
        path = build_path("topics", topic, "unsubscribe")
        return self._request_json(MembersChanged, "POST", path, {"users": users})

    @api_method
    def topics_of(self, user: str) -> Steps[list[str]]:
        return (yield from self._request_json(Topics, "GET", build_path("users", user, "topics"))).topics

    @api_method
    def topic(self, name: str) -> Steps[Topic]:
        return self._request_json(Topic, "GET", build_path("topics", name))

    @api_method
    def timeline(self, user: str, *, limit: int | None = None, before: str | None = None) -> Steps[Timeline]:
        """Return what a user was or was not sent, and why. For the next page, pass `next` as `before`."""
        query = {"limit": limit, "before": before}
        return self._request_json(Timeline, "GET", build_path("users", user, "timeline"), query=query)

    @api_method
    def address_timeline(
        self,
        *,
        email: str | None = None,
        phone: str | None = None,
        token: str | None = None,
        limit: int | None = None,
        before: str | None = None,
    ) -> Steps[Timeline]:
        """Like `timeline`, for the users who have the address `email`, `phone` or `token`."""
        body = drop_none({"email": email, "phone": phone, "token": token, "limit": limit, "before": before})
        return self._request_json(Timeline, "POST", build_path("timeline"), body)
