"""Maps the columns of a users file to user fields, and parses each row into an ImportRecord."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ray_notify.imports.cells import get_exact_text, parse_timestamp, reject_unreadable_cells
from ray_notify.imports.consent_columns import (
    ConsentDetector,
    is_consent_name,
    parse_consent,
    suggest_correction,
)
from ray_notify.imports.credentials import CredentialFilter, can_contain_credential
from ray_notify.imports.readers import TableRow
from ray_notify.model.channels import CHANNELS, CONTACT_CHANNELS, Channel
from ray_notify.model.errors import InvalidError
from ray_notify.model.settings import Settings
from ray_notify.users import fields
from ray_notify.users.attribute_paths import is_nested, iterate_leaves, list_aliases, normalise_header
from ray_notify.users.country_columns import find_country_cells, parse_user_phone
from ray_notify_client.values.booleans import parse_boolean

_OPT_OUT_COLUMNS = {"opt_out": CHANNELS} | {f"{channel}_opt_out": (channel,) for channel in CHANNELS}
_DEVICE_COLUMNS = ("gateway", "token", "receipts", "last_seen")
_STANDARD_COLUMNS = (
    "id",
    *fields.TEXT_FIELDS,
    *_DEVICE_COLUMNS,
    *_OPT_OUT_COLUMNS,
    "sms_opt_in",
    "topics",
    "attributes",
)
# Without underscores, so that "E-mail", "timeZone" and "Opt Out" all match.
_COLUMN_ALIASES = {name.replace("_", ""): name for name in _STANDARD_COLUMNS} | {
    "emailaddress": "email",
    "phonenumber": "phone",
    "devicetoken": "token",
    "pushtoken": "token",
    "optedout": "opt_out",
    "unsubscribed": "opt_out",
}
_MAX_TOPICS = 1000
_MAX_LAST_SEEN_AHEAD_SECONDS = 86400
# Cells of these columns stay text even if all look like numbers: version 1.100 is not 1.1.
_IDENTIFIER_NAME = re.compile(r"version|(^|_)(build|release|sku|id)$")


class ImportedDevice(NamedTuple):
    gateway: str
    token: str
    receipts: bool | None
    last_seen: float | None


class ImportRecord(NamedTuple):
    line: int
    id: str
    fields: dict[str, Any]  # keyed by the names in TEXT_FIELDS
    attributes: dict[str, Any]
    device: ImportedDevice | None
    topics: Sequence[str]
    opt_outs: Sequence[Channel]
    sms_opt_in: bool
    # The unparsed phone number, if neither it nor the row names a country, because the user's other attributes may.
    # `fields` then has the number as parsed in `default_country`, if it is valid there.
    national_phone: str | None = None


class RejectedOptOut(NamedTuple):
    """The valid parts of the opt-out in a rejected row."""

    user_id: str | None
    channels: Sequence[Channel]
    addresses: dict[Channel, str]


class ColumnMapping:
    """Maps each column of a file to a standard field or an attribute.

    `trusted_attributes` are stored even if they look like consent or credentials.
    """

    def __init__(
        self, settings: Settings, columns: Sequence[str], now: float, trusted_attributes: Collection[str] = ()
    ) -> None:
        self._settings = settings
        self._now = now
        self._device_gateways = fields.list_device_gateways(settings)
        self._file_columns = columns
        self._trusted_attributes = frozenset(map(normalise_header, trusted_attributes))
        self._consent_detector = ConsentDetector()
        self.credential_filter = CredentialFilter(self._trusted_attributes)
        self.attributes: list[str] = []
        self._columns_by_field = {name: name for name in _STANDARD_COLUMNS if name in columns}
        for column in columns:
            field = _COLUMN_ALIASES.get(column.replace("_", ""))
            if field and field not in self._columns_by_field:
                self._columns_by_field[field] = column
            elif column not in _STANDARD_COLUMNS and not self.credential_filter.is_credential(column):
                self.attributes.append(column)
        self._reject_consent_attributes({name: [] for name in self.attributes})
        needs_gateway_column = "token" in self._columns_by_field and len(self._device_gateways) != 1
        if needs_gateway_column and "gateway" not in self._columns_by_field:
            raise InvalidError("the column 'token' needs a column 'gateway' beside it")
        self._renamed_columns = [
            (column, field) for field, column in self._columns_by_field.items() if column != field
        ]
        self._text_fields = [
            name for name in fields.TEXT_FIELDS if name in self._columns_by_field and name != "phone"
        ]
        self._opt_out_columns = [name for name in _OPT_OUT_COLUMNS if name in self._columns_by_field]

    @property
    def untyped_columns(self) -> list[str]:
        """The columns whose text may be a number or a date in the file's notation."""
        columns = [name for name in self.attributes if not _IDENTIFIER_NAME.search(name)]
        if "last_seen" in self._columns_by_field:
            columns.append(self._columns_by_field["last_seen"])
        return columns

    def check_consent_columns(self, rows: Sequence[TableRow]) -> None:
        """Raise InvalidError if the values of an attribute in `rows` look like consent."""
        cells_by_path: dict[str, list[Any]] = defaultdict(list)
        for column in (*self.attributes, *filter(None, [self._columns_by_field.get("attributes")])):
            cells = [row.values.get(column) for row in rows]
            has_objects = not {dict, list}.isdisjoint(map(type, cells))
            if not has_objects and not is_nested(next(filter(None, cells), None)):
                cells_by_path[column] += cells
                continue
            for cell in cells:
                for path, leaf in iterate_leaves(column, cell):
                    cells_by_path[path.removeprefix("attributes.")].append(leaf)
        for cells in cells_by_path.values():
            if len(cells) < len(rows):  # an absent key is a blank cell
                cells.append(None)
        self._reject_consent_attributes(cells_by_path)

    def _reject_consent_attributes(self, cells_by_name: dict[str, list[Any]]) -> None:
        """A consent column that is stored as an attribute would not stop messages to users who opted out."""
        findings = []
        for name, cells in cells_by_name.items():
            if not self._trusted_attributes.isdisjoint(list_aliases(name)):
                continue
            finding = f"the column {name!r} looks like consent"
            if is_consent_name(name):
                findings.append(f"{finding}: {suggest_correction(name)}")
            elif cells and (indicator := self._consent_detector.find_consent_indicator(name, cells)):
                findings.append(f"{finding}, as it holds {indicator}: {suggest_correction(name)}")
        if findings:
            raise InvalidError(
                f"{'; '.join(findings)}. If a column is not consent, pass --attribute with its name"
            )

    def parse_row(self, row: TableRow) -> ImportRecord:
        """Raises ValueError."""
        if row.error:
            raise ValueError(row.error)
        reject_unreadable_cells(row.values)
        values = self._rename_columns(row.values) if self._renamed_columns else row.values
        profile = {name: self._parse_field(values, name) for name in self._text_fields if name in values}
        national_phone = None
        if "phone" in values:
            text = get_exact_text(values, "phone")
            if "+" not in text and not find_country_cells(values):
                national_phone = text
                with suppress(ValueError):  # the merge parses it again, and rejects the row if it is invalid
                    profile["phone"] = fields.clean_field("phone", text, self._settings.default_country)
            else:
                profile["phone"] = parse_user_phone(text, self._settings.default_country, values)
        has_opt_in = "sms_opt_in" in values and _parse_consent_cell(values, "sms_opt_in")
        if has_opt_in and "phone" not in values:
            raise ValueError("sms_opt_in: it needs the phone number that it was given for")
        return ImportRecord(
            row.line,
            fields.check_user_id(values["id"]),
            profile,
            self._parse_attributes(values),
            self._parse_device(values) if "token" in values else None,
            _parse_topics(values["topics"]) if "topics" in values else (),
            [
                channel
                for name in self._opt_out_columns
                if _parse_consent_cell(values, name)
                for channel in _OPT_OUT_COLUMNS[name]
            ],
            has_opt_in,
            national_phone,
        )

    def recover_opt_out(self, row: TableRow) -> RejectedOptOut | None:
        """Return the opt-out in the rejected `row`, or None if it has no opt-out, or no valid id or address."""
        alignments = list(map(self._rename_columns, self._list_alignments(row)))
        channels = [
            channel
            for name in self._opt_out_columns
            if _parse_if_consistent(alignments, name, _parse_consent_cell)
            for channel in _OPT_OUT_COLUMNS[name]
        ]
        if not channels:
            return None
        addresses = {
            traits.name: contact.value
            for kind, traits in CONTACT_CHANNELS.items()
            if traits.name in channels
            and (contact := _parse_if_consistent(alignments, kind, self._parse_field))
        }
        user_id = _parse_if_consistent(alignments, "id", _parse_user_id)
        return RejectedOptOut(user_id, channels, addresses) if user_id or addresses else None

    def describe_opt_out(self, row: TableRow, recorded: RejectedOptOut | None) -> str:
        """Return a suffix for the reason of the rejected `row`, which says whether its opt-outs were recorded."""
        alignments = list(map(self._rename_columns, self._list_alignments(row)))
        unrecorded = [
            name
            for name in self._opt_out_columns
            if (not row.values or _parse_if_consistent(alignments, name, _parse_consent_cell) is not False)
            and not (recorded and set(_OPT_OUT_COLUMNS[name]) <= set(recorded.channels))
        ]
        if not unrecorded:
            return "; its opt-out was recorded" if recorded else ""
        columns = " or ".join(unrecorded)
        return f"; no opt-out was recorded from {columns}, so this user may still get marketing"

    def _list_alignments(self, row: TableRow) -> list[dict[str, Any]]:
        """Return each possible assignment of the row's cells to columns.

        A row with too many cells has one for each free-text column, which may hold an unquoted separator.
        """
        if (shifted_values := row.shifted_values) is None:
            return [row.values]
        return [
            {
                column: source[column]
                for index, column in enumerate(self._file_columns)
                if column in (source := row.values if index <= split_index else shifted_values)
            }
            for split_index, split_column in enumerate(self._file_columns)
            if split_column in self.attributes or split_column == self._columns_by_field.get("topics")
        ] or [row.values]

    def _rename_columns(self, values: dict[str, Any]) -> dict[str, Any]:
        return values | {field: values[column] for column, field in self._renamed_columns if column in values}

    def _parse_field(self, values: dict[str, Any], name: str) -> fields.Contact | str:
        if name not in CONTACT_CHANNELS and type(cell := values[name]) is str:
            return _parse_profile_field(name, cell)
        text = get_exact_text(values, name)
        if name == "phone":
            return parse_user_phone(text, self._settings.default_country, values)
        return fields.clean_field(name, text, None)

    def _parse_attributes(self, values: dict[str, Any]) -> dict[str, Any]:
        attributes = {name: values[name] for name in self.attributes if name in values}
        if "attributes" in values:
            attributes = _parse_nested_attributes(values["attributes"]) | attributes
        needs_filter = "attributes" in values  # the names of columns are checked once, in __init__
        for name, value in attributes.items():
            if type(value) is str and not value.isascii():  # macOS writes accents as separate characters
                attributes[name] = unicodedata.normalize("NFC", value)
            needs_filter = needs_filter or can_contain_credential(value)
        if needs_filter:
            attributes = self.credential_filter.remove_credentials(attributes)
        return attributes and fields.check_attributes(attributes)

    def _parse_device(self, values: dict[str, Any]) -> ImportedDevice:
        if "gateway" in values:
            gateway = get_exact_text(values, "gateway")
            if gateway not in self._settings.gateways:
                matches = (name for name in self._settings.gateways if name.lower() == gateway.lower())
                gateway = next(matches, gateway)
        elif len(self._device_gateways) == 1:
            gateway = self._device_gateways[0]
        else:
            raise ValueError("gateway: missing beside a token")
        return ImportedDevice(
            gateway,
            fields.clean_token(self._settings, gateway, get_exact_text(values, "token")),
            _parse_cell(values, "receipts", parse_boolean) if "receipts" in values else None,
            _parse_cell(values, "last_seen", self._parse_last_seen) if "last_seen" in values else None,
        )

    def _parse_last_seen(self, cell: Any) -> float:
        seconds = parse_timestamp(cell)
        if seconds > self._now + _MAX_LAST_SEEN_AHEAD_SECONDS:
            raise ValueError("must not be in the future")
        return seconds


def _parse_cell[T](values: dict[str, Any], name: str, parse_value: Callable[[Any], T]) -> T | None:
    """Return None if the cell is blank. A ValueError names the column and the value."""
    try:
        return parse_value(values[name]) if name in values else None
    except ValueError as error:
        raise ValueError(f"{name}: {str(values[name])[:40]!r} {error}") from None


def _parse_consent_cell(values: dict[str, Any], name: str) -> bool:
    return bool(_parse_cell(values, name, partial(parse_consent, is_opt_out=name in _OPT_OUT_COLUMNS)))


@lru_cache(maxsize=4096)
def _parse_profile_field(name: str, text: str) -> fields.Contact | str:
    """Cached, because a file has few distinct locales, time zones and quiet hours."""
    return fields.clean_field(name, text, None)


def _parse_user_id(values: dict[str, Any], name: str) -> str:
    return fields.check_user_id(get_exact_text(values, name))


def _parse_if_consistent(
    alignments: Sequence[dict[str, Any]], name: str, parse_cell: Callable[[dict[str, Any], str], Any]
) -> Any:
    """Return the value of the column `name` if all `alignments` in which it is valid agree, or else None."""
    results = set()
    for values in alignments:
        with suppress(ValueError):
            results.add(parse_cell(values, name))
    return results.pop() if len(results) == 1 else None


def _parse_nested_attributes(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("attributes: expected an object, or a column for each attribute")
    return {name: item for name, item in value.items() if item is not None}


def _parse_topics(value: Any) -> list[str]:
    names = value if isinstance(value, list) else re.split(r"[,;|\n]", str(value))
    if len(names) > _MAX_TOPICS:
        raise ValueError(f"topics: a row has at most {_MAX_TOPICS:,}")
    return [
        fields.check_topic(unicodedata.normalize("NFC", text))
        for name in names
        if name is not None and (text := str(name).strip())
    ]
