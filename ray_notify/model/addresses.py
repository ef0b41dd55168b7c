"""Normalizes email addresses and phone numbers, so that consent and ownership apply to every input format."""

import re
from contextlib import suppress
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ray_notify_client.values.text import clean_text

if TYPE_CHECKING:
    from phonenumbers import PhoneNumber

_FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_PLAIN_EMAIL = re.compile(
    r"[\w%+-]{1,64}(?:\.[\w%+-]{1,64}){0,8}@(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]{2,24}", re.ASCII
)
_NAME_AND_EMAIL = re.compile(r"(?P<name>[^<>\r\n]*)<(?P<address>[^<>]*)>")
_MAILTO_SCHEME = re.compile(r"^mailto:", re.IGNORECASE)

_E164 = re.compile(r"\+[1-9][0-9]{6,14}")
_SEPARATORS = re.compile(r"[ ()-]+")
_LETTER = re.compile(r"[^\W\d_]")
_PHONE_SCHEME = re.compile(r"^(?:tel|sms|mms|rcs|whatsapp):", re.IGNORECASE)
_FLOAT_SUFFIX = re.compile(r"^(\+?[0-9]+)\.0+$")  # a number that passed through a float column
# Retired formats that carriers and old records still use, and that libphonenumber no longer converts.
_RETIRED_NUMBER_FORMATS = {
    52: (re.compile(r"(?:1|01|04[45])([2-9][0-9]{9})"), r"\1"),  # Mexico's prefixes, retired in 2019
    55: (re.compile(r"([1-9]{2})([689][0-9]{7})"), r"\g<1>9\2"),  # Brazil's mobiles before the ninth digit
}
_ARGENTINE_WITHOUT_MOBILE_TOKEN = re.compile(r"\+54[1-3][0-9]{9}")


class _MobilePattern(NamedTuple):
    pattern: re.Pattern[str]
    country: str


def normalise_contact(text: str, default_country: str | None) -> str:
    """Normalize `text` as an email address if it has an @, or else as a phone number. Raises ValueError."""
    if "@" in text:
        return normalise_email(text)
    if not any(map(str.isdigit, text)):
        raise ValueError("expected an email address or a phone number")
    return normalise_phone(text, default_country)[0]


def get_address_key(address: str) -> str:
    """Return a key that is equal for all normalized addresses of one recipient.

    An Argentine mobile is written with or without a 9 after +54. Both forms are valid, so each is sent to as given.
    """
    if address.startswith("+54") and _ARGENTINE_WITHOUT_MOBILE_TOKEN.fullmatch(address):
        return f"+549{address[3:]}"
    return address.lower()


def normalise_email(text: str) -> str:
    """The bare address, with an ASCII, lower-case domain. Raises ValueError."""
    # Fast path for large imports: the validator takes 50 times as long.
    if len(text) <= 64 and _PLAIN_EMAIL.fullmatch(text):
        return text
    return _parse_email(text)


def _parse_email(text: str) -> str:
    import email_validator

    if len(text) > 320:
        raise ValueError("not an email address: too long")
    address = _extract_email(_clean_address(text).rstrip(";,"))  # copied from a list of recipients
    # The library's documented switch for domains such as corp.local, which a private SMTP relay delivers to.
    email_validator.SPECIAL_USE_DOMAIN_NAMES.clear()
    try:
        validated = email_validator.validate_email(address, check_deliverability=False, allow_smtputf8=False)
    except email_validator.EmailNotValidError as error:
        raise ValueError(f"not an email address: {error}") from None
    # The library would lower-case some local parts, such as Info, which the fast path keeps as written.
    return f"{address.rpartition('@')[0]}@{validated.ascii_domain}"


def _clean_address(text: str) -> str:
    text = clean_text(text)
    return text if text.isascii() else text.translate(_FULL_WIDTH_TO_ASCII)


def _extract_email(text: str) -> str:
    """Removes a display name and `mailto:`. The name may have an unquoted comma, as Outlook writes it."""
    match = _NAME_AND_EMAIL.fullmatch(text)
    name, address = (match["name"], match["address"].strip()) if match else ("", text)
    address = _MAILTO_SCHEME.sub("", address)
    if address.count("@") > 1 or ("@" in name and name.strip(" \"'").lower() != address.lower()):
        raise ValueError("not an email address: expected one address, but it has more than one @")
    return address


def normalise_phone(text: str, country: str | None, *, is_recipient_country: bool = False) -> tuple[str, str]:
    """The E.164 number and its country. Raises ValueError.

    `country` applies to a number without a calling code. `is_recipient_country` is true if `country` was given
    for this recipient, and false if it is a default.
    """
    # Fast path for large imports: matching the mobile pattern is many times faster than parsing.
    number = text if _E164.fullmatch(text) else _convert_plain_number(text, country)
    if number and (mobile := _get_mobile_pattern(number[:4])) and mobile.pattern.fullmatch(number):
        return number, mobile.country
    return _parse_phone(text, country, is_recipient_country)


def _convert_plain_number(text: str, country: str | None) -> str | None:
    """The fast path's E.164 candidate for a number that has only separators, or is in national format."""
    number = _SEPARATORS.sub("", text)
    if country and not number.startswith("+"):
        calling_code, trunk_prefix = _get_dialling_prefixes(country)
        if number.startswith(("00", calling_code)) or not number.startswith(trunk_prefix):
            return None
        number = f"+{calling_code}{number.removeprefix(trunk_prefix)}"
    return number if _E164.fullmatch(number) else None


@lru_cache(maxsize=1024)
def _get_mobile_pattern(number_prefix: str) -> _MobilePattern | None:
    """Return libphonenumber's pattern for mobiles in the main country of the calling code in `number_prefix`."""
    import phonenumbers

    for code in (number_prefix[1:2], number_prefix[1:3], number_prefix[1:4]):
        if regions := phonenumbers.COUNTRY_CODE_TO_REGION_CODE.get(int(code)):
            metadata = phonenumbers.PhoneMetadata.metadata_for_region(regions[0])
            if metadata and metadata.mobile and metadata.mobile.national_number_pattern:
                prefix = metadata.national_prefix_for_parsing or "0"
                pattern = rf"\+{code}(?!{prefix})(?:{metadata.mobile.national_number_pattern})"
                return _MobilePattern(re.compile(pattern), regions[0])
    return None


def _parse_phone(text: str, country: str | None, is_recipient_country: bool = False) -> tuple[str, str]:
    import phonenumbers

    text = _FLOAT_SUFFIX.sub(r"\1", _PHONE_SCHEME.sub("", _clean_address(text)))
    if _LETTER.search(text):  # the library would dial them as keypad digits, or drop an extension
        raise ValueError("not a phone number: it has letters")
    if any(separator in text for separator in ",;#~"):  # the library would drop what follows
        raise ValueError("not a phone number: it has an extension or a second number")
    if "+" in text:
        number = _parse_number(text, country)
        if number is None:
            raise ValueError("not a phone number: expected +14155550123")
        if phonenumbers.is_possible_number_with_reason(number) != phonenumbers.ValidationResult.IS_POSSIBLE:
            raise ValueError("not a phone number: it has too few or too many digits")
    else:
        number = _resolve_without_plus(
            phonenumbers.normalize_digits_only(text), country, is_recipient_country
        )
    region = phonenumbers.region_code_for_number(number) or phonenumbers.region_code_for_country_code(
        number.country_code or 0
    )
    return _format_e164(number), region


def _parse_number(text: str, country: str | None) -> PhoneNumber | None:
    """`phonenumbers.parse`, which also converts a retired format."""
    import phonenumbers

    with suppress(phonenumbers.NumberParseException):
        number = phonenumbers.parse(text, country)
        if retired := _RETIRED_NUMBER_FORMATS.get(number.country_code or 0):
            pattern, replacement = retired
            if match := pattern.fullmatch(phonenumbers.national_significant_number(number)):
                return phonenumbers.PhoneNumber(number.country_code, int(match.expand(replacement)))
        return number
    return None


def _resolve_without_plus(digits: str, country: str | None, is_recipient_country: bool) -> PhoneNumber:
    """Chooses between the national and the international interpretation, or raises ValueError."""
    # Many foreign numbers have a possible length in `country`, so only a valid number counts.
    national, is_national_mobile = _parse_valid_number(digits, country)
    calling_code, trunk_prefix = _get_dialling_prefixes(country) if country else ("00", "")
    may_be_international = digits.startswith(("00", calling_code))
    if national:
        if may_be_international:
            is_certain = _format_e164(national) == f"+{digits}"
        else:
            is_as_written = digits.startswith(trunk_prefix) and digits.endswith(str(national.national_number))
            is_certain = is_recipient_country or (is_national_mobile and is_as_written)
        if is_certain:
            return national
    international, is_international_mobile = _parse_valid_number("+" + digits.removeprefix("00"), None)
    if national and international and national != international:
        if may_be_international and is_national_mobile != is_international_mobile:
            return national if is_national_mobile else international
        if may_be_international or is_international_mobile:
            raise ValueError(
                f"ambiguous phone number: it is valid both in {country} and with the calling code "
                f"+{international.country_code}: begin with + and the country code"
            )
    # Digits with a foreign calling code and no 00 could equally be a mistyped national number.
    if number := national or (international if may_be_international else None):
        return number
    if country is None:
        raise ValueError("not a phone number: begin with + and the country code, or set default_country")
    raise ValueError(f"not a phone number in {country}: begin with + and the country code")


def _parse_valid_number(text: str, country: str | None) -> tuple[PhoneNumber | None, bool]:
    """The number if it is valid, and whether it can be a mobile."""
    from phonenumbers import PhoneNumberType, number_type

    number = _parse_number(text, country)
    if number is None or (line_type := number_type(number)) == PhoneNumberType.UNKNOWN:
        return None, False
    return number, line_type in (PhoneNumberType.MOBILE, PhoneNumberType.FIXED_LINE_OR_MOBILE)


@cache
def _get_dialling_prefixes(country: str) -> tuple[str, str]:
    """The calling code, and the trunk prefix that a mobile number needs: 0 in Germany, but none in India."""
    import phonenumbers

    calling_code = str(phonenumbers.country_code_for_region(country))
    metadata = phonenumbers.PhoneMetadata.metadata_for_region(country)
    example = phonenumbers.example_number_for_type(country, phonenumbers.PhoneNumberType.MOBILE)
    if not (metadata and metadata.national_prefix and example):
        return calling_code, ""
    formatted = phonenumbers.format_number(example, phonenumbers.PhoneNumberFormat.NATIONAL)
    is_written = phonenumbers.normalize_digits_only(formatted).startswith(metadata.national_prefix)
    is_optional = any(
        number_format.national_prefix_optional_when_formatting for number_format in metadata.number_format
    )
    return calling_code, metadata.national_prefix if is_written and not is_optional else ""


def _format_e164(number: PhoneNumber) -> str:
    import phonenumbers

    return phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.E164)
