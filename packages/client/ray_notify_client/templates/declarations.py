"""What a template file declares besides its text: the category, `[params]` and `[digest]`."""

import unicodedata
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, StrictBool, model_validator

from ray_notify_client.model.durations import PositiveDuration
from ray_notify_client.model.validation import Name, StrictModel
from ray_notify_client.templates.params import Param, ParamType
from ray_notify_client.values.decimals import encode_decimal

MAX_DIGEST_ITEMS = 20


def _check_identifier(name: str) -> str:
    if not name.isidentifier() or len(name) > 64:
        raise ValueError(
            "a name has up to 64 letters, digits and underscores, and does not begin with a digit"
        )
    return unicodedata.normalize("NFC", name)


Identifier = Annotated[str, AfterValidator(_check_identifier)]


class ParamDeclaration(StrictModel):
    type: ParamType = "string"
    default: Any = None
    optional: StrictBool = False
    max_length: int | None = Field(default=None, ge=1, le=65_536)
    example: Any = None
    secret: StrictBool = False

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    def serialize_options(self) -> dict[str, Any]:
        options = self.model_dump(exclude_defaults=True) | {"type": self.type}
        param = Param.parse_declaration(options)
        for key in options.keys() & {"default", "example"}:
            try:
                value = param.check_value(options[key])
            except ValueError as error:
                raise ValueError(f"{key} {error}") from None
            options[key] = encode_decimal(value) if isinstance(value, Decimal) else value
        return options

    @model_validator(mode="after")
    def _check_default_and_example(self) -> Self:
        self.serialize_options()
        return self


class DigestDeclaration(StrictModel):
    window: PositiveDuration
    max_listed: int = Field(default=MAX_DIGEST_ITEMS, ge=1, le=MAX_DIGEST_ITEMS)


class TemplateDeclarations(BaseModel):
    """The part of a template file that `TemplateSchema` reads. The server also validates the text."""

    category: Name
    params: dict[Identifier, ParamDeclaration] = Field(default_factory=dict)
    digest: DigestDeclaration | None = None
    locales: dict[str, dict[str, Any]] = Field(default_factory=dict)
