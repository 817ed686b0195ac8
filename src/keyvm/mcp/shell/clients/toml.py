"""Edits TOML, and keeps its comments and order."""

import tomllib
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from keyvm.mcp.shell.clients.edits import Edit, FormatError, Put


def load(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise FormatError(str(error)) from None


def apply(text: str, edit: Edit) -> str:
    assert isinstance(edit, Put), "no client has a list to extend in TOML"
    expected = plain = load(text)
    document = tomlkit.parse(text)
    table: Any = document
    for depth, key in enumerate(edit.keys[:-1], 1):
        plain = plain.setdefault(key, {})
        if not isinstance(plain, dict):
            raise FormatError(f"{'.'.join(edit.keys[:depth])} must be a table")
        if key not in table:
            holds_only_tables = depth < len(edit.keys) - 1
            inline = isinstance(table, InlineTable)
            table[key] = tomlkit.inline_table() if inline else tomlkit.table(holds_only_tables)
        table = table[key]
    if plain.get(edit.keys[-1]) == edit.value:
        return text
    plain[edit.keys[-1]] = table[edit.keys[-1]] = edit.value
    edited = tomlkit.dumps(document)
    # Among dotted keys, a new table's header can capture the keys that follow it.
    if load(edited) != expected:
        raise FormatError(f"{'.'.join(edit.keys)} cannot be added among dotted keys; use [table] headers")
    return edited
