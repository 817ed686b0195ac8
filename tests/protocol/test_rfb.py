"""What a view-only VNC client gets through, however its bytes are split."""

import itertools
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyvm.protocol.rfb import ViewOnly

GREETING = b"RFB 003.008\n\1\1"


def with_head(head, size):
    return st.binary(min_size=size, max_size=size).map(lambda rest: head + rest)


WATCHING = st.one_of(with_head(b"\0", 19), with_head(b"\3", 9), st.just(struct.pack(">BxH2i", 2, 2, 7, -239)))
INPUT = st.one_of(
    with_head(b"\4", 7),
    with_head(b"\5", 5),
    st.binary(max_size=40).map(lambda text: struct.pack(">B3xI", 6, len(text)) + text),
    with_head(b"\xfb\0\1\1\1\1\1\0", 16),
)


@given(
    messages=st.lists(st.tuples(WATCHING, st.just(True)) | st.tuples(INPUT, st.just(False))),
    cuts=st.lists(st.integers(0, 80)),
)
def test_watching_passes_and_input_does_not(messages, cuts):
    sent, view_only = GREETING + b"".join(message for message, _ in messages), ViewOnly()
    pieces = (sent[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None]))
    assert b"".join(map(view_only.passed, pieces)) == GREETING + b"".join(
        one for one, passes in messages if passes
    )


def test_extensions_that_carry_input_are_not_negotiated():
    asked = struct.pack(">BxH3i", 2, 3, -258, 7, -316)
    assert ViewOnly().passed(GREETING + asked) == GREETING + struct.pack(">BxHi", 2, 1, 7)


@pytest.mark.parametrize("sent", [b"RFB 003.003\n\1\5", GREETING + b"\xff", GREETING + b"\6\0\0\0\xff\0\0\0"])
def test_anything_else_ends_the_connection(sent):
    with pytest.raises(ValueError, match="RFB"):
        ViewOnly().passed(sent)
