"""Finds errors in templates before they are published. Each channel adds its own checks to the common ones."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ray_notify.catalog.size_search import find_largest_rendering
from ray_notify.catalog.template import Template
from ray_notify.channels.base import Finding, LintContext
from ray_notify.channels.registry import CHANNEL_DEFINITIONS
from ray_notify.model.channels import Channel
from ray_notify.model.settings import Settings
from ray_notify.model.validation import format_suggestion
from ray_notify.templates.errors import RenderError
from ray_notify.templates.formats import create_branch_selector
from ray_notify.templates.locales import match_locale
from ray_notify.templates.message import parse_message
from ray_notify.templates.scope import UNSUBSCRIBE_VARIABLE
from ray_notify.templates.syntax import PLURAL_FORMS, Choice, Node, iter_unguarded_names, walk_nodes

type PayloadSizeFunction = Callable[[Any], int]

# Only small counts are tested: French has `many` for exact millions, and is readable without that branch.
_PLURAL_SAMPLE_SIZE = 120


class LintProblem(NamedTuple):
    template: str
    locale: str | None
    field: str
    message: str

    def __str__(self) -> str:
        locale = f" [{self.locale}]" if self.locale else ""
        return " ".join(f"{self.template}{locale} {self.field}: {self.message}".splitlines())


def lint_templates(
    sources: dict[str, dict[str, Any]],
    settings: Settings,
    *,
    payload_size_functions: Mapping[Channel, PayloadSizeFunction],
) -> list[LintProblem]:
    """`payload_size_functions` count a content's bytes on the wire, for each channel that has a byte limit."""
    problems: list[LintProblem] = []
    for name, source in sources.items():
        template = Template(name, source, settings.default_locale)
        problems += (
            LintProblem(name, None, *finding) for finding in _lint_against_settings(template, settings)
        )
        for channel in CHANNEL_DEFINITIONS:
            measure_payload = payload_size_functions.get(channel)
            for locale in template.list_locales(channel):
                findings = dict.fromkeys(_lint_messages(template, channel, locale, settings, measure_payload))
                problems += (LintProblem(name, locale, *finding) for finding in findings)
    return problems


def _lint_against_settings(template: Template, settings: Settings) -> Iterator[Finding]:
    category = settings.categories.get(template.category)
    if category is None:
        hint = format_suggestion(template.category, settings.categories)
        yield Finding("category", f"unknown category {template.category!r}{hint}")
    elif not template.channels & set(category.channels):
        channel_names = ", ".join(category.channels)
        yield Finding("category", f"{template.category} sends by {channel_names}, and there is no such text")
    elif category.secret and template.digest_window:
        yield Finding("digest", f"a digest cannot have secret params, as all of {template.category}'s are")
    for channel in sorted(template.channels):
        if not match_locale(template.default_locale, tuple(template.list_locales(channel))):
            yield Finding(channel, f"no text in the default locale, {template.default_locale}")
    for channel, definition in CHANNEL_DEFINITIONS.items():
        locales = template.list_locales(channel)
        fields_by_locale = {locale: template.get_channel_fields(channel, locale) for locale in locales}
        yield from definition.lint_against_settings(fields_by_locale, template.params, settings)


def _lint_messages(
    template: Template,
    channel: Channel,
    locale: str,
    settings: Settings,
    measure_payload: PayloadSizeFunction | None,
) -> Iterator[Finding]:
    definition = CHANNEL_DEFINITIONS[channel]
    fields = template.get_channel_fields(channel, locale)
    errors = template.compile_fields(channel, locale, locale).errors
    yield from (Finding(f"{channel}.{field}", error) for field, error in errors.items())
    for field, message, output_format in definition.iter_messages(fields):
        if field in errors:
            continue
        tree = parse_message(message, output_format)
        problems = [
            *_lint_plural_forms(tree, locale),
            *_lint_unsubscribe_url(template, channel, tree, settings),
        ]
        # If an absent optional param is a whole URL or a data value, rendering omits the field or leaves it empty.
        if output_format in ("text", "html") or (output_format == "url" and len(tree) > 1):
            problems += _lint_optional_params(template, tree)
        yield from (Finding(f"{channel}.{field}", problem) for problem in problems)
    yield from definition.lint_fields(fields)
    if errors:
        return
    context = LintContext(
        fields=fields,
        max_segments=template.max_segments,
        find_largest_rendering=partial(find_largest_rendering, template, channel, locale),
        measure_payload=measure_payload,
    )
    try:
        yield from definition.lint_rendering(context)
    except RenderError as error:
        yield Finding(channel, f"cannot be rendered with its examples: {error}")


def _lint_plural_forms(tree: list[Node], locale: str) -> Iterator[str]:
    for node in walk_nodes(tree):
        if isinstance(node, Choice) and node.kind != "select":
            missing_forms = _list_missing_plural_forms(node.kind, node.offset, tuple(node.branches), locale)
            for form, number in missing_forms:
                yield f"the {node.kind} of {node.name} lacks `{form}`, which {locale} uses for {number}"


@lru_cache(maxsize=1024)
def _list_missing_plural_forms(
    kind: str, offset: int, keys: tuple[str, ...], locale: str
) -> list[tuple[str, int]]:
    """List each plural form of `locale` that falls through to `other`, with the first number that does."""
    select_form = create_branch_selector(kind, offset, PLURAL_FORMS, locale)
    select_branch = create_branch_selector(kind, offset, keys, locale)
    first_numbers: dict[str, int] = {}
    for number in range(offset, offset + _PLURAL_SAMPLE_SIZE):
        form = select_form(number)
        # Where 0 is singular, `=1` and `other` give "0 articles", which is common enough to accept.
        if form != "other" and select_branch(number) == "other" and (form, number) != ("one", offset):
            first_numbers.setdefault(form, number)
    return list(first_numbers.items())


def _lint_unsubscribe_url(
    template: Template, channel: Channel, tree: list[Node], settings: Settings
) -> Iterator[str]:
    is_urgent = settings.get_category(template.category).is_urgent
    if is_urgent and any(node.name == UNSUBSCRIBE_VARIABLE for node in walk_nodes(tree)):
        yield (
            f"{channel} in the transactional lane has no {{{UNSUBSCRIBE_VARIABLE}}}; "
            "if it is in the layout, use another"
        )


def _lint_optional_params(template: Template, tree: list[Node]) -> Iterator[str]:
    output_names = {
        node.name for node in walk_nodes(tree) if not (isinstance(node, Choice) and node.kind == "select")
    }
    for name in iter_unguarded_names(tree):
        param = template.params.get(name)
        if param and param.optional and param.default is None and name in output_names:
            guard = f"{{has_{name}, select, true {{...}} other {{}}}}"
            yield f"{name} may be absent: give it a default, or put it in {guard}"
