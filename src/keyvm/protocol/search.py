"""The limits of a search, the same in a guest and in a file-first workspace's tree."""

DEFAULT_EXCLUDES = [".git", "node_modules"]
BUDGET_SECONDS = 10
MAX_RESULT_BYTES = 4 << 20
PATTERN_HINT = "A pattern matches within one line, in RE2 syntax with regex; globs are as in .gitignore."
_MAX_LINE_BYTES = 2000


def clip(line: bytes, around: int = 0) -> str:
    start = max(0, around - _MAX_LINE_BYTES // 2) if len(line) > _MAX_LINE_BYTES else 0
    return (
        line.removesuffix(b"\n").removesuffix(b"\r")[start : start + _MAX_LINE_BYTES].decode(errors="replace")
    )
