"""Compiles one ICU message into a function of (params, user attributes)."""

import html
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby, zip_longest
from typing import Any

from ray_notify.templates.escaping import (
    OutputFormat,
    convert_html_to_message,
    escape_html_text,
    get_escape_context,
    list_script_placeholders,
    percent_encode,
)
from ray_notify.templates.formats import (
    Number,
    create_branch_selector,
    create_date_formatter,
    create_list_formatter,
    create_number_formatter,
)
from ray_notify.templates.scope import RESERVED_PREFIXES, UNSUBSCRIBE_VARIABLE, Getter, Values, VariableScope
from ray_notify.templates.syntax import Argument, Choice, Node, parse_icu_message, walk_nodes
from ray_notify_client.templates.params import ParamType, format_scalar

type TextRenderer = Callable[[Values, Values], str]
type CompiledMessage = str | TextRenderer

_NUMERIC_TYPES = ("integer", "number")
_SPACES = " \xa0\u202f"


def parse_message(message: str, output_format: OutputFormat) -> list[Node]:
    return parse_icu_message(convert_html_to_message(message) if output_format == "html" else message)


def create_text_renderer(message: CompiledMessage) -> TextRenderer:
    return (lambda params, user: message) if isinstance(message, str) else message


def get_expected_type(node: Argument | Choice) -> ParamType:
    """Return the type that the node's format or choice kind requires of its variable."""
    usage = node.kind if isinstance(node, Choice) else node.format
    return "string" if usage in ("", "select") else "date" if usage in ("date", "time") else "number"


@dataclass(frozen=True)
class MessageCompiler:
    scope: VariableScope
    locale: str
    timezone: str
    field: str  # of the message to compile, as CHANNEL.FIELD
    unsubscribe_fields: tuple[str, ...]  # those that may use {unsubscribe_url}

    def compile_message(self, message: str, output_format: OutputFormat) -> CompiledMessage:
        """Return a renderer, or a string if `message` is constant. Raise ValueError if it is invalid."""
        if output_format == "html":
            self._check_scripts(message)
        parts, prefix = [], ""
        nodes = parse_message(message, output_format)
        for is_per_user, group in groupby(_mark_percentages(nodes), _has_user_attribute):
            part, prefix = self._compile_sequence(list(group), prefix, output_format)
            parts.append(part if is_per_user or isinstance(part, str) else _memoize_last_params(part))
        return _concatenate_parts(parts)

    def _check_scripts(self, markup: str) -> None:
        """A script is kept as written, so a placeholder in one would be sent without its value."""
        for name in list_script_placeholders(markup):
            if (
                name in self.scope.params
                or name.startswith(RESERVED_PREFIXES)
                or name == UNSUBSCRIBE_VARIABLE
            ):
                raise ValueError(f"{{{name}}} cannot be kept as text in <script>")

    def _compile_sequence(
        self, nodes: list[Node], prefix: str, output_format: OutputFormat
    ) -> tuple[CompiledMessage, str]:
        """Return the compiled `nodes`, and `prefix` extended by them.

        `prefix` is the preceding output with dummy values for its variables. It determines the escape context.
        """
        parts: list[CompiledMessage] = []
        for node in nodes:
            part: CompiledMessage
            if isinstance(node, str):
                part, prefix = node, prefix + node
            elif isinstance(node, Choice):
                part, prefix = self._compile_choice(node, prefix, output_format)
            else:
                part, prefix = self._compile_argument(node, prefix, output_format)
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            else:
                parts.append(part)
        return _concatenate_parts(parts), prefix

    def _compile_choice(
        self, node: Choice, prefix: str, output_format: OutputFormat
    ) -> tuple[TextRenderer, str]:
        param_type, get_value = self.scope.resolve_variable(node.name, get_expected_type(node))
        compiled = {
            key: self._compile_sequence(_mark_percentages(branch), prefix, output_format)
            for key, branch in node.branches.items()
        }
        prefixes = [branch_prefix for _, branch_prefix in compiled.values()]
        if output_format == "html" and len({get_escape_context(text + " ", "html") for text in prefixes}) > 1:
            raise ValueError(f"the branches of {node.name} must close the tags and quotes that they open")
        # If any branch leaves a link open, what follows is encoded as part of it.
        prefix = max(
            prefixes, key=lambda text: get_escape_context(text, output_format).link_position == "inside"
        )
        branches = {key: create_text_renderer(part) for key, (part, _) in compiled.items()}
        if node.kind == "select":
            if param_type not in ("string", "boolean", "integer"):
                raise ValueError(
                    f"{node.name} is a {param_type}, and select needs a string, boolean or integer"
                )
            if param_type == "boolean" and (invalid_keys := set(branches) - {"true", "false", "other"}):
                raise ValueError(f"{node.name} is true or false, and never {min(invalid_keys)}")
            other, get_key = branches["other"], _convert_result(get_value, _format_plain)
            return lambda params, user: branches.get(get_key(params, user), other)(params, user), prefix
        if param_type == "list":
            get_value = _convert_result(get_value, len)
        elif param_type not in _NUMERIC_TYPES:
            raise ValueError(f"{node.name} is a {param_type}, and {node.kind} needs an integer or number")
        select_branch = create_branch_selector(node.kind, node.offset, tuple(branches), self.locale)
        return lambda params, user: branches[select_branch(get_value(params, user))](params, user), prefix

    def _compile_argument(
        self, node: Argument, prefix: str, output_format: OutputFormat
    ) -> tuple[CompiledMessage, str]:
        context = get_escape_context(prefix, output_format)
        if node.offset is not None and (context.in_tag or (context.is_html and prefix.endswith("&"))):
            return "#", prefix + "#"  # a colour, an anchor or an entity, and not the plural's number
        if node.name == UNSUBSCRIBE_VARIABLE and self.field not in self.unsubscribe_fields:
            raise ValueError(f"{{{node.name}}} works only in {' and '.join(self.unsubscribe_fields)}")
        if context.unsafe_location:
            raise ValueError(f"{{{node.name}}} cannot be kept as text {context.unsafe_location}")
        expected_type = "url" if context.link_position == "start" else get_expected_type(node)
        param_type, get_value = self.scope.resolve_variable(node.name, expected_type)
        if context.link_position == "start" and param_type != "url":
            raise ValueError(f"{{{node.name}}} starts a link, so its type must be url")
        if context.link_position == "inside" and node.name == UNSUBSCRIBE_VARIABLE:
            raise ValueError(f"{{{UNSUBSCRIBE_VARIABLE}}} cannot be part of another link")
        is_localised = output_format != "data" and not context.link_position
        render = self._compile_formatter(node, param_type, get_value, is_localised=is_localised)
        is_percentage = node.has_percent_sign or prefix.endswith("%")
        if is_percentage and param_type == "string" and not context.link_position:
            render = _convert_result(render, _remove_percent_sign)
        if context.link_position == "inside":
            render = _convert_result(render, percent_encode)
        elif context.is_html:
            escape = html.escape if context.in_tag or context.in_plain_element else escape_html_text
            render = _convert_result(render, escape)
        return render, prefix + ("https://x" if param_type == "url" else "x")

    def _compile_formatter(
        self, node: Argument, param_type: ParamType, get_value: Getter, *, is_localised: bool
    ) -> TextRenderer:
        if node.format:
            if get_expected_type(node) == "date" and param_type == "date":
                return _convert_result(get_value, create_date_formatter(node, self.locale, self.timezone))
            if get_expected_type(node) == "number" and param_type in (*_NUMERIC_TYPES, "list"):
                get_value = _convert_result(get_value, len) if param_type == "list" else get_value
                return _convert_result(get_value, create_number_formatter(node, self.locale))
            raise ValueError(f"{node.name} is a {param_type}, and cannot be formatted as a {node.format}")
        if param_type in ("string", "url"):
            return get_value
        if param_type == "attachment":
            return _convert_result(get_value, get_file_name)
        if param_type == "boolean" or (param_type != "number" and not is_localised):
            return _convert_result(get_value, _format_plain)
        format_value: Callable[[Any], str]
        if not is_localised:
            format_value = _format_digits
        elif param_type == "list":
            format_value = create_list_formatter(self.locale)
        elif param_type == "date":
            format_value = create_date_formatter(node, self.locale, self.timezone)
        else:
            format_value = create_number_formatter(node, self.locale)
        return _convert_result(get_value, lambda value: "" if value == "" else format_value(value))


def get_file_name(key: str) -> str:
    return key.rpartition("/")[2]


def _format_plain(value: Any) -> str:
    if isinstance(value, str):
        return value
    return ",".join(value) if isinstance(value, list) else format_scalar(value).removesuffix(".0")


def _mark_percentages(nodes: list[Node]) -> list[Node]:
    """Set `has_percent_sign` on each argument that is followed by a literal `%`."""
    return [
        node._replace(has_percent_sign=True)
        if isinstance(node, Argument) and _starts_with_percent_sign(next_node)
        else node
        for node, next_node in zip_longest(nodes, nodes[1:])
    ]


def _starts_with_percent_sign(node: Node | None) -> bool:
    return isinstance(node, str) and node.lstrip(_SPACES).startswith("%")


def _remove_percent_sign(text: str) -> str:
    """Otherwise `{discount}% off` would render the imported value `15%` as "15%% off"."""
    return text[:-1].rstrip(_SPACES) if text.endswith("%") else text


def _format_digits(value: Number) -> str:
    return _format_plain(Decimal(value) if isinstance(value, str) else value)


def _has_user_attribute(node: Node) -> bool:
    return any(child.name.startswith(("user_", "has_user_")) for child in walk_nodes([node]))


def _memoize_last_params(render: TextRenderer) -> TextRenderer:
    """Cache the last result by the identity of `params`: a campaign's recipients share one unmodified dict."""
    cached: tuple[Values | None, str] = None, ""

    def render_memoized(params: Values, user: Values) -> str:
        nonlocal cached
        cached_params, text = cached
        if params is not cached_params:
            cached = params, (text := render(params, user))
        return text

    return render_memoized


def _convert_result(get_value: Getter, convert: Callable[[Any], Any]) -> Getter:
    return lambda params, user: convert(get_value(params, user))


def _concatenate_parts(parts: list[CompiledMessage]) -> CompiledMessage:
    if len(parts) <= 1:
        return parts[0] if parts else ""
    functions = [part for part in parts if not isinstance(part, str)]
    if len(functions) == 1:
        render = functions[0]
        head, tail = (part if isinstance(part, str) else "" for part in (parts[0], parts[-1]))
        return lambda params, user: head + render(params, user) + tail
    return lambda params, user: "".join(
        [part if isinstance(part, str) else part(params, user) for part in parts]
    )
