import asyncio
import gzip

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keyvm.common.errors import KeyvmError
from keyvm.common.settings import DaemonSettings
from keyvm.features.sandboxes.visitors import needs_no_token
from keyvm.server.e2b.bodies import Parts, gunzipped


def read(body, kind, size):
    async def chunks():
        for at in range(0, len(body), size):
            yield body[at : at + size]

    async def files():
        parts = Parts(kind, gunzipped(chunks()))
        found = []
        while (name := await parts.next_name()) is not None:
            found.append((name, b"".join([chunk async for chunk in parts.content()])))
        return found

    return asyncio.run(files())


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.text('a/ ;é"=\\', min_size=1), st.binary()), min_size=1, max_size=3),
    st.integers(1, 200),
)
def test_files_arrive_whole_however_the_upload_is_split_and_never_from_half_of_one(files, size):
    files = [("/" + name, content) for name, content in files]
    request = httpx.Request("POST", "http://localhost", files=[("file", one) for one in files])
    body, kind = request.read(), request.headers["content-type"]
    assert read(gzip.compress(body), kind, size) == files
    with pytest.raises(KeyvmError):
        read(gzip.compress(body[:-8]), kind, size)


@pytest.mark.parametrize(
    ("given_settings", "is_public", "address", "expected"),
    [
        ({}, True, "127.0.0.1", True),
        ({}, True, "192.0.2.7", False),
        ({}, False, "127.0.0.1", False),
        ({"ports_domain": "ports.test"}, True, "127.0.0.1", False),
        ({"ports_domain": "ports.test", "e2b_public_ports": True}, True, "192.0.2.7", True),
        ({"ports_domain": "ports.test", "e2b_public_ports": True}, False, "192.0.2.7", False),
    ],
)
def test_only_the_operator_opens_ports_to_other_machines(given_settings, is_public, address, expected):
    assert needs_no_token(DaemonSettings(**given_settings), is_public, address) == expected
