"""The interface that each channel implements, and through which the catalog validates, renders and lints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ray_notify.model.channels import ChannelTraits
from ray_notify.model.settings import Settings
from ray_notify.model.validation import StrictModel
from ray_notify.templates.escaping import OutputFormat
from ray_notify.templates.message import CompiledMessage
from ray_notify.templates.scope import Values, VariableScope
from ray_notify_client.templates.params import Param

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

# A channel's table in one locale of a template, such as {"title": "Hi {user_name}", "silent": False}.
type Fields = Mapping[str, Any]
# A function of (params, user attributes).
type Renderer[Content] = Callable[[Values, Values], Content]
# Returns a key by which contents are ordered from small to large.
type SizeFunction[Content] = Callable[[Content], tuple[int, ...]]


class Finding(NamedTuple):
    field: str  # as the template file spells it, such as "push.link"
    message: str


@dataclass(frozen=True, kw_only=True)
class LintContext[Content]:
    """The inputs of `lint_rendering` for one template, channel and locale."""

    fields: Fields
    max_segments: int
    # Renders with the values that maximise the size function. The caller reports a RenderError as a finding.
    find_largest_rendering: Callable[[SizeFunction[Content]], Content]
    # Counts the bytes of a content in its providers' wire format. None if lint was given no such function.
    measure_payload: Callable[[Content], int] | None


class ChannelDefinition[Content: DataclassInstance](ABC):
    """How a channel's table in a template becomes the `Content` dataclass that its providers send.

    A subclass sets the class variables and implements the two abstract methods. The `lint_` methods and
    `describe_content` are optional overrides.
    """

    traits: ClassVar[ChannelTraits]
    # Validates the table. Every field is optional, because a locale's table is merged over a shared one.
    fields_model: ClassVar[type[StrictModel]]
    # The fields that are ICU messages, or tables of them. An "html" field is wrapped in the template's layout.
    output_formats: ClassVar[Mapping[str, OutputFormat]]
    # The field to suggest when a template has no text.
    main_field: ClassVar[str]
    # The fields that may use {unsubscribe_url}. The renderer must replace UNSUBSCRIBE_SENTINEL in them.
    unsubscribe_fields: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def find_field_error(self, field_names: set[str]) -> str | None:
        """Describe a missing or conflicting field, such as "needs body". `field_names` are the non-blank ones."""

    @abstractmethod
    def build_renderer(
        self, messages: Mapping[str, CompiledMessage], fields: Fields, scope: VariableScope
    ) -> Renderer[Content]:
        """Combine the compiled `messages`, keyed as in `iter_messages`, into a renderer.

        The renderer runs once for each recipient, so do here whatever does not depend on its arguments. It
        raises RenderError for content that cannot be sent.
        """

    def describe_content(self, content: Content) -> dict[str, Any]:
        """Return the JSON object that a preview shows."""
        return asdict(content)

    def lint_against_settings(
        self, fields_by_locale: Mapping[str, Fields], params: Mapping[str, Param], settings: Settings
    ) -> Iterable[Finding]:
        """Called once for each template, including one that has no text for this channel."""
        return ()

    def lint_fields(self, fields: Fields) -> Iterable[Finding]:
        """Called for each locale, even if a message does not compile."""
        return ()

    def lint_rendering(self, context: LintContext[Content]) -> Iterable[Finding]:
        """Called for each locale whose messages all compile."""
        return ()

    def iter_messages(self, fields: Fields) -> Iterator[tuple[str, str, OutputFormat]]:
        """Yield (field, ICU message, output format). An entry of a table is named "FIELD.KEY"."""
        for field, value in fields.items():
            if (output_format := self.output_formats.get(field)) is None:
                continue
            if isinstance(value, dict):
                yield from ((f"{field}.{key}", message, output_format) for key, message in value.items())
            else:
                yield field, str(value), output_format

    def list_html_fields(self, fields: Fields) -> list[str]:
        return [field for field in fields if self.output_formats.get(field) == "html"]


def describe_missing_fields(required_names: set[str], field_names: set[str]) -> str | None:
    missing_names = sorted(required_names - field_names)
    return f"needs {' and '.join(missing_names)}" if missing_names else None
