"""Renders a template for one recipient."""

from typing import Any

import orjson

from ray_notify.catalog.template import Template
from ray_notify.eligibility.recipients import Recipient
from ray_notify.model.channels import ChannelTraits
from ray_notify.model.encryption import StoredParams
from ray_notify.model.states import State
from ray_notify.policy.transitions import GateRejection
from ray_notify.store.backend import Backend
from ray_notify.templates.errors import RenderError

_NO_ATTRIBUTES: dict[str, Any] = {}


class ContentRenderer:
    """For one template and channel. `common_params` are those of a campaign."""

    def __init__(
        self, backend: Backend, template: Template, channel: ChannelTraits, common_params: dict[str, Any]
    ) -> None:
        self._backend, self._channel, self._common_params = backend, channel, common_params
        self._get_renderer = template.get_renderer
        self._reads_attributes = bool(template.attributes)
        self._default_timezone = backend.settings.default_timezone

    def render_content(self, recipient: Recipient, stored_params: StoredParams | None) -> Any:
        """Return the channel's content, or a GateRejection: `HELD` for an error in the template, else `FAILED`.

        Raises DecryptionError if `stored_params` were encrypted with another key.
        """
        locale = recipient.notification_locale or recipient.locale
        timezone = recipient.timezone or self._default_timezone
        render = self._get_renderer(self._channel.name, locale, timezone)
        params = self._common_params
        if stored_params is not None:
            params = params | self._backend.cipher.decrypt_params(stored_params)
        attributes = self._parse_attributes(recipient) if self._reads_attributes else _NO_ATTRIBUTES
        try:
            return render(params, attributes)
        except RenderError as error:
            return GateRejection(State.HELD if error.is_template_error else State.FAILED, error.reason)

    def _parse_attributes(self, recipient: Recipient) -> dict[str, Any]:
        """The values of `user_NAME`. For a user with no address on this channel, the request's address is used."""
        attributes: dict[str, Any] = orjson.loads(recipient.attributes_json)
        if recipient.is_foreign:
            attributes.setdefault(self._channel.address_kind, recipient.address)
        return attributes


def count_units(content: Any, channel: ChannelTraits) -> int:
    """Return what one message counts towards its gateway's rate, daily limit and cost."""
    return content.segments if channel.unit == "segment" else 1
