"""The email channel: its content, template fields, renderer and lint."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, override

from pydantic import AfterValidator

from ray_notify.channels.base import ChannelDefinition, Fields, Finding, Renderer, describe_missing_fields
from ray_notify.model.channels import EMAIL
from ray_notify.model.settings import Settings
from ray_notify.model.validation import StrictModel
from ray_notify.templates.escaping import OutputFormat
from ray_notify.templates.field_types import Text
from ray_notify.templates.message import CompiledMessage, create_text_renderer, get_file_name
from ray_notify.templates.scope import UNSUBSCRIBE_SENTINEL, Values, VariableScope
from ray_notify_client.templates.params import Param, check_attachment_key

# MimeBuilder replaces this with the recipient's unsubscribe link, so that recipients can share one rendered Email.
UNSUBSCRIBE_PLACEHOLDER = "urn:ray-notify:unsubscribe"
_ESCAPED_PLACEHOLDER = UNSUBSCRIBE_PLACEHOLDER.replace(":", "%3A")
_LINE_BREAKS = re.compile("[\x00-\x1f\x7f\x85\u2028\u2029]+")


class Attachment(NamedTuple):
    """An object in the configured S3 bucket."""

    key: str
    filename: str


@dataclass(slots=True)
class Email:
    subject: str
    text: str
    html: str | None = None
    attachments: tuple[Attachment, ...] = ()


class EmailFields(StrictModel):
    subject: Text | None = None
    text: Text | None = None
    html: Text | None = None
    attachments: list[Annotated[str, AfterValidator(check_attachment_key)]] | None = None


class EmailChannel(ChannelDefinition[Email]):
    traits = EMAIL
    fields_model = EmailFields
    output_formats: ClassVar[Mapping[str, OutputFormat]] = {"subject": "text", "text": "text", "html": "html"}
    main_field = "text"
    unsubscribe_fields = ("text", "html")

    @override
    def find_field_error(self, field_names: set[str]) -> str | None:
        return describe_missing_fields({"subject", "text"}, field_names)

    @override
    def build_renderer(
        self, messages: Mapping[str, CompiledMessage], fields: Fields, scope: VariableScope
    ) -> Renderer[Email]:
        subject, text = create_text_renderer(messages["subject"]), create_text_renderer(messages["text"])
        html = create_text_renderer(messages["html"]) if "html" in messages else None
        static_keys = fields.get("attachments", ())
        key_getters = [
            scope.resolve_variable(name, "string").get_value for name in _list_attachment_params(scope.params)
        ]

        def render_email(params: Values, user: Values) -> Email:
            keys = [*static_keys, *(get_key(params, user) for get_key in key_getters)]
            return Email(
                _insert_unsubscribe_placeholder(_LINE_BREAKS.sub(" ", subject(params, user)).strip()),
                _insert_unsubscribe_placeholder(text(params, user)),
                _insert_unsubscribe_placeholder(html(params, user)) if html else None,
                tuple([Attachment(key, get_file_name(key)) for key in keys if key]),
            )

        return render_email

    @override
    def describe_content(self, content: Email) -> dict[str, Any]:
        return asdict(content) | {"attachments": [attachment._asdict() for attachment in content.attachments]}

    @override
    def lint_against_settings(
        self, fields_by_locale: Mapping[str, Fields], params: Mapping[str, Param], settings: Settings
    ) -> Iterator[Finding]:
        attachment_params = _list_attachment_params(params)
        has_static_attachments = any(fields.get("attachments") for fields in fields_by_locale.values())
        if attachment_params and not fields_by_locale:
            yield Finding("params", "an attachment param needs email text")
        elif (attachment_params or has_static_attachments) and not settings.attachments:
            yield Finding("email.attachments", "attachments need an [attachments] bucket in notify.toml")


def _list_attachment_params(params: Mapping[str, Param]) -> list[str]:
    return [name for name, param in params.items() if param.type == "attachment"]


def _insert_unsubscribe_placeholder(text: str) -> str:
    """Replace UNSUBSCRIBE_SENTINEL with the placeholder, after escaping any placeholder that a value contains.

    Unescaped, a placeholder inside a link would leak the recipient's token to that link's host.
    """
    escaped = text.replace(UNSUBSCRIBE_PLACEHOLDER, _ESCAPED_PLACEHOLDER)
    return escaped.replace(UNSUBSCRIBE_SENTINEL, UNSUBSCRIBE_PLACEHOLDER)
