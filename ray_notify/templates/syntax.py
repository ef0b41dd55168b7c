"""Parses an ICU message into a syntax tree.

icu4py exposes no tree, renders a missing argument as `{name}` and cannot escape values, so messages are parsed
here. ICU itself still selects plural forms and formats numbers and dates.
"""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from ray_notify.model.validation import format_suggestion

FORMATS = ("number", "date", "time", "spellout", "ordinal", "duration")
CHOICE_KINDS = ("plural", "selectordinal", "select")
PLURAL_FORMS = ("zero", "one", "two", "few", "many", "other")
_MAX_NESTING_DEPTH = 12


class Argument(NamedTuple):
    name: str
    format: str = ""
    style: str = ""
    offset: int | None = None  # set only for `#`, whose value is its plural's argument minus this offset
    has_percent_sign: bool = False  # the message's text has `%` directly after it


class Choice(NamedTuple):
    name: str
    kind: str
    offset: int
    branches: dict[str, list[Node]]


type Node = str | Argument | Choice

_PLAIN_TEXT = re.compile(r"[^{}'#]+")
# Wider than \w, which excludes the combining marks that Hindi and Thai need. `parse_argument` validates the name.
_NAME = r"(?:\w|[^\s\x00-\x7f])++"
PLACEHOLDER = re.compile(rf"\{{\s*({_NAME})\s*[,}}]")
_ARGUMENT_START = re.compile(rf"\{{\s*({_NAME})\s*(?:,\s*(\w+)\s*)?([,}}])")
_STYLE = re.compile(r"((?:[^{}']|'[^']*')*)\}")
_OFFSET = re.compile(r"\s*offset:\s*([0-9]{1,9})")
_SELECTOR = re.compile(rf"\s*(=-?[0-9]+(?:\.[0-9]+)?|(?:{_NAME}|-)+)\s*\{{")
_ARGUMENT_END = re.compile(r"\s*\}")
_QUOTED = re.compile(r"'((?:[^']|'')*+)'")
_QUOTABLE_LITERAL = re.compile(rf"[{{}}#\s]+|(?!.*{PLACEHOLDER.pattern})\{{.*\}}", re.DOTALL)


def parse_icu_message(message: str) -> list[Node]:
    """Raise ValueError for a syntax error, quoting the text around it."""
    return _Parser(message).parse_sequence(None, 0)


def quote_literal(text: str) -> str:
    """Return an ICU message that renders as exactly `text`."""
    return re.sub(r"[{}][{}']*", lambda run: f"'{run[0]}'", text.replace("'", "''"))


def walk_nodes(nodes: list[Node]) -> Iterator[Argument | Choice]:
    for node in nodes:
        if not isinstance(node, str):
            yield node
        if isinstance(node, Choice):
            for branch in node.branches.values():
                yield from walk_nodes(branch)


def iter_unguarded_names(nodes: list[Node]) -> Iterator[str]:
    """Yield each name that is used outside the true branch of a select on its `has_NAME`."""
    for node in nodes:
        if isinstance(node, Choice):
            true_key = "true" if "true" in node.branches else "other" if "false" in node.branches else None
            for key, branch in node.branches.items():
                for name in iter_unguarded_names(branch):
                    if key != true_key or node.name != f"has_{name}":
                        yield name
        if not isinstance(node, str):
            yield node.name


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.position = text, 0

    def build_error(self, cause: str) -> ValueError:
        return ValueError(f"{cause}, near {self.text[max(self.position - 12, 0) : self.position + 24]!r}")

    def consume_match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.position):
            self.position = match.end()
        return match

    def parse_sequence(self, number_sign: Argument | None, depth: int) -> list[Node]:
        nodes: list[Node] = []
        while self.position < len(self.text):
            if self.text[self.position] == "}":
                if not depth:
                    raise self.build_error("a } closes nothing (write '}' for the character)")
                self.position += 1
                return nodes
            node = self.parse_node(number_sign, depth)
            if isinstance(node, str) and nodes and isinstance(nodes[-1], str):
                nodes[-1] += node
            else:
                nodes.append(node)
        if depth:
            raise self.build_error("a { is never closed")
        return nodes

    def parse_node(self, number_sign: Argument | None, depth: int) -> Node:
        if plain := self.consume_match(_PLAIN_TEXT):
            return plain[0]
        if self.text[self.position] == "{":
            return self.parse_argument(number_sign, depth)
        if self.text[self.position] == "'":
            return self.parse_apostrophe(("{", "}", "#") if number_sign else ("{", "}"))
        self.position += 1
        return number_sign or "#"

    def parse_apostrophe(self, syntax_characters: tuple[str, ...]) -> str:
        next_character = self.text[self.position + 1 : self.position + 2]
        if next_character not in syntax_characters:
            self.position += 2 if next_character == "'" else 1
            return "'"
        quoted = _QUOTED.match(self.text, self.position)
        if not quoted or not _QUOTABLE_LITERAL.fullmatch(quoted[1].replace("''", "") or " "):
            raise self.build_error(
                f"an apostrophe before {next_character} makes ICU quote what follows: write '' or ’"
            )
        self.position = quoted.end()
        return quoted[1].replace("''", "'")

    def parse_argument(self, number_sign: Argument | None, depth: int) -> Node:
        if not (opening := self.consume_match(_ARGUMENT_START)) or not f"_{opening[1]}".isidentifier():
            raise self.build_error("expected {name} (write '{' for the character)")
        name = unicodedata.normalize("NFC", opening[1])
        kind = (opening[2] or "").lower()
        has_style = opening[3] == ","
        if kind in CHOICE_KINDS and has_style:
            return self.parse_choice(name, kind, number_sign, depth)
        if kind in CHOICE_KINDS:
            raise self.build_error(f"the {kind} of {name} has no branches")
        if (kind or has_style) and kind not in FORMATS:
            raise self.build_error(
                f"unknown format {kind!r}{format_suggestion(kind, FORMATS + CHOICE_KINDS)}"
            )
        if not has_style:
            return Argument(name, kind)
        if not (style := self.consume_match(_STYLE)):
            raise self.build_error("a { is never closed")
        return Argument(name, kind, style[1].strip())

    def parse_choice(self, name: str, kind: str, number_sign: Argument | None, depth: int) -> Choice:
        if depth >= _MAX_NESTING_DEPTH:
            raise self.build_error(f"choices are nested more than {_MAX_NESTING_DEPTH} deep")
        offset = 0
        if kind != "select":
            offset = int(match[1]) if (match := self.consume_match(_OFFSET)) else 0
            number_sign = Argument(name, "number", offset=offset)
        branches: dict[str, list[Node]] = {}
        while not self.consume_match(_ARGUMENT_END):
            if not (selector := self.consume_match(_SELECTOR)):
                raise self.build_error(
                    f"expected a branch such as other {{...}}, or the }} that ends the {kind}"
                )
            key = selector[1]
            if kind != "select" and key not in PLURAL_FORMS and not key.startswith("="):
                raise self.build_error(f"{key!r} is no plural form: expected =N or {', '.join(PLURAL_FORMS)}")
            if key in branches:
                raise self.build_error(f"the branch {key} is given twice")
            branches[key] = self.parse_sequence(number_sign, depth + 1)
        if "other" not in branches:
            raise self.build_error(f"the {kind} of {name} needs an `other` branch")
        return Choice(name, kind, offset, branches)
