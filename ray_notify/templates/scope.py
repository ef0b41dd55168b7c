"""Resolves each variable of a message to its type and to a function that gets its value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from ray_notify.model.validation import format_suggestion
from ray_notify.templates.errors import RenderError
from ray_notify_client.templates.params import Param, ParamType, format_scalar, is_blank, parse_text

type Values = Mapping[str, Any]
type Getter = Callable[[Values, Values], Any]

RESERVED_PREFIXES = ("user_", "digest_", "has_")
UNSUBSCRIBE_VARIABLE = "unsubscribe_url"
# The rendered value of {unsubscribe_url}, which the channel's renderer replaces. No other value can contain NUL.
UNSUBSCRIBE_SENTINEL = "\0"
_FAST_PATH_LENGTH = 200


class Variable(NamedTuple):
    type: ParamType
    get_value: Getter


def parse_attribute_options(declaration: Any) -> dict[str, Any]:
    """`name = "there"` is short for `name = { default = "there" }`."""
    return declaration if isinstance(declaration, dict) else {"default": declaration}


@dataclass(frozen=True)
class VariableScope:
    params: Mapping[str, Param]
    attribute_defaults: Values  # for one locale
    max_listed: int | None  # None unless the template is a digest
    attribute_types: dict[str, ParamType] = field(default_factory=dict)  # filled by resolve_variable

    def resolve_variable(self, name: str, expected_type: ParamType) -> Variable:
        """Raise ValueError if `name` is undefined. An attribute has no declared type and takes `expected_type`."""
        prefix, _, suffix = name.partition("_")
        if param := self.params.get(name):
            return Variable(param.type, _create_param_getter(name, param, expected_type))
        if name == UNSUBSCRIBE_VARIABLE:
            return Variable("url", lambda params, user: UNSUBSCRIBE_SENTINEL)
        if prefix == "user" and suffix:
            if self.attribute_types.get(suffix, "string") == "string":
                self.attribute_types[suffix] = expected_type
            default = self.attribute_defaults.get(suffix)
            return Variable(expected_type, _create_attribute_getter(suffix, expected_type, default))
        if prefix == "has" and suffix in self.params:
            return Variable("boolean", lambda params, user: suffix in params)
        if prefix == "has" and suffix.startswith("user_"):
            attribute = suffix.removeprefix("user_")
            return Variable("boolean", lambda params, user: not is_blank(user.get(attribute)))
        if prefix == "digest" and self.max_listed is None:
            raise ValueError(f"{{{name}}} needs a [digest] table")
        if name == "digest_count":
            return Variable("integer", lambda params, user: params.get("digest_count", 1))
        if prefix == "digest" and suffix in self.params:
            return Variable("list", self._create_digest_getter(suffix))
        raise ValueError(f"{{{name}}} is not declared in [params]{format_suggestion(name, self.params)}")

    def _create_digest_getter(self, name: str) -> Getter:
        param, max_listed = self.params[name], self.max_listed
        if param.type not in ("string", "integer", "list"):
            raise ValueError(f"{{digest_{name}}} lists strings, integers or lists, not a {param.type}")

        def get_distinct_values(params: Values, user: Values) -> list[str]:
            distinct: dict[str, None] = {}
            for event in params.get("digest_items") or (params,):
                if (value := event.get(name, param.default)) is not None:
                    distinct |= dict.fromkeys(value if isinstance(value, list) else [str(value)])
            return list(distinct)[:max_listed]

        return get_distinct_values


def _create_param_getter(name: str, param: Param, expected_type: ParamType) -> Getter:
    default = param.default
    if default is None and param.optional and expected_type in ("string", "url"):
        default = ""

    def get_param(params: Values, user: Values) -> Any:
        if (value := params.get(name, default)) is None:
            # Intake checked required params, so one can only be missing because the template changed.
            raise RenderError(f"missing_param:{name}", is_template_error=param.required)
        return value

    def get_number(params: Values, user: Values) -> Any:
        if (value := params.get(name)) is None:
            value = get_param(params, user)
        return str(value) if type(value) is Decimal else value

    return get_number if param.type == "number" else get_param


def _create_attribute_getter(name: str, expected_type: ParamType, default: Any) -> Getter:
    param = Param(expected_type)

    def convert_value(value: Any) -> Any:
        if expected_type != "string":
            checked = param.check_value(parse_text(expected_type, value))
            return str(checked) if type(checked) is Decimal else checked
        if isinstance(value, int | float):
            return format_scalar(value).removesuffix(".0")
        if isinstance(value, list):
            return ", ".join(map(convert_value, value))
        return param.check_value(value).strip()

    try:
        if default is not None and not (default == "" and expected_type in ("string", "url")):
            default = convert_value(default)
    except ValueError as error:
        raise ValueError(f"the default of the attribute {name} {error}") from None

    def get_attribute(params: Values, user: Values) -> Any:
        value = user.get(name)
        if not is_blank(value):
            try:
                return convert_value(value)
            except ValueError as error:
                reason = f"bad_attribute:{name}"
                raise RenderError(reason, False, f"{reason}: the value {error}") from None
        if default is None:
            raise RenderError(f"missing_attribute:{name}", is_template_error=False)
        return default

    def get_plain_text(params: Values, user: Values) -> Any:
        """The fast path for a short printable string, which needs no further validation."""
        value = user.get(name)
        if (
            type(value) is str
            and len(value) < _FAST_PATH_LENGTH
            and value.isprintable()
            and (text := value.strip())
        ):
            return text
        return get_attribute(params, user)

    return get_plain_text if expected_type == "string" else get_attribute
