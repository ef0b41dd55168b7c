"""Formats values for JSON and CSV output."""

from datetime import UTC, datetime


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def escape_csv_formula(text: str) -> str:
    """Escape cells that a spreadsheet would evaluate as formulas. Many locales also split cells at semicolons."""
    text = "".join(c if c.isprintable() else " " for c in text[:300])
    cells = [f"'{cell}" if cell.lstrip(' "').startswith(tuple("=+-@")) else cell for cell in text.split(";")]
    return ";".join(cells)
