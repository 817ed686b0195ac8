"""Edits JSON with comments in place. Every character outside an edit stays as it was."""

import json
import re
from dataclasses import dataclass, field

from keyvm.mcp.shell.clients.edits import Edit, FormatError, Include, Keys

_BLANK = re.compile(r"(?:[ \t\r\n]+|//[^\r\n]*|/\*.*?\*/)*+", re.DOTALL)
_SCALAR = re.compile(r'"(?:[^"\\]|\\.)*+"|-?[0-9][0-9.eE+-]*|true|false|null')
_CLOSING = {"{": "}", "[": "]"}
_MAX_DEPTH = 100


@dataclass
class _Node:
    start: int
    end: int
    value: object
    children: list[tuple[str | None, int, "_Node"]] = field(default_factory=list)
    """Each child's key (None in a list), the offset at which that member starts, and its node."""

    def member(self, key: str) -> "_Node | None":
        """Return the member with this key. Of repeated keys the last counts, as it does for readers."""
        return next((node for name, _, node in reversed(self.children) if name == key), None)


def _skip(text: str, at: int) -> int:
    blank = _BLANK.match(text, at)
    assert blank
    return blank.end()


def _expected(what: str, text: str, at: int) -> FormatError:
    line = text.count("\n", 0, at) + 1
    column = at - text.rfind("\n", 0, at)
    return FormatError(f"expected {what} at line {line}, column {column}")


def _parse_value(text: str, at: int, depth: int) -> _Node:
    if text[at : at + 1] in _CLOSING:
        if depth == _MAX_DEPTH:
            raise _expected(f"at most {_MAX_DEPTH} levels", text, at)
        return _parse_container(text, at, depth + 1)
    if scalar := _SCALAR.match(text, at):
        try:
            return _Node(at, scalar.end(), json.loads(scalar[0]))
        except ValueError:
            raise _expected("a valid string or number (a backslash is written twice)", text, at) from None
    raise _expected("a value", text, at)


def _parse_container(text: str, start: int, depth: int) -> _Node:
    closing = _CLOSING[text[start]]
    children = []
    at = _skip(text, start + 1)
    while not text.startswith(closing, at):
        key = None
        member_start = at
        if closing == "}":
            if not text.startswith('"', at):
                raise _expected("a key in double quotes", text, at)
            name = _parse_value(text, at, depth)
            key = str(name.value)
            at = _skip(text, name.end)
            if not text.startswith(":", at):
                raise _expected("a colon", text, at)
            at = _skip(text, at + 1)
        child = _parse_value(text, at, depth)
        children.append((key, member_start, child))
        at = _skip(text, child.end)
        if text.startswith(",", at):
            at = _skip(text, at + 1)
        elif not text.startswith(closing, at):
            raise _expected(f"a comma or {closing}", text, at)
    if closing == "}":
        return _Node(start, at + 1, {key: child.value for key, _, child in children}, children)
    return _Node(start, at + 1, [child.value for _, _, child in children], children)


def _parse(text: str) -> _Node:
    root = _parse_value(text, _skip(text, 0), 0)
    if (end := _skip(text, root.end)) < len(text):
        raise _expected("the end of the file", text, end)
    return root


def _is_blank(text: str) -> bool:
    return _skip(text, 0) == len(text)


def load(text: str) -> object:
    return {} if _is_blank(text) else _parse(text).value


def apply(text: str, edit: Edit) -> str:
    if _is_blank(text):
        text += ("\n" if text and not text.endswith("\n") else "") + "{}\n"
    node = _parse(text)
    for depth, key in enumerate(edit.keys):
        _require(node, dict, edit.keys[:depth])
        if not (member := node.member(key)):
            value = [edit.item] if isinstance(edit, Include) else edit.value
            for inner in reversed(edit.keys[depth + 1 :]):
                value = {inner: value}
            return _append(text, node, json.dumps(key) + ": ", value)
        node = member
    if not isinstance(edit, Include):
        return _replace(text, node, edit.value)
    _require(node, list, edit.keys)
    for _, _, item in node.children:
        if item.value == edit.item or edit.is_earlier_form(item.value):
            return _replace(text, item, edit.item)
    return _append(text, node, "", edit.item)


def _require(node: _Node, kind: type, keys: Keys) -> None:
    if not isinstance(node.value, kind):
        raise FormatError(
            f"{'.'.join(keys) or 'the file'} must be {'an object' if kind is dict else 'a list'}"
        )


def _indent_at(text: str, at: int) -> str:
    line = text[text.rfind("\n", 0, at) + 1 : at]
    return line[: len(line) - len(line.lstrip(" \t"))]


def _step(text: str) -> str:
    first = re.search(r'^([ \t]+)"', text, re.MULTILINE)
    return first[1] if first else "  "


def _render(value: object, text: str, indent: str) -> str:
    flat = isinstance(value, list) and all(isinstance(item, str) for item in value)
    if flat or not isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    inner = indent + _step(text)
    if isinstance(value, dict):
        lines = [f"{json.dumps(key)}: {_render(one, text, inner)}" for key, one in value.items()]
        brackets = "{}"
    else:
        lines = [_render(one, text, inner) for one in value]
        brackets = "[]"
    return f"{brackets[0]}\n" + ",\n".join(inner + line for line in lines) + f"\n{indent}{brackets[1]}"


def _replace(text: str, node: _Node, value: object) -> str:
    if node.value == value:
        return text
    indent = _indent_at(text, node.start)
    # Comments inside the old value move in front of the new one.
    tokens = re.finditer(rf"{_SCALAR.pattern}|(//[^\r\n]*|/\*.*?\*/)", text[node.start : node.end], re.DOTALL)
    comments = "".join(f"{token[1]}\n{indent}" for token in tokens if token[1])
    return text[: node.start] + comments + _render(value, text, indent) + text[node.end :]


def _append(text: str, container: _Node, label: str, value: object) -> str:
    """Add a member after the container's last one, and after any comment that follows that."""
    outer = _indent_at(text, container.start)
    indent = outer + _step(text)
    on_one_line = "\n" not in text[container.start : container.end]
    last_end = container.start + 1
    comma = ""
    trailing_comma = ""
    if container.children:
        _, member_start, last = container.children[-1]
        last_end = last.end
        comma, trailing_comma = ("", ",") if text.startswith(",", _skip(text, last_end)) else (",", "")
        if "\n" in text[container.start : member_start]:
            indent = _indent_at(text, member_start)
    between = text[last_end : container.end - 1]
    comments = between.rstrip(" \t\r\n")
    padding = between[len(comments) :]
    if on_one_line and container.children and isinstance(value, str) and "//" not in comments:
        added = f" {label}{_render(value, text, indent)}{trailing_comma}{padding}"
    else:
        padding = padding if "\n" in padding else f"\n{outer}"
        added = f"\n{indent}{label}{_render(value, text, indent)}{trailing_comma}{padding}"
    return text[:last_end] + comma + comments + added + text[container.end - 1 :]
