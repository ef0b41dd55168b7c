import pytest

from ray_notify.campaigns.conditions import ConditionMatcher, evaluate_conditions


@pytest.mark.parametrize(
    ("condition", "matching", "non_matching"),
    [
        ("plan=pro, team", ["Pro", " team\u200b", ["free", "pro"]], ["free", "", None, ["free"]]),
        ("plan!=free", ["pro", ["pro"]], ["FREE", " ", None, ["free", "pro"]]),
        ('city="Paris, TX", Rome', ["paris, tx", "Rome"], ["Paris", "TX"]),
        ("città=Forlì", ["Forli\u0300"], ["Forli"]),
        ("spend=1200", [1200, 1200.0, "1200.00", "1 200", "1.200,00"], ["1,300", "12000", "lots"]),
        ("zip=01234", ["01234"], ["1234", 1234]),
        ("zip=1234", ["1234"], ["01234"]),
        ("version=1.200", ["1.200"], ["1.2", 1200]),
        ("vip=yes", [True, "TRUE", "1", "Y", 1], [False, "no", "maybe"]),
        ("vip!=true", [False, "0", "No"], [True, "yes"]),
        ("vip=1", [True, "1"], [False]),
        ("language=ja", ["ja"], ["si", "yes"]),
        ("country=UK", ["GB", "gbr", "United Kingdom"], ["UA", "Atlantis", 44]),
        ("locale=pt_br", ["pt-BR"], ["pt"]),
        ("timezone=Asia/Kolkata", ["Asia/Kolkata", "Asia/Calcutta"], ["Asia/Tokyo"]),
        ("joined=2027-03-14", ["14 Mar 2027", "2027-03-14T23:00:00-08:00"], ["2027-03-15", "never"]),
        ("spend>=1000", [1000, "1,200.50", "1200,50", "1,200,000", "1\u202f200"], [1.2, "999", "", None]),
        ("balance>9007199254740992", ["9007199254740993"], ["9007199254740992"]),
        ("joined<1 Dec 2026", ["2026-11-30T23:59:59Z", "30/11/2026", "Nov 3, 2026"], ["2026-12-01", ""]),
    ],
)
def test_a_condition_parses_values_by_the_type_of_its_operand(condition, matching, non_matching):
    assert list(filter(ConditionMatcher(condition).matches_value, matching + non_matching)) == matching


@pytest.mark.parametrize("value", ["1,200", "1.200", "$1200", "15%", "2027-03-14", True, [1]])
def test_a_range_rejects_an_ambiguous_or_non_numeric_value(value):
    with pytest.raises(ValueError, match=r"is ambiguous|must be a number|percentage"):
        ConditionMatcher("spend>1").matches_value(value)


def test_an_unreadable_value_counts_only_for_a_user_who_meets_the_other_conditions():
    matchers = [ConditionMatcher("spend>1"), ConditionMatcher("plan=pro")]
    columns = ['"1,200"\n"1,200"\n2\n1\nnull', '"free"\n"pro"\n"pro"\n"pro"\n"pro"']
    selection = evaluate_conditions(matchers, [1, 2, 3, 4, 5], columns)
    assert selection.keys == [3]
    assert [unreadable[:2] for unreadable in selection.unreadable_values] == [("spend>1", "1,200")]
