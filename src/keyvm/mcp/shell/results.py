"""Results as a model reads them: the output, then remarks in brackets."""

from collections.abc import Iterable, Iterator

from keyvm.common.errors import KeyvmError
from keyvm.common.logs import redact
from keyvm.mcp import text
from keyvm.mcp.output import shorten
from keyvm.mcp.shell.paths import PathMap
from keyvm.models.commands import Excerpt, Session

_STARTUP_BYTES = 1024
# A byte can take six in a result, so shorter output than this is never cut.
SAVED_OVER_BYTES = text.BUDGET // 8


def compose(output: str, remarks: Iterable[str]) -> str:
    ending = "\n" if output and not output.endswith("\n") else ""
    return output + ending + "\n".join(f"[{remark}]" for remark in remarks)


def show_output(startup: bytes, excerpt: Excerpt, session: Session, paths: PathMap) -> tuple[str, list[str]]:
    """Return the output, cut to the budget and with host paths, and remarks on what was left out."""
    budget = text.BUDGET
    while True:
        head, omitted, tail = shorten(excerpt, budget)
        gap = f"\n[{omitted} bytes omitted]\n" if omitted else ""
        shown = paths.to_host(text.decode(head)) + gap + paths.to_host(text.decode(tail))
        # Host paths may be longer than those that they replace.
        if (size := len(shown.encode()) - len(gap)) <= text.BUDGET:
            break
        budget = budget * text.BUDGET // size
    remarks = []
    if omitted:
        remarks.append(_where_to_read(session))
    if not (text.is_utf8(head) and text.is_utf8(tail)):
        remarks.append("Bytes that are not UTF-8 are shown as U+FFFD. Pipe them through base64 to get them.")
    return text.decode(startup[:_STARTUP_BYTES]) + shown, remarks


def _where_to_read(session: Session) -> str:
    if not (file := session.stdout_file):
        return "To see all of a long output, redirect it to a file."
    part = "The whole output is" if file.size == session.stdout_size else f"Its first {file.size} bytes are"
    return f"{part} in {file.path} in the sandbox. Read it with this tool, using grep or sed."


def describe_state(session: Session) -> str:
    if session.active:
        return "running"
    if session.state == "lost":
        return "lost: the sandbox's machine stopped while it ran, but the files are kept"
    if session.timed_out:
        return "timed out, and was killed with all that it had started"
    if session.canceled:
        return "stopped"
    if session.term_signal:
        return f"killed by signal {session.term_signal}"
    return f"exit code {session.exit_code}"


def explain_shortage(session: Session, output: str) -> Iterator[str]:
    if session.out_of_memory:
        yield (
            "The sandbox ran out of memory, and the kernel killed a process. Use less, or ask the user to "
            "run `keyvm init` with a larger --memory."
        )
    if session.exit_code and "no space left on device" in output.lower():
        yield (
            "A disk seems to be full, and `df -h` shows which. Mounted folders are on the host's. On the "
            "sandbox's own, delete files, or ask the user to run `keyvm init` with a larger --disk."
        )


def describe_error(error: KeyvmError) -> str:
    lines = (f"Error ({error.reason or error.code}): {error.message}", error.hint)
    return redact("\n".join(line for line in lines if line))
