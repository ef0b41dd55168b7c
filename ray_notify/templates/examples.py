"""The values that previews and lint use where a template gives no `example`."""

from typing import Any

from ray_notify.templates.scope import Values
from ray_notify_client.templates.params import Param, ParamType

_EXAMPLES_BY_TYPE: dict[str, Any] = {
    "integer": 2,
    "number": 12.5,
    "boolean": True,
    "date": "2030-09-25T12:30:00+00:00",
    "url": "https://example.com/a1b2c3d4",
    "attachment": "example.pdf",
    "list": ["first", "second"],
}
# These have typical lengths, because lint measures the content that is rendered with them.
_EXAMPLES_BY_PROFILE_FIELD = {
    "email": "ann.example@example.com",
    "phone": "+14155550123",
    "locale": "en-US",
    "timezone": "America/New_York",
}


def get_example_param(name: str, param: Param) -> Any:
    if param.example is not None:
        return param.example
    if param.default is not None:
        return param.default
    return _EXAMPLES_BY_TYPE.get(param.type, "123456" if param.secret else f"({name})")


def get_example_attribute(name: str, param_type: ParamType, options: Values) -> Any:
    default = _EXAMPLES_BY_TYPE.get(param_type) or _EXAMPLES_BY_PROFILE_FIELD.get(name, f"(user_{name})")
    return options.get("example", default)
