"""Finds the bodies of a bash command's heredocs, which are data and not part of the command."""

import re
from bisect import bisect_left
from collections import defaultdict

_OPERATOR = re.compile(r"""(?<!<)<<(?!<)-?[ \t]*((?:'[^'\n]*'|"[^"\n]*"|\\.|[^\s;&|<>()'"])+)""")
_QUOTES = re.compile(r"""['"\\]""")


def heredoc_bodies(command: str) -> list[range]:
    """Return where each body is, with the line that ends it.

    A `<<` opens a heredoc when a later line has its word. That leaves out a shift such as `$((1 << 2))`, and
    finds a heredoc inside quotes, as in `git commit -m "$(cat <<'EOF' ...)"`.
    """
    lines = [match.span() for match in re.finditer(r"[^\n]*\n|[^\n]+", command)]
    numbers_of: defaultdict[str, list[int]] = defaultdict(list)
    for number, (start, end) in enumerate(lines):
        # The last line of a heredoc may also close the substitution or the quotes around it.
        numbers_of[command[start:end].lstrip("\t").rstrip("\r\n)'\"")].append(number)
    bodies = []
    number = 0
    while number < len(lines):
        operators = _OPERATOR.findall(command, *lines[number])
        number += 1
        for word in operators:
            candidates = numbers_of.get(_QUOTES.sub("", word), [])
            if (at := bisect_left(candidates, number)) < len(candidates):
                start, end = lines[candidates[at]]
                closing = len(command[start:end].rstrip("\r\n)'\""))
                bodies.append(range(lines[number][0], start + closing))
                number = candidates[at] + 1
    return bodies


def blank_heredocs(command: str) -> str:
    """Return the command with spaces in place of its heredocs' bodies, so that all else keeps its place."""
    pieces = []
    done = 0
    for body in heredoc_bodies(command):
        pieces += [command[done : body.start], " " * len(body)]
        done = body.stop
    return "".join(pieces) + command[done:]
