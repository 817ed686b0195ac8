"""For any bytes, the pieces that results carry decode to the same text as the whole."""

from hypothesis import given, settings
from hypothesis import strategies as st

from keyvm.client import Completed
from keyvm.mcp.output import describe_completed, describe_read
from keyvm.mcp.results import as_json
from keyvm.mcp.text import BUDGET
from keyvm.models.commands import Excerpt, ReadReply, Session, Slice

PIECES = st.sampled_from([b"a", b"\0", b"\n", b"\xff", b"\x80", b"\xf0\x9f", "é".encode(), "🐙".encode()])
STREAMS = st.lists(st.tuples(PIECES, st.integers(1, 9000)), max_size=6).map(
    lambda runs: b"".join(piece * count for piece, count in runs)
)


def ended(stdout, stderr):
    return Session(
        session_id="s", state="exited", exit_code=0, stdout_size=len(stdout), stderr_size=len(stderr)
    )


@settings(deadline=None, database=None)
@given(STREAMS, STREAMS)
def test_paging_loses_nothing(stdout, stderr):
    streams = {"stdout": stdout, "stderr": stderr}
    offsets, texts = dict.fromkeys(streams, 0), dict.fromkeys(streams, "")
    while any(offsets[name] < len(data) for name, data in streams.items()):
        slices = {
            name: Slice(offset=at, data=streams[name][at : at + BUDGET]) for name, at in offsets.items()
        }
        page = describe_read(ReadReply(session=ended(stdout, stderr), **slices), *offsets.values())
        assert len(as_json(page).encode()) < BUDGET + 1000
        assert page["stdout"] or page["stderr"]
        for name in streams:
            texts[name] += page[name]
            offsets[name] = page[f"next_{name}_offset"]
    assert texts == {name: data.decode(errors="replace") for name, data in streams.items()}


@settings(deadline=None, database=None)
@given(STREAMS, STREAMS)
def test_a_shortened_result_fits_and_says_where_to_read_on(stdout, stderr):
    def excerpt(data):
        if len(data) <= BUDGET:
            return Excerpt(head=data)
        return Excerpt(head=data[: BUDGET // 2], omitted_bytes=len(data) - BUDGET, tail=data[-BUDGET // 2 :])

    done = describe_completed(Completed(ended(stdout, stderr), excerpt(stdout), excerpt(stderr)))
    assert len(as_json(done).encode()) < BUDGET + 1000
    rest = stdout[done.get("next_stdout_offset", len(stdout)) :]
    assert done["stdout"].split("\n[")[0] + rest.decode(errors="replace") == stdout.decode(errors="replace")
