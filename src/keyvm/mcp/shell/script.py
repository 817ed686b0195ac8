"""What bash is given to run a command, and how the directory where it ended comes back.

The command's stderr joins its stdout, in order, as on a terminal. That leaves the session's stderr free to
carry the directory, apart from all output. Only builtins are used: a process costs 12 ms under emulation.
"""

import re
from dataclasses import dataclass

from keyvm.models.commands import Excerpt

# At four bytes a character, a command this long is within the kernel's limit for all variables together.
MAX_COMMAND_CHARACTERS = 400_000
# A piece this long is within the kernel's limit for one variable.
_PIECE_CHARACTERS = 30_000
_MAX_PATH_BYTES = 4095

# The outer redirections keep these out of `set -x`.
_REPORT = r"""{ { builtin printf "\0"; builtin pwd; } >&253 || :; } 2>/dev/null"""
_AWAIT_CHILDREN = """{ for _ in $(builtin jobs -p); do builtin wait "$_" || :; done; } 2>/dev/null"""
_FOREGROUND = f"exec 253>&2 2>&1; trap '{_REPORT}' EXIT; "
# A job that ends in `&` lasts as long as what it started, so that this can be read and stopped.
_BACKGROUND = f"exec 2>&1; trap '{_AWAIT_CHILDREN}' EXIT; "
# A command that may replace the trap, or the shell, reports each move as it makes it.
_MAY_LOSE_TRAP = re.compile(r"\b(trap|exec)\b")
_REPORT_MOVES = "".join(
    f'{name}() {{ builtin {name} "$@" || return; {{ ((BASHPID != $$)) || {_REPORT}; }} 2>/dev/null; }}; '
    for name in ("cd", "pushd", "popd")
)


@dataclass(frozen=True)
class Script:
    argv: list[str]
    env: dict[str, str]


def script_for(command: str, *, login: bool, background: bool) -> Script:
    """Wrap a command. It travels in variables, since its own `pkill -f` would match bash's arguments."""
    pieces = {
        f"KEYVM_COMMAND_{number}": command[start : start + _PIECE_CHARACTERS]
        for number, start in enumerate(range(0, len(command), _PIECE_CHARACTERS))
    }
    if background:
        prologue = _BACKGROUND
    else:
        prologue = _FOREGROUND + (_REPORT_MOVES if _MAY_LOSE_TRAP.search(command) else "")
    joined = "".join(f"${name}" for name in pieces)
    text = f'{prologue}export -n {" ".join(pieces)}; eval -- "{joined}"'
    return Script(["bash", "-lc" if login else "-c", text], pieces)


def startup_messages(stderr: Excerpt) -> bytes:
    """Return what bash and the login profile wrote to stderr before the command began."""
    return stderr.head.partition(b"\0")[0]


def final_directory(stderr: Excerpt) -> bytes | None:
    data = stderr.tail if stderr.omitted_bytes else stderr.head + stderr.tail
    _, reported, line = data.rpartition(b"\0")
    whole = line.startswith(b"/") and line.endswith(b"\n") and len(line) <= _MAX_PATH_BYTES + 1
    return line[:-1] if reported and whole else None
