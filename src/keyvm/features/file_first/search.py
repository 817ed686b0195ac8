"""Searching a tree, as a guest's ripgrep would. It blocks; RE2 takes linear time, whatever the pattern."""

import time
from collections.abc import Iterator
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.features.file_first.nodes import Entry, Trees
from keyvm.models.files import Match, SearchReply, SearchRequest
from keyvm.protocol.paths import as_text
from keyvm.protocol.search import BUDGET_SECONDS, DEFAULT_EXCLUDES, MAX_RESULT_BYTES, PATTERN_HINT, clip


def _invalid(problem: object) -> KeyvmError:
    return KeyvmError("validation_failed", f"{problem}.", reason="invalid_pattern", hint=PATTERN_HINT)


def _compile(request: SearchRequest) -> Any:
    import re2

    options = re2.Options()
    options.literal = not request.regex
    options.case_sensitive = not request.case_insensitive
    options.log_errors = False
    if "\n" in request.pattern:
        raise _invalid("The pattern has a line break")
    try:
        return re2.compile(request.pattern.encode(), options)
    except re2.error as error:
        raise _invalid(error.args[0].decode(errors="replace")) from None


def _files(trees: Trees, path: str, top: Entry, request: SearchRequest) -> Iterator[tuple[str, Entry]]:
    from pathspec import GitIgnoreSpec

    try:
        include = GitIgnoreSpec.from_lines(request.include or ["*"])
        exclude = GitIgnoreSpec.from_lines(DEFAULT_EXCLUDES if request.exclude is None else request.exclude)
    except ValueError as error:
        raise _invalid(error) from None

    def below(content: str, prefix: str) -> Iterator[tuple[str, Entry]]:
        for stored_name, entry in trees.node(content).items():
            name = as_text(stored_name)
            if entry.type == "directory" and not exclude.match_file(f"{prefix}{name}/"):
                yield from below(entry.content, f"{prefix}{name}/")
            elif (
                entry.type == "file"
                and include.match_file(prefix + name)
                and not exclude.match_file(prefix + name)
            ):
                yield f"{path}/{prefix}{name}", entry

    return below(top.content, "") if top.type == "directory" else iter([(path, top)])


def _matches(pattern: Any, path: str, content: bytes, context: int) -> Iterator[Match | None]:
    """Yield each line's match, or None, so that the caller can check the time at every line."""
    lines = content.removesuffix(b"\n").split(b"\n") if content else []
    for index, line in enumerate(lines):
        if not (found := pattern.search(line.removesuffix(b"\r"))):
            yield None
            continue
        match = Match(path=path, line=index + 1, column=found.start() + 1, text=clip(line, found.start()))
        if context:
            match.before = list(map(clip, lines[max(0, index - context) : index]))
            match.after = list(map(clip, lines[index + 1 : index + 1 + context]))
        yield match


def search(trees: Trees, path: str, top: Entry, request: SearchRequest) -> SearchReply:
    pattern = _compile(request)
    give_up_at = time.monotonic() + BUDGET_SECONDS
    size = 0
    reply = SearchReply(matches=[], truncated=False, files_scanned=0)
    for name, entry in _files(trees, as_text(path), top, request):
        if entry.size > request.max_file_bytes or b"\0" in (
            content := trees.blobs.path(entry.content).read_bytes()
        ):
            continue
        reply.files_scanned += 1
        if not request.regex and not pattern.search(content) and time.monotonic() < give_up_at:
            continue
        for match in _matches(pattern, name, content, request.context_lines):
            size += len(match.model_dump_json()) if match else 0
            if time.monotonic() > give_up_at:
                reply.stop_reason = "budget"
            elif match and len(reply.matches) == request.max_matches:
                reply.stop_reason = "max_matches"
            elif size > MAX_RESULT_BYTES:
                reply.stop_reason = "max_bytes"
            elif match:
                reply.matches.append(match)
            if reply.stop_reason:
                return reply.model_copy(update={"truncated": True})
    return reply
