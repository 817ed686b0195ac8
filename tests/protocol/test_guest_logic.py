"""The agent's pure parts, against simple models."""

from hypothesis import assume, given
from hypothesis import strategies as st

from keyvm.protocol.edits import apply_edits
from keyvm.protocol.output import Output
from keyvm.protocol.paths import as_text, from_text, resolve


@given(st.lists(st.binary(max_size=30), max_size=12), st.integers(0, 40), st.integers(0, 40), st.data())
def test_kept_output_is_the_true_bytes_at_their_true_offsets(chunks, head, tail, data):
    output, everything = Output(), b"".join(chunks)
    for chunk in chunks:
        output.append(chunk)
        output.trim(head, tail)
    assert output.stored == min(len(everything), head + tail)
    wanted, limit = data.draw(st.integers(0, len(everything))), data.draw(st.integers(2, 100))
    offset, kept = output.read(wanted, limit)
    assert offset >= wanted
    assert kept == everything[offset : offset + len(kept)]
    assert kept or offset == len(everything)
    start, end = output.excerpt(limit)
    assert everything.startswith(start)
    assert everything.endswith(end)
    assert len(start) + len(end) <= min(limit, len(everything))


@given(st.lists(st.sampled_from(["\n", "\r\n"]), min_size=2, max_size=8), st.data())
def test_an_edit_changes_one_line_and_no_line_ending(endings, data):
    lines = [f"<{number}>" for number in range(len(endings))]
    first, changed, last = sorted(data.draw(st.integers(0, len(lines) - 1)) for _ in range(3))
    edited = [line.replace(f"<{changed}>", "né") for line in lines]
    edit = {
        "old_text": "\n".join(lines[first : last + 1]),
        "new_text": "\n".join(edited[first : last + 1]),
        "replace_all": False,
    }

    def as_file(content):
        return b"\xef\xbb\xbf\xff" + "".join(map(str.__add__, content, endings)).encode()

    assert apply_edits(as_file(lines), [edit]) == (as_file(edited), 1)


@given(st.text("ab/.~ é", min_size=1))
def test_resolved_paths_are_absolute_and_stable(path):
    assume(not path.startswith("~"))
    resolved = resolve(path, "/home/user")
    assert resolved.startswith("/" if path.startswith("/") else "/home/user")
    assert resolve(resolved, "/elsewhere") == resolved
    assert resolved.split("/").count("..") == path.split("/").count("..")


_NAME_PARTS = st.sampled_from([b"a", b"E9", b"8", b"\xe9", b"\xef", b"\xbf", "\ufffd".encode(), "é".encode()])


@given(st.lists(_NAME_PARTS).map(b"".join))
def test_every_name_has_a_spelling_in_utf8_that_leads_back_to_it(name):
    spelled = as_text(name).encode().decode()
    assert from_text(spelled).encode(errors="surrogateescape") == name
