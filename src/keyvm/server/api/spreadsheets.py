"""CSV in which users' text stays text."""

import csv
import io
from collections.abc import Iterable

# A spreadsheet may skip blanks before it looks for a formula, and reads the full-width signs as these.
_FORMULA_SIGNS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
# Files begin with this, since Excel would otherwise guess the encoding.
BOM = "\ufeff"


def _cell(value: object) -> object:
    if isinstance(value, str) and (
        value.lstrip().startswith(_FORMULA_SIGNS) or value.startswith(("\t", "\r", "\n"))
    ):
        return f"'{value}"
    return value


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return CSV with all text quoted, since some spreadsheets split cells at a semicolon."""
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def download(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"', "X-Content-Type-Options": "nosniff"}
