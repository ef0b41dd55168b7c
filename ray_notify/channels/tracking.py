"""Adds the open pixel and signed click links to an email, and reads their tokens."""

import html
import re
import struct
from dataclasses import replace
from html.entities import html5

from ray_notify.channels.email import UNSUBSCRIBE_PLACEHOLDER, Email
from ray_notify.model.settings import Settings
from ray_notify.model.signing import Signer

_DELIVERY_STRUCT = struct.Struct(">qq")  # notification id, address id
# Once signed, a longer URL could exceed the 2,000 characters that all mail clients accept.
_MAX_TRACKED_URL_BYTES = 1400
# Outlook shows a button as a VML shape, which has its own href.
_LINK_TAGS = "a|area|v:(?:roundrect|rect|oval|shape|image|group|line|polyline|curve|arc)"
_ANCHOR = re.compile(rf"""<(?:{_LINK_TAGS})\s(?:"[^"<]*"|'[^'<]*'|[^'"<>])*+>""", re.IGNORECASE)
_ATTRIBUTE = re.compile(r"""([^\s=]++)(?:\s*+=\s*+("[^"]*"|'[^']*'|[^\s>]++))?""")
_ENTITY = re.compile(r"&(#[xX]?[0-9a-fA-F]{1,7};|\w+;)")
_BODY_END = re.compile(r"</body\s*>|\Z", re.IGNORECASE)


def add_tracking(
    email: Email, settings: Settings, signer: Signer, notification_id: int, address_id: int
) -> Email:
    """Return a copy whose HTML has the pixel and signed links that `settings.analytics` enables."""
    if not (markup := email.html):
        return email
    base_url = settings.base_url
    delivery = _DELIVERY_STRUCT.pack(notification_id, address_id)

    def rewrite_href(match: re.Match[str]) -> str:
        if match[1].lower() != "href" or not match[2]:
            return match[0]
        url = _ENTITY.sub(_decode_entity, match[2][1:-1] if match[2][0] in "\"'" else match[2]).strip()
        if not _is_trackable(url, base_url):
            return match[0]
        token = signer.sign_token("click link", delivery + url.encode())
        return f'href="{html.escape(base_url)}/c/{token}"'

    if settings.analytics.track_clicks:
        markup = _ANCHOR.sub(lambda anchor: _ATTRIBUTE.sub(rewrite_href, anchor[0]), markup)
    if settings.analytics.track_opens:
        pixel_url = f"{html.escape(base_url)}/o/{signer.sign_token('pixel', delivery)}"
        pixel = f'<img src="{pixel_url}" width="1" height="1" alt="">'
        markup = _BODY_END.sub(lambda end: pixel + end[0], markup, count=1)
    return replace(email, html=markup)


def read_pixel_token(signer: Signer, token: str) -> tuple[int, int]:
    """Return (notification id, address id)."""
    notification_id, address_id = _DELIVERY_STRUCT.unpack(signer.verify_token("pixel", token))
    return notification_id, address_id


def read_click_token(signer: Signer, token: str) -> tuple[int, int, str]:
    """Return (notification id, address id, destination URL). The signature covers all three."""
    data = signer.verify_token("click link", token)
    notification_id, address_id = _DELIVERY_STRUCT.unpack_from(data)
    return notification_id, address_id, data[_DELIVERY_STRUCT.size :].decode()


def _decode_entity(entity: re.Match[str]) -> str:
    """`html.unescape` alone would also decode the `&copy` in `?a=1&copy=2`, which has no semicolon."""
    return html.unescape(entity[0]) if entity[1][0] == "#" else html5.get(entity[1], entity[0])


def _is_trackable(url: str, base_url: str) -> bool:
    return (
        url.lower().startswith(("http://", "https://"))
        and url.isprintable()
        and len(url.encode()) <= _MAX_TRACKED_URL_BYTES
        and UNSUBSCRIBE_PLACEHOLDER not in url
        and not url.startswith(f"{base_url}/u/")
    )
