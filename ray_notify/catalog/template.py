"""A template in memory: selects the text for a locale, compiles it on first use, and caches its renderers."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, NoReturn

from ray_notify.channels.base import Fields, Renderer
from ray_notify.channels.registry import CHANNEL_DEFINITIONS
from ray_notify.model.channels import Channel
from ray_notify.model.errors import InvalidError
from ray_notify.model.locales import parse_locale
from ray_notify.model.zones import load_zone
from ray_notify.templates.currencies import find_currency_sign
from ray_notify.templates.errors import RenderError
from ray_notify.templates.examples import get_example_attribute, get_example_param
from ray_notify.templates.locales import has_compatible_formats, list_fallback_locales, match_locale
from ray_notify.templates.message import CompiledMessage, MessageCompiler, parse_message
from ray_notify.templates.scope import Values, VariableScope, parse_attribute_options
from ray_notify.templates.syntax import Node, iter_unguarded_names
from ray_notify_client.templates.declarations import MAX_DIGEST_ITEMS
from ray_notify_client.templates.params import Param, check_params, is_blank
from ray_notify_client.templates.schema import TemplateSchema

__all__ = ["CONTENT_PLACEHOLDER", "MAX_DIGEST_ITEMS", "PROFILE_FIELDS", "RenderError", "Template"]

CONTENT_PLACEHOLDER = re.compile(r"\{\s*content\s*\}")
# Read as `user_NAME`, like attributes. An attribute of the same name takes precedence.
PROFILE_FIELDS = frozenset(("id", "email", "phone", "locale", "timezone"))
_ATTRIBUTE_USE = re.compile(r"\{\s*(?:has_)?user_([^\s,{}]+)")
_HTML_DOCUMENT = re.compile(
    r"(?:[\s\ufeff]|<!--.*?-->|<\?xml[^>]*>)*+<(?:!doctype|html|head|body)[\s>]", re.IGNORECASE | re.DOTALL
)
_DATE_USE = re.compile(r",\s*(?:date|time)\s*[,}]", re.IGNORECASE)
_UNSUBSCRIBE_FIELDS = tuple(
    f"{channel}.{field}"
    for channel, definition in CHANNEL_DEFINITIONS.items()
    for field in definition.unsubscribe_fields
)


class CompiledFields(NamedTuple):
    messages: dict[str, CompiledMessage]  # by field, for those that compile
    errors: dict[str, str]  # by field, for the others
    scope: VariableScope


class Template(TemplateSchema):
    """`source` is a result of `load_sources` or `check_source`. Messages are compiled on first use."""

    def __init__(self, name: str, source: dict[str, Any], default_locale: str) -> None:
        super().__init__(name, source)
        self.source = source
        try:
            self.default_locale = parse_locale(default_locale)
        except ValueError as error:
            raise InvalidError(f"default_locale: {error}") from None
        self.max_segments: int = source.get("max_segments", 1)
        self.has_secrets = bool(self.secret_params)
        self._attribute_options = {
            key: parse_attribute_options(declaration)
            for key, declaration in source.get("attributes", {}).items()
        }
        self._tables_by_locale: dict[str, dict[str, Any]] = source.get("locales", {})
        self.locales = tuple(self._tables_by_locale)
        digest = source.get("digest")
        self._max_listed: int | None = digest.get("max_listed", MAX_DIGEST_ITEMS) if digest else None
        self.get_renderer = lru_cache(maxsize=4096)(self._resolve_renderer)
        self._get_compiled_renderer = lru_cache(maxsize=1024)(self._compile_renderer)

    def __reduce__(self) -> tuple[Any, ...]:
        return Template, (self.name, self.source, self.default_locale)

    @cached_property
    def attributes(self) -> frozenset[str]:
        """The user attributes that any message uses, without the `user_` prefix."""
        names = (name for message in self._iter_all_messages() for name in _ATTRIBUTE_USE.findall(message))
        return frozenset(unicodedata.normalize("NFC", name) for name in names)

    @cached_property
    def currency_signs(self) -> dict[str, str]:
        """The sign of each numeric param that the messages show with exactly one currency sign."""
        names = (name for name, param in self.params.items() if param.type in ("integer", "number"))
        return {name: sign for name in names if (sign := find_currency_sign(self._iter_all_messages(), name))}

    def render_preview(
        self,
        locale: str | None = None,
        params: Values | None = None,
        attributes: Values | None = None,
        timezone: str = "UTC",
    ) -> dict[str, Any]:
        """Render every channel. Missing required params and attributes take their example values."""
        try:
            locale = locale and parse_locale(locale)
            load_zone(timezone)
        except ValueError as error:
            raise InvalidError(str(error)) from None
        params = self._build_preview_params(params or {})
        attributes = attributes or {}
        preview: dict[str, Any] = {}
        examples: dict[str, Any] = {}
        for channel, definition in CHANNEL_DEFINITIONS.items():
            if channel not in self.channels:
                continue
            text_locale = self.select_text_locale(channel, locale)
            required_names = self._find_required_attributes(channel, text_locale)
            for name, example in self.build_example_attributes(channel, text_locale).items():
                if name in required_names and is_blank(attributes.get(name)):
                    examples[name] = example
            try:
                content = self.get_renderer(channel, locale, timezone)(params, {**attributes, **examples})
            except RenderError as error:
                raise InvalidError(f"{self.name} cannot be rendered for {channel}: {error}") from None
            preview[channel] = definition.describe_content(content) | {"locale": text_locale}
        return preview | ({"missing_attributes": sorted(examples)} if examples else {})

    def find_incompatibility(self, previous: Template) -> str | None:
        """Return why this template could not render work queued under `previous`, or None if it can."""
        return None if self.source == previous.source else next(self._iter_incompatibilities(previous), None)

    def list_locales(self, channel: Channel) -> list[str]:
        """List the locales with text for `channel`. Text that is only outside [locales] has the default locale."""
        locales = [locale for locale, table in self._tables_by_locale.items() if channel in table]
        return locales or ([self.default_locale] if channel in self.source else [])

    def select_text_locale(self, channel: Channel, locale: str | None) -> str:
        """Select the locale of the text for a recipient whose normalised locale is `locale`."""
        locales = tuple(self.list_locales(channel))
        return (
            (locale and match_locale(locale, locales))
            or match_locale(self.default_locale, locales)
            or locales[0]
        )

    def get_channel_fields(self, channel: Channel, locale: str) -> Fields:
        """Merge the channel's fields in `locale` over its shared ones, and wrap HTML fragments in the layout."""
        shared_fields = self.source.get(channel, {})
        locale_fields = self._tables_by_locale.get(locale, {}).get(channel, {})
        fields: dict[str, Any] = shared_fields | locale_fields
        for field, value in locale_fields.items():
            if isinstance(value, dict):
                fields[field] = shared_fields.get(field, {}) | value
        if layout := self.source.get("layout_html"):
            for field in CHANNEL_DEFINITIONS[channel].list_html_fields(fields):
                fields[field] = _apply_layout(layout, fields[field])
        return fields

    def compile_fields(
        self, channel: Channel, text_locale: str, format_locale: str, timezone: str = "UTC"
    ) -> CompiledFields:
        """Compile the text of `text_locale`, with the plural rules and formats of `format_locale`."""
        fields = self.get_channel_fields(channel, text_locale)
        compiled = CompiledFields({}, {}, self.create_scope(text_locale))
        for field, message, output_format in CHANNEL_DEFINITIONS[channel].iter_messages(fields):
            compiler = MessageCompiler(
                compiled.scope, format_locale, timezone, f"{channel}.{field}", _UNSUBSCRIBE_FIELDS
            )
            try:
                compiled.messages[field] = compiler.compile_message(message, output_format)
            except ValueError as error:
                compiled.errors[field] = str(error)
        return compiled

    def build_example_attributes(self, channel: Channel, locale: str) -> dict[str, Any]:
        """Return an example of each attribute that the text uses, of the type that its use requires."""
        attribute_types = self.compile_fields(channel, locale, locale).scope.attribute_types
        return {
            name: get_example_attribute(name, attribute_type, self._attribute_options.get(name, {}))
            for name, attribute_type in attribute_types.items()
        }

    def create_scope(self, locale: str) -> VariableScope:
        defaults = {name: options.get("default") for name, options in self._attribute_options.items()}
        for fallback_locale in reversed(list_fallback_locales(locale)):
            defaults |= self._tables_by_locale.get(fallback_locale, {}).get("attributes", {})
        return VariableScope(self.params, defaults, self._max_listed)

    def iter_syntax_trees(self, channel: Channel, locale: str) -> Iterator[list[Node]]:
        """Yield each parsed message. One with a syntax error is skipped: lint and the renderer report it."""
        fields = self.get_channel_fields(channel, locale)
        for _, message, output_format in CHANNEL_DEFINITIONS[channel].iter_messages(fields):
            try:
                yield parse_message(message, output_format)
            except ValueError:
                continue

    def _iter_all_messages(self) -> Iterator[str]:
        yield self.source.get("layout_html", "")
        for table in (self.source, *self._tables_by_locale.values()):
            for channel, definition in CHANNEL_DEFINITIONS.items():
                yield from (message for _, message, _ in definition.iter_messages(table.get(channel, {})))

    @cached_property
    def _has_dates(self) -> bool:
        has_date_param = any(param.type == "date" for param in self.params.values())
        return has_date_param or any(map(_DATE_USE.search, self._iter_all_messages()))

    def _resolve_renderer(self, channel: Channel, locale: str | None, timezone: str) -> Renderer[Any]:
        """Return a function of (params, user attributes) that gives the content or raises RenderError."""
        if channel not in self.channels:
            detail = f"{self.name} has no text for {channel}"
            return _create_failing_renderer(RenderError(f"no_text:{channel}", True, detail))
        try:
            locale = parse_locale(locale) if locale else self.default_locale
        except ValueError:
            locale = self.default_locale
        text_locale = self.select_text_locale(channel, locale)
        # Another language's plural rules would select the wrong forms of this text: Russian's give "21 item".
        compatible_locales = (
            name for name in (locale, self.default_locale) if has_compatible_formats(name, text_locale)
        )
        format_locale = next(compatible_locales, text_locale)
        try:
            timezone = load_zone(timezone).key if self._has_dates else "UTC"
        except ValueError as error:
            return _create_failing_renderer(RenderError("bad_timezone", False, str(error)))
        return self._get_compiled_renderer(channel, text_locale, format_locale, timezone)

    def _compile_renderer(
        self, channel: Channel, text_locale: str, format_locale: str, timezone: str
    ) -> Renderer[Any]:
        messages, errors, scope = self.compile_fields(channel, text_locale, format_locale, timezone)
        for field, error in errors.items():
            location = f"{text_locale}.{channel}.{field}"
            detail = f"{location}: {error}"
            return _create_failing_renderer(RenderError(f"broken_template:{location}", True, detail))
        fields = self.get_channel_fields(channel, text_locale)
        renderer = CHANNEL_DEFINITIONS[channel].build_renderer(messages, fields, scope)

        def render_content(params: Values, user: Values) -> Any:
            try:
                return renderer(params, user)
            except TypeError, ValueError, RuntimeError, AttributeError, ArithmeticError:
                # The params were checked against another version. The cause is dropped: it may quote a secret.
                raise RenderError("params_do_not_fit", is_template_error=True) from None

        return render_content

    def _build_preview_params(self, params: Values) -> dict[str, Any]:
        params, digest = dict(params), {}
        if self.digest_window:
            count, items = params.pop("digest_count", None), params.pop("digest_items", [])
            if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
                raise InvalidError("digest_items must be a list of each event's params")
            digest = check_params(
                {"digest_count": Param("integer", optional=True)},
                {"digest_count": count or len(items) or 1},
                from_text=True,
                partial=True,
            )
            digest["digest_items"] = [self.check_params(item) for item in items[:MAX_DIGEST_ITEMS]]
        examples = {
            name: get_example_param(name, param) for name, param in self.params.items() if param.required
        }
        return examples | self.check_params(params, partial=True) | digest

    def _find_required_attributes(self, channel: Channel, locale: str) -> set[str]:
        """Find the attributes that have no default and no `has_` guard, so that rendering fails without them."""
        defaults = self.create_scope(locale).attribute_defaults
        trees = self.iter_syntax_trees(channel, locale)
        names = (name for tree in trees for name in iter_unguarded_names(tree))
        attributes = (name.removeprefix("user_") for name in names if name.startswith("user_"))
        return {name for name in attributes if defaults.get(name) is None}

    @cached_property
    def _all_required_attributes(self) -> set[str]:
        return {
            name
            for channel in self.channels
            for locale in self.list_locales(channel)
            for name in self._find_required_attributes(channel, locale)
        }

    def _iter_incompatibilities(self, previous: Template) -> Iterator[str]:
        if self.category != previous.category:
            yield f"its category changes from {previous.category} to {self.category}"
        for channel in sorted(previous.channels - self.channels):
            yield f"it drops the channel {channel}"
        for name, param in self.params.items():
            old_param = previous.params.get(name)
            if param.required and not (old_param and old_param.required):
                yield f"the param {name} is newly required: give it a default"
            if (
                old_param
                and old_param.type != param.type
                and (old_param.type, param.type) != ("integer", "number")
            ):
                yield f"the param {name} changes from {old_param.type} to {param.type}"
            if old_param and old_param.default is not None and param.default is None:
                yield f"the param {name} loses its default"
        for name in sorted(previous.secret_params - self.secret_params):
            yield f"the param {name} stops being a secret"
        if previous.digest_window and not self.digest_window:
            yield "it drops [digest]"
        for name in sorted(self._all_required_attributes - previous._all_required_attributes):
            yield f"it newly needs the attribute {name}: give it a default in [attributes]"


def _apply_layout(layout: str, markup: str) -> str:
    """Wrap a fragment in `layout`. A complete HTML document is returned unchanged."""
    return markup if _HTML_DOCUMENT.match(markup) else CONTENT_PLACEHOLDER.sub(lambda _: markup, layout)


def _create_failing_renderer(error: RenderError) -> Renderer[Any]:
    def raise_error(params: Values, user: Values) -> NoReturn:
        raise RenderError(*error.args)  # a new instance, because each raise extends an exception's traceback

    return raise_error
