"""The SMS channel: its content, template fields, renderer and lint."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, override

from ray_notify.channels.base import (
    ChannelDefinition,
    Fields,
    Finding,
    LintContext,
    Renderer,
    describe_missing_fields,
)
from ray_notify.channels.sms_segments import (
    count_segments,
    count_utf16_units,
    detect_encoding,
    find_non_gsm_character,
)
from ray_notify.model.channels import SMS
from ray_notify.model.validation import StrictModel
from ray_notify.templates.errors import RenderError
from ray_notify.templates.escaping import OutputFormat
from ray_notify.templates.field_types import Text
from ray_notify.templates.message import CompiledMessage, create_text_renderer
from ray_notify.templates.scope import Values, VariableScope

MAX_SMS_LENGTH = 1600  # in UTF-16 code units
_WORD = re.compile(r"\S+")


@dataclass(slots=True)
class Sms:
    body: str
    segments: int


class SmsFields(StrictModel):
    body: Text | None = None


class SmsChannel(ChannelDefinition[Sms]):
    traits = SMS
    fields_model = SmsFields
    output_formats: ClassVar[Mapping[str, OutputFormat]] = {"body": "text"}
    main_field = "body"

    @override
    def find_field_error(self, field_names: set[str]) -> str | None:
        return describe_missing_fields({"body"}, field_names)

    @override
    def build_renderer(
        self, messages: Mapping[str, CompiledMessage], fields: Fields, scope: VariableScope
    ) -> Renderer[Sms]:
        render_body = create_text_renderer(messages["body"])

        def render_sms(params: Values, user: Values) -> Sms:
            body = render_body(params, user)
            if not body.isascii():
                body = _normalise_body(body)
            # A character is at most two code units, so a short body needs no count.
            if len(body) > MAX_SMS_LENGTH // 2 and count_utf16_units(body) > MAX_SMS_LENGTH:
                raise RenderError(
                    "sms_too_long", False, f"the SMS is longer than {MAX_SMS_LENGTH} characters"
                )
            if not body or body.isspace():
                raise RenderError("sms_empty", False, "the SMS is empty")
            return Sms(body, count_segments(body))

        return render_sms

    @override
    def describe_content(self, content: Sms) -> dict[str, Any]:
        body = content.body
        return asdict(content) | {
            "encoding": detect_encoding(body),
            "forced_by": find_non_gsm_character(body),
        }

    @override
    def lint_rendering(self, context: LintContext[Sms]) -> Iterator[Finding]:
        sms = context.find_largest_rendering(lambda content: (content.segments, len(content.body)))
        if sms.segments > context.max_segments:
            yield Finding("sms.body", _describe_excess_segments(sms, context.max_segments))


def _normalise_body(body: str) -> str:
    """Compose accents and replace the no-break spaces that ICU puts in numbers and times: both force UCS-2."""
    body = body.replace("\u202f", " ").replace("\xa0", " ")
    if unicodedata.is_normalized("NFC", body):
        return body
    # A URL is left unchanged, because its server may distinguish the composed and decomposed forms.
    return _WORD.sub(
        lambda word: word[0] if "://" in word[0] else unicodedata.normalize("NFC", word[0]), body
    )


def _describe_excess_segments(sms: Sms, max_segments: int) -> str:
    message = f"{len(sms.body)} characters take {sms.segments} segments, and max_segments is {max_segments}"
    if character := find_non_gsm_character(sms.body):
        message += f": {character!r} (U+{ord(character):04X}) forces UCS-2"
    return message
