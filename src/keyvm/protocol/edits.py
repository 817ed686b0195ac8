"""Exact text replacement that leaves every other byte alone, line endings included."""

import re
from itertools import islice

from keyvm.protocol.messages import Fields, RefusalError

MAX_FILE_BYTES = 64 << 20
_LINE_END = re.compile(rb"\r?\n")


def refuse_size() -> RefusalError:
    return RefusalError(
        "payload_too_large",
        "file_too_large",
        f"Edits work on files of up to {MAX_FILE_BYTES >> 20} MiB.",
        "Use a command such as sed.",
    )


def apply_edits(content: bytes, edits: list[Fields]) -> tuple[bytes, int]:
    """Return the edited content and the number of replacements."""
    if b"\0" in content:
        raise RefusalError(
            "validation_failed",
            "edit_not_text",
            "The file has NUL bytes, so it is binary or UTF-16.",
            "Write the whole file instead.",
        )
    total = 0
    for index, edit in enumerate(edits):
        old = edit["old_text"].encode()
        new = edit["new_text"].encode()
        content, count = _replace(content, old, new, edit["replace_all"], index)
        total += count
    return content, total


def _replace(content: bytes, old: bytes, new: bytes, replace_all: bool, index: int) -> tuple[bytes, int]:
    # Text that spells out CR means its line endings exactly. Otherwise LF stands for either ending.
    exact = b"\r" in old or b"\r" in new or b"\r\n" not in content
    pattern = re.compile(re.escape(old) if exact else rb"\r?\n".join(map(re.escape, old.split(b"\n"))))
    first = pattern.search(content)
    if not first:
        raise RefusalError(
            "validation_failed",
            "edit_not_found",
            f"The old_text of edit {index} is not in the file. Nothing was changed.",
            "Read the file and copy the text exactly, with its indentation.",
            index=index,
        )
    second_from = first.start() + (2 if first[0].startswith(b"\r\n") else 1)
    if not replace_all and pattern.search(content, second_from):
        raise RefusalError(
            "validation_failed",
            "edit_ambiguous",
            f"The old_text of edit {index} occurs more than once. Nothing was changed.",
            "Include more of the surrounding text, or set replace_all.",
            index=index,
        )
    if (growth := len(new) - len(old)) > 0:
        fitting = (MAX_FILE_BYTES - len(content)) // growth
        if any(islice(pattern.finditer(content), max(0, fitting), None)):
            raise refuse_size()
    if exact:
        return content.replace(old, new), content.count(old)
    return pattern.subn(lambda match: _with_endings_of(match, new), content)


def _with_endings_of(match: re.Match[bytes], new: bytes) -> bytes:
    """Give the new text line endings. Lines that stay keep theirs, and others take the old text's."""
    if b"\n" not in new:
        return new
    old_lines = _LINE_END.split(match[0])
    endings = _LINE_END.findall(match[0])
    *lines, last = new.split(b"\n")
    same_end = 0
    while same_end < min(len(lines), len(endings)) and lines[-1 - same_end] == old_lines[-2 - same_end]:
        same_end += 1
    filler = endings[-1] if endings else _nearest_ending(match)
    changed = len(lines) - same_end
    chosen = (endings + [filler] * changed)[:changed] + endings[len(endings) - same_end :]
    return b"".join(line + ending for line, ending in zip(lines, chosen, strict=True)) + last


def _nearest_ending(match: re.Match[bytes]) -> bytes:
    content = match.string
    newline = content.find(b"\n", match.end())
    if newline < 0:
        newline = content.rfind(b"\n")
    return b"\r\n" if content[newline - 1 : newline] == b"\r" else b"\n"


def check_revision(expected: str | None, current: str | None) -> None:
    if expected and expected != (current or "absent"):
        raise RefusalError(
            "conflict",
            "revision_mismatch",
            "The file is not at the expected revision. Nothing was changed.",
            "Read it again, then repeat the edit.",
            current_revision=current or "absent",
        )
