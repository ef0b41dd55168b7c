"""Parses the consent cells of an import, and detects attribute columns that appear to hold consent."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ray_notify.imports.cells import parse_timestamp
from ray_notify.model.channels import Channel, get_traits
from ray_notify_client.values.booleans import parse_boolean

# Names that record consent whatever the column holds. The last three are from Mailchimp and OneSignal.
_CONSENT_NAME = re.compile(
    r"unsub|(?<![a-z])opt(ed)?_?(out|in)|opt(ed)?out|(?<![a-z])(do_?not|dnc(?![a-z]))"
    r"|^(clean_time|invalid_identifier|notification_types)$"
)
# Suffixes of names that only describe a choice: when, where or why it was made.
_DETAIL_SUFFIX = (
    r"ip(_?address)?|source|url|link|method|form|location|country|reason(_other)?|title|_id|token"
)
_OPT_IN_DETAIL_NAME = re.compile(
    rf"opt(ed)?_?in_?((date|time)_?(time|stamp)?|at|on|ts|{_DETAIL_SUFFIX})(_?utc)?$"
)
_DETAIL_NAME = re.compile(rf"({_DETAIL_SUFFIX})$")
_OPT_OUT_NAME = re.compile(r"unsub|opt(ed)?_?out|do_?not|dnc|^(clean_time|invalid_identifier)$")
_NAME_PATTERNS_BY_CHANNEL: dict[Channel, re.Pattern[str]] = {
    "email": re.compile(r"mail|newsletter|bounce|^clean_time$"),
    "sms": re.compile(r"sms|text"),
    "push": re.compile(r"push|^(invalid_identifier|notification_types)$"),
}
_MESSAGE_WORD = r"(e_?mail|mail|sms|text|push|contact|notif|promo|offer|marketing)"
# Names that record consent if the column holds a yes, a date or a state.
_SUPPRESSION_NAME = re.compile(
    r"suppress|(black|block|deny)_?list|bounce|complain|spam|abgemeldet|abmeld|d[eé]sabonn|d[eé]sinscri"
    rf"|(^|_)(no|stop|disable|block|exclude(_from)?)_?{_MESSAGE_WORD}"
    rf"|(^|_){_MESSAGE_WORD}[a-z]*_?(disabled|blocked|stop)"
)
# Names that record consent if the column holds a no, a state, or both yeses and blanks.
_PERMISSION_NAME = re.compile(
    r"subscribed|^subscribe$|consent|newsletter|marketing|mailing_?list|(mail|contact|market)able|einwilligung|^gdpr"
    rf"|(^|_)(allow|accept|can|may|receive|want|send|enable|ok_?to)s?_?{_MESSAGE_WORD}"
    rf"|(^|_){_MESSAGE_WORD}[a-z]*_?(ok$|enabled|allowed|permission|subscri|notif|pref)"
    r"|(^|_)(e_?mail|sms|push)_?(status|opt$)|^notifications$|^permission$"
    rf"|(pref(erence)?|notification|subscription|permission|communication|channel)s?_{_MESSAGE_WORD}s?$"
)
_METRIC_NAME = re.compile(
    r"(score|rate|count|_id|source|spend|cost|budget|revenue|total|opens|opened|clicks|clicked|(?<!con)sent|topic)$"
)
# Columns in which `bounced` or `cleaned` describes a payment or a room, and not an email address.
_UNRELATED_STATUS_NAME = re.compile(r"(payment|invoice|cheque|check|room)_?(status|state)")
_NO_CONSENT_STATE = re.compile(
    r"denied|declined|refused|rejected|revoked|withdrawn|unconfirmed|pending|inactive|disabled|blocked|invalid|out"
    r"|cancell?ed|removed|archived|transactional"
)
# Values that record an opt-out whatever the column's name. The lookaheads exclude URLs.
_OPT_OUT_VALUE = re.compile(
    r"(?<![a-z/])(?:(?:global|e?mail|sms)?unsub(?:scribed?(?:by[a-z]+)?|bed)?"
    r"|(?:not|non|never)[ _-]?subscribed|opt(?:ed)?[ _-]?out)(?![a-z/?=])"
    r"|\b(?:do[ _-]?not|don't)[ _-]?(?:contact|e-?mail|mail|text|sms|send|market)"
    r"|^(?:cleaned|(?:hard[ _-]?)?bounced?|complained|spam[ _-]?(?:complaint|report)"
    r"|suppressed|(?:black|block)listed|dnc|stop"
    r"|no[ _-](?:marketing|e-?mails?|sms|contact)"
    r"|abgemeldet|afgemeld|d[eé]sabonnée?|d[eé]sinscrite?|dad[oa] de baja|descadastrad[oa]|disiscritt[oa]"
    r"|отписана?|отписал(?:ся|ась)|配信停止|已?退订|수신 ?거부)$",
    re.MULTILINE,
)
_OPT_IN_VALUE = re.compile(r"subscribed|opt(ed)?[ _-]?in|active")
_NO_CHOICE_VALUE = re.compile(r"never|none|null|0000-00-00[t ][0:.+]+z?|00[/.]00[/.]0000")
_MAX_NULL_TIMESTAMP_SECONDS = 86400  # some systems write the epoch, or an earlier date, instead of NULL


def parse_consent(cell: Any, *, is_opt_out: bool) -> bool:
    """Return whether `cell` sets its column, by a yes, the date of the choice or a state. Raises ValueError."""
    with suppress(ValueError):
        return parse_boolean(cell)
    with suppress(ValueError):
        # The value of `day_first` is arbitrary: it only matters that the cell is a date.
        return parse_timestamp(cell, day_first=True) > _MAX_NULL_TIMESTAMP_SECONDS
    text = str(cell).lower()
    if _OPT_OUT_VALUE.fullmatch(text):
        return is_opt_out
    if _OPT_IN_VALUE.fullmatch(text):
        return not is_opt_out
    if _NO_CHOICE_VALUE.fullmatch(text):
        return False
    raise ValueError("must be yes, no or a date")


def is_consent_name(path: str) -> bool:
    return any(_CONSENT_NAME.search(_OPT_IN_DETAIL_NAME.sub("", name)) for name in _list_name_variants(path))


def _list_name_variants(path: str) -> tuple[str, str]:
    """Return the last segment of `path`, and the whole path as one name."""
    return path.rpartition(".")[2], path.replace(".", "_")


def suggest_correction(path: str) -> str:
    """Advise how to fix the column `path`. A rename is advised only if the name says that yes means opted out."""
    channels = [channel for channel, pattern in _NAME_PATTERNS_BY_CHANNEL.items() if pattern.search(path)]
    target = f"{channels[0]}_opt_out" if len(channels) == 1 else "opt_out"
    addition = f"add a column {target} with yes for each user who must not get marketing, then pass --attribute {path}"
    if "." in path or _DETAIL_NAME.search(path):
        return addition
    if _OPT_OUT_NAME.search(path) or _SUPPRESSION_NAME.search(path):
        return f"if a yes or a date in it means opted out, rename it to {target}"
    if is_consent_name(path) or _PERMISSION_NAME.search(path):
        if len(channels) == 1 and get_traits(channels[0]).needs_opt_in:
            return f"if a yes in it means consent, copy it to a column {channels[0]}_opt_in; {addition}"
        return f"a yes in it may mean consent, so do not rename it; {addition}"
    return f"if it holds only states such as subscribed and unsubscribed, rename it to {target}; otherwise {addition}"


class ConsentDetector:
    """Detects consent by the values of an attribute. It keeps state across the batches of one file."""

    def __init__(self) -> None:
        self._seen_booleans: dict[str, set[bool | None]] = defaultdict(set)

    def find_consent_indicator(self, name: str, cells: Iterable[Any]) -> str | None:
        """Describe the values in `cells` that show `name` to be consent, or return None. A blank cell is None."""
        names = _list_name_variants(name)
        if any(map(_UNRELATED_STATUS_NAME.fullmatch, names)):
            return None
        distinct_cells = dict.fromkeys(cell if cell is None else str(cell).lower() for cell in cells)
        if match := _OPT_OUT_VALUE.search("\n".join(filter(None, distinct_cells))):
            return repr(match[0])
        is_suppression = any(map(_SUPPRESSION_NAME.search, names))
        is_permission = any(map(_PERMISSION_NAME.search, names)) or "subscribed" in distinct_cells
        if not (is_suppression or is_permission) or _METRIC_NAME.search(names[1]):
            return None
        for text in distinct_cells:
            flag = None
            with suppress(ValueError):
                flag = parse_consent(text, is_opt_out=True) if is_suppression else parse_boolean(text)
            if flag is is_suppression or _NO_CONSENT_STATE.fullmatch(text or ""):
                return repr(text)
            if text is None or flag:
                self._seen_booleans[name].add(flag)
        return "yeses and blanks" if self._seen_booleans[name] == {True, None} else None
