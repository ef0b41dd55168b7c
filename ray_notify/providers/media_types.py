"""Determines the Content-Type of an attachment."""

import mimetypes
import re
from email.message import Message

_OCTET_STREAM = "application/octet-stream"
# Python's own table, not the system's, so that every node returns the same type.
_MIME_TYPES = mimetypes.MimeTypes()
for _extension, _media_type in {
    ".ics": "text/calendar",
    ".vcf": "text/vcard",
    ".pkpass": "application/vnd.apple.pkpass",
    ".xlsm": "application/vnd.ms-excel.sheet.macroEnabled.12",
}.items():
    _MIME_TYPES.add_type(_media_type, _extension)
_MEDIA_TYPE = re.compile(r"[a-z]{1,20}/[\w.+-]{1,127}", re.ASCII)
_CHARSET = re.compile(r"[\w.:-]{1,40}", re.ASCII)
_CALENDAR_METHOD = re.compile(rb"^METHOD:([A-Z-]{1,40})\r?$", re.MULTILINE | re.IGNORECASE)


def get_content_type(filename: str, data: bytes, stored_type: str) -> str:
    """`stored_type`, the S3 object's Content-Type, supplies the charset and the type of an unknown extension."""
    stored_headers = Message()
    stored_headers["Content-Type"] = stored_type if "/" in stored_type else _OCTET_STREAM
    media_type, compression = _MIME_TYPES.guess_type("file." + filename.rpartition(".")[2])
    media_type = (
        "application/gzip" if compression == "gzip" else media_type or stored_headers.get_content_type()
    )
    # S3's default is binary/octet-stream. RFC 2046 forbids base64 for the composite types.
    if not _MEDIA_TYPE.fullmatch(media_type) or media_type.startswith(("binary/", "message/", "multipart/")):
        return _OCTET_STREAM
    parts = [media_type]
    if media_type.startswith("text/") and (
        charset := _get_charset(data, stored_headers.get_content_charset(""))
    ):
        parts.append(f"charset={charset}")
    # RFC 6047 requires the method of an invitation as a parameter too.
    if media_type == "text/calendar" and (method := _CALENDAR_METHOD.search(data)):
        parts.append(f"method={method[1].decode().upper()}")
    return "; ".join(parts)


def _get_charset(data: bytes, stored_charset: str) -> str | None:
    """Return None if the charset is neither declared nor UTF-8, because a wrong charset would corrupt the text."""
    if _CHARSET.fullmatch(stored_charset):
        return stored_charset
    try:
        data.decode()
    except UnicodeError:
        return None
    return "utf-8"
