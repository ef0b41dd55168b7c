import pytest

from ray_notify.channels.sms_segments import count_segments, detect_encoding, find_non_gsm_character


@pytest.mark.parametrize(
    ("body", "segments"),
    [
        ("a" * 160, 1),
        ("a" * 161, 2),
        ("a" * 306, 2),
        ("a" * 307, 3),
        ("€" * 80, 1),
        ("a" * 159 + "[", 2),
        ("a" * 152 + "€" + "a" * 152, 3),
        ("ç" * 70, 1),
        ("ç" * 71, 2),
        ("ç" * 135, 3),
        ("😀" * 35, 1),
        ("😀" * 36, 2),
        ("a" * 66 + "😀" + "a" * 66, 3),
        ("a" * 65 + "🇫🇷" + "a" * 65, 3),
        ("e" + "\u0301" * 200, 3),
    ],
    ids=lambda value: str(len(value)) if isinstance(value, str) else None,
)
def test_segments_are_packed(body, segments):
    assert count_segments(body) == segments


def test_the_alphabet_is_gsm_03_38():
    # 128 codes minus the escape code, and ten in the extension table.
    assert sum(detect_encoding(chr(point)) == "GSM-7" for point in range(0x2100)) == 127 + 10
    assert find_non_gsm_character("Grüße, déjà à Ç Δ ¤ {€}") is None
    assert [find_non_gsm_character(f"a{character}b") for character in "`\tç’á"] == list("`\tç’á")
