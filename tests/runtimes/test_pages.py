import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keyvm.runtimes import pages
from keyvm.runtimes.contract import CannotRestoreError

SIZE = 600 * pages.PAGE
marks = st.dictionaries(st.integers(0, SIZE - 1), st.binary(min_size=1, max_size=1), max_size=6)


def sparse(path, content):
    with path.open("wb") as file:
        file.truncate(SIZE)
        for offset, byte in content.items():
            file.seek(offset)
            file.write(byte)
    return path


@settings(max_examples=10)
@given(marks, marks, marks, st.integers(1, 40))
def test_differences_give_the_file_back_or_a_refusal(tmp_path_factory, both, old, new, cut):
    folder, packed = tmp_path_factory.mktemp("pages"), io.BytesIO()
    base, memory = sparse(folder / "base", both | old), sparse(folder / "memory", both | new)
    runs = list(pages.differences(memory, base, SIZE))
    assert sum(len(run.data) for run in runs) <= len(old | new) * pages.PAGE
    pages.compress(packed, SIZE, runs)
    pages.expand(io.BytesIO(packed.getvalue()), base, folder / "back")
    assert (folder / "back").read_bytes() == memory.read_bytes()
    with pytest.raises(CannotRestoreError):
        pages.expand(io.BytesIO(packed.getvalue()[: -4 - cut]), base, folder / "back")
