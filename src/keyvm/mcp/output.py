"""A command's state and output, as a model reads them."""

from keyvm.client import Completed
from keyvm.mcp import text
from keyvm.mcp.results import present
from keyvm.mcp.tool import Fields
from keyvm.models.commands import Excerpt, ReadReply, Session, Slice
from keyvm.models.trees import Execution

_MAX_CHANGED = 200


def describe_completed(done: Completed) -> Fields:
    session = done.session
    fields = session.model_dump(include={"exit_code", "term_signal", "timed_out"})
    excerpts = {"stdout": done.stdout_excerpt, "stderr": done.stderr_excerpt}
    budgets = text.share(*(text.cost(excerpt.head + excerpt.tail) for excerpt in excerpts.values()))
    notes = _explain(session)
    truncated = False
    for (name, excerpt), budget in zip(excerpts.items(), budgets, strict=True):
        head, omitted, tail = shorten(excerpt, budget)
        gap = f"\n[{omitted} bytes omitted: exec_read from {name}_offset {len(head)}]\n" if omitted else ""
        fields[name] = text.decode(head) + gap + text.decode(tail)
        if omitted:
            truncated = True
            fields |= {f"{name}_omitted_bytes": omitted, f"next_{name}_offset": len(head)}
        if not (text.is_utf8(head) and text.is_utf8(tail)):
            notes.append(_not_utf8(name))
    fields |= {"truncated": truncated, "session_id": session.session_id}
    return fields | _remarks(session, notes) | present(notices=done.notices or None)


def describe_execution(execution: Execution) -> Fields:
    shown = {"exit_code", "term_signal", "timed_out", "execution_id", "state", "tree_revision"}
    fields = execution.model_dump(include=shown)
    streams = {"stdout": execution.stdout, "stderr": execution.stderr}
    truncated = execution.stdout_truncated or execution.stderr_truncated
    notes = []
    for (name, data), budget in zip(
        streams.items(), text.share(*map(text.cost, streams.values())), strict=True
    ):
        head, omitted, tail = shorten(Excerpt(head=data), budget)
        fields[name] = (
            text.decode(head) + f"\n[{omitted} bytes omitted]\n" * bool(omitted) + text.decode(tail)
        )
        truncated |= bool(omitted)
    if truncated:
        notes.append("Its output was cut. Redirect it to a file to keep it all.")
    if execution.out_of_memory:
        notes.append("It ran out of memory. Open the workspace with a larger memory_mib.")
    changed = text.fit_items([one.model_dump() for one in execution.changed[:_MAX_CHANGED]])
    fields |= {"truncated": truncated, "changed": changed}
    fields["changed_truncated"] = execution.changed_truncated or len(changed) < len(execution.changed)
    error = execution.error and {
        **execution.error.model_dump(include={"code", "message"}),
        **execution.error.details,
    }
    return fields | present(error=error, note=" ".join(notes) or None, notices=execution.notices or None)


def describe_read(reply: ReadReply, stdout_offset: int | None, stderr_offset: int | None) -> Fields:
    """Describe a read, which must have been made with `max_bytes=text.BUDGET`."""
    session = reply.session
    fields = session.model_dump(
        include={"session_id", "state", "exit_code", "term_signal", "timed_out", "canceled"}
    )
    budgets = text.share(text.cost(reply.stdout.data), text.cost(reply.stderr.data))
    streams = (
        ("stdout", reply.stdout, stdout_offset, session.stdout_size),
        ("stderr", reply.stderr, stderr_offset, session.stderr_size),
    )
    notes = _explain(session)
    truncated = False
    for (name, piece, wanted, size), budget in zip(streams, budgets, strict=True):
        start, data = _page(piece, wanted, size, session.active, budget)
        end = start + len(data)
        fields |= {name: text.decode(data), f"{name}_offset": start, f"next_{name}_offset": end}
        if wanted is not None and start > wanted:
            fields[f"{name}_skipped_bytes"] = start - wanted
            notes.append(
                f"Bytes {wanted} to {start} of {name} are no longer kept: only the start and end of long "
                "output are. Redirect it to a file to keep it all."
            )
        truncated |= start > (wanted or 0) or end < size
        if not text.is_utf8(data):
            notes.append(_not_utf8(name))
    return (
        fields | {"truncated": truncated} | _remarks(session, notes) | present(notices=reply.notices or None)
    )


def describe_state(session: Session, *names: str) -> Fields:
    return session.model_dump(include={"session_id", "state", *names}) | _remarks(session, _explain(session))


def shorten(excerpt: Excerpt, budget: int) -> tuple[bytes, int, bytes]:
    """Fit an excerpt into the budget. Return its start, the number of bytes left out, and its end."""
    size = len(excerpt.head) + excerpt.omitted_bytes + len(excerpt.tail)
    if excerpt.omitted_bytes:
        head = text.fit_start(text.without_cut_end(excerpt.head), budget // 2)
        rest = text.without_cut_start(excerpt.tail)
    elif text.cost(whole := excerpt.head + excerpt.tail) > budget:
        head = text.fit_start(whole, budget // 2)
        rest = whole[len(head) :]
    else:
        return whole, 0, b""
    tail = text.fit_end(rest, budget // 2)
    return head, size - len(head) - len(tail), tail


def _page(piece: Slice, wanted: int | None, size: int, active: bool, budget: int) -> tuple[int, bytes]:
    data = piece.data
    end = piece.offset + len(piece.data)
    if piece.offset > (wanted or 0):
        data = text.without_cut_start(data)
    start = end - len(data)
    # A short read before the stream's end has met a gap, so the rest of its last character will never come.
    if active if end >= size else len(piece.data) == text.BUDGET:
        data = text.without_cut_end(data)
    if wanted is not None:
        return start, text.fit_start(data, budget)
    tail = text.fit_end(data, budget)
    return start + len(data) - len(tail), tail


def _not_utf8(name: str) -> str:
    return f"{name} has bytes that are not valid UTF-8, shown as U+FFFD. Pipe it through base64 to get them."


def _explain(session: Session) -> list[str]:
    notes = []
    if session.out_of_memory:
        notes.append(
            "The workspace ran out of memory and the kernel killed a process. Use less memory, or "
            "give it a larger memory_mib with workspace_resize."
        )
    if session.timed_out:
        notes.append(
            "The command reached its time limit and was killed with all it had started. For long work, "
            "use exec with background: true."
        )
    return notes


def _remarks(session: Session, notes: list[str]) -> Fields:
    error = None
    if failure := session.burst and session.burst.error:
        error = {"code": failure.code, "message": failure.message, **failure.details}
    elif session.state == "failed_to_start":
        message = f"The command could not start: {session.error}"
        error = {"code": "conflict", "reason": "exec_failed_to_start", "message": message}
    elif session.state == "lost":
        message = "The workspace's machine stopped while the command ran. Its files are kept: check them."
        error = {"code": "conflict", "reason": "session_lost", "message": message}
    return present(
        error=error,
        status_reason=session.error if session.active else None,
        memory_grow=session.memory_grow and session.memory_grow.model_dump(),
        burst=session.burst and session.burst.model_dump(exclude={"error"}),
        out_of_memory=session.out_of_memory or None,
        note=" ".join(notes) or None,
    )
