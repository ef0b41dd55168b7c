"""Searches for the values that maximise the size of a channel's rendered content."""

from collections.abc import Iterator
from typing import Any

from ray_notify.catalog.template import MAX_DIGEST_ITEMS, Template
from ray_notify.channels.base import SizeFunction
from ray_notify.model.channels import Channel
from ray_notify.templates.errors import RenderError
from ray_notify.templates.examples import get_example_param
from ray_notify.templates.message import get_expected_type
from ray_notify.templates.scope import Values
from ray_notify.templates.syntax import Argument, Choice, Node

_PLURAL_SAMPLE_COUNTS = (0, 1, 2, 3, 5, 11, 21, 100)
# A month's name can change the encoding of the text: "août" is not in the GSM alphabet.
_MONTH_SAMPLE_DATES = tuple(f"2030-{month:02}-25T12:30:00+00:00" for month in range(1, 13))


def find_largest_rendering(
    template: Template, channel: Channel, locale: str, measure_size: SizeFunction[Any]
) -> Any:
    """Search greedily from the examples, one variable at a time, so that nested choices take linear time."""
    renderer = template.get_renderer(channel, locale, "UTC")
    nodes = [node for tree in template.iter_syntax_trees(channel, locale) for node in tree]

    def render_values(values: dict[str, Any]) -> Any:
        params = {name: value for name, value in values.items() if value is not None}
        user = {
            name.removeprefix("user_"): value for name, value in params.items() if name.startswith("user_")
        }
        if template.digest_window:
            event_count = min(params.get("digest_count", 1), MAX_DIGEST_ITEMS)
            params["digest_items"] = [_build_distinct_event(params, index) for index in range(event_count)]
        return renderer(params, user)

    values = {name: get_example_param(name, param) for name, param in template.params.items()}
    attributes = template.build_example_attributes(channel, locale)
    values |= {f"user_{name}": value for name, value in attributes.items()}
    largest = render_values(values)
    largest_size = measure_size(largest)
    for selector_values, name, value in _iter_candidates(template, nodes, {}):
        candidate = {**values, **selector_values, name: value}
        try:
            content = render_values(candidate)
        except RenderError as error:
            if error.reason.startswith(("missing_", "bad_")):  # the candidate value is invalid
                continue
            raise
        if (size := measure_size(content)) > largest_size:
            values, largest, largest_size = candidate, content, size
    return largest


def _iter_candidates(
    template: Template, nodes: list[Node], selector_values: Values
) -> Iterator[tuple[Values, str, Any]]:
    """Yield (selector values, name, value) to try. The selector values make the enclosing selects reach it."""
    for node in nodes:
        if not isinstance(node, str):
            for name, value in _iter_node_candidates(template, node):
                yield selector_values, name, value
        if isinstance(node, Choice):
            for key, branch in node.branches.items():
                branch_values = dict(selector_values)
                if node.kind == "select":
                    branch_values[node.name] = _get_selector_value(template, node, key)
                yield from _iter_candidates(template, branch, branch_values)


def _iter_node_candidates(template: Template, node: Argument | Choice) -> Iterator[tuple[str, Any]]:
    name, param = node.name, template.params.get(node.name)
    if name.startswith("has_"):
        yield name.removeprefix("has_"), None
    elif isinstance(node, Choice) and node.kind == "select":
        yield from ((name, _get_selector_value(template, node, key)) for key in node.branches)
    elif isinstance(node, Choice):
        exact_counts = [int(key[1:]) for key in node.branches if key[1:].isdecimal() and len(key) < 6]
        for count in (*exact_counts, *(node.offset + count for count in _PLURAL_SAMPLE_COUNTS)):
            yield name, ["x"] * min(count, 3) if param and param.type == "list" else count
    elif name.startswith("digest_"):
        yield "digest_count", MAX_DIGEST_ITEMS
    elif get_expected_type(node) == "date" or (param and param.type == "date"):
        yield from ((name, date) for date in _MONTH_SAMPLE_DATES)
    elif param and param.max_length and param.type in ("string", "url"):
        yield name, str(get_example_param(name, param)).ljust(param.max_length, "x")[: param.max_length]
    elif not param or not param.required:
        yield name, None


def _get_selector_value(template: Template, select: Choice, key: str) -> Any:
    """Return a value that makes `select` take the branch `key`."""
    param_type = template.create_scope(template.default_locale).resolve_variable(select.name, "string").type
    if param_type == "boolean":
        return key == "true" or (key == "other" and "true" not in select.branches)
    if param_type == "integer":
        return int(key) if key.isdecimal() else 99
    return key


def _build_distinct_event(params: dict[str, Any], index: int) -> dict[str, Any]:
    """Vary the last character of each string, because a digest lists equal values once."""
    letter = chr(ord("a") + index)
    return {name: value[:-1] + letter if isinstance(value, str) else value for name, value in params.items()}
