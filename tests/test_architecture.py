"""Rules of the architecture that the import linter cannot check."""

import ast
import re
from pathlib import Path

import pytest

from ray_notify.model.channels import CHANNELS
from ray_notify.model.gateways import SETTINGS_BY_PROVIDER

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "ray_notify"
SOURCE_PATHS = sorted([*PACKAGE.rglob("*.py"), *(ROOT / "packages").rglob("*.py")])

# For each channel and provider, the expressions that identify it.
CHANNEL_EXPRESSIONS = {
    name: {repr(name), name.upper(), f"{name.upper()}.name", f"{name.upper()}.number", name.title()}
    for name in CHANNELS
}
PROVIDER_EXPRESSIONS = {
    name: {repr(name), name.title(), settings_class.__name__}
    for name, settings_class in SETTINGS_BY_PROVIDER.items()
}
# The user field and the kind of address "email" are spelled like the channel.
FIELD_COMPARISON = re.compile(r"\b(name|field|\w*kind)\b [!=]= 'email'")


def list_comparisons(source, expressions):
    """Return the comparisons, `case` patterns and `isinstance` calls in `source` that use one of `expressions`."""
    comparisons = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare(left=left, comparators=comparators):
                operands = [left, *comparators]
            case ast.MatchValue(value=operand) | ast.MatchClass(cls=operand):
                operands = [operand]
            case ast.Call(func=ast.Name(id="isinstance"), args=[_, operand]):
                operands = [operand]
            case _:
                continue
        texts = {ast.unparse(item) for operand in operands for item in getattr(operand, "elts", [operand])}
        compares_number = isinstance(node, ast.Compare) and re.search(
            r"\bchannel \S+ \d+$", ast.unparse(node)
        )
        if (texts & expressions or compares_number) and not FIELD_COMPARISON.search(ast.unparse(node)):
            comparisons.append(ast.unparse(node))
    return comparisons


@pytest.mark.parametrize(
    "source",
    [
        "channel == 'sms'",
        "channel in ('email', 'sms')",
        "traits is SMS",
        "row.channel == 2",
        "isinstance(content, Sms)",
        "match channel:\n case 'sms': pass",
    ],
)
def test_the_check_detects_each_form_of_comparison(source):
    assert len(list_comparisons(source, CHANNEL_EXPRESSIONS["sms"])) == 1


@pytest.mark.parametrize(
    "expressions_by_name", [CHANNEL_EXPRESSIONS, PROVIDER_EXPRESSIONS], ids=["channel", "provider"]
)
def test_only_its_own_file_tests_for_a_channel_or_provider(expressions_by_name):
    violations = []
    for path in SOURCE_PATHS:
        expressions = set().union(
            *(value for name, value in expressions_by_name.items() if name != path.stem)
        )
        violations += [
            f"{path.relative_to(ROOT)}: {text}" for text in list_comparisons(path.read_text(), expressions)
        ]
    assert violations == []


def test_no_query_compares_a_channel_number():
    matches = [
        (path.name, match)
        for path in sorted((PACKAGE / "store" / "sql").glob("*.sql"))
        for match in re.findall(r"\bchannel (?:=|<>|<|>|IN) \(?\d+", re.sub("--.*", "", path.read_text()))
    ]
    # This one repeats the predicate of a partial index, which the planner would otherwise not use.
    assert matches == [("campaigns.sql", "channel > 0")]


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_and_definitions_that_a_page_names_exist(page):
    text = " ".join((ROOT / page).read_text().split())
    paths = re.findall(r"`([\w/]+\.(?:py|html|md))`", text)
    assert len(paths) > 10
    assert [path for path in paths if not (PACKAGE / path).exists() and not (ROOT / path).exists()] == []
    for name, path in re.findall(r"`(\w+)` in `([\w/]+\.py)`", text):
        source = (PACKAGE / path if (PACKAGE / path).exists() else ROOT / path).read_text()
        assert re.search(rf"^\s*((async )?def |class )?{name}\b", source, re.MULTILINE), (
            f"{path} lacks {name}"
        )
