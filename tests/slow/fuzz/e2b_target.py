"""Feeds bytes to what parses the requests of E2B's API. Anything but a refusal is a crash."""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["keyvm.server.e2b", "python_multipart"]):
    from connectrpc.errors import ConnectError
    from starlette.datastructures import Headers, QueryParams

    from keyvm.common.errors import KeyvmError
    from keyvm.server.e2b import context, filesystem, processes, recipes
    from keyvm.server.e2b.bodies import Parts, gunzipped
    from keyvm.server.e2b.rpc import JsonCodec

MESSAGES = [
    one.method.input for module in (processes, filesystem) for one in module.service.endpoints.values()
]
SCRATCH = Path(tempfile.mkdtemp(dir="."))


def finish(work):
    """Nothing in these coroutines waits, so they need no event loop."""
    with contextlib.suppress(StopIteration):
        work.send(None)


async def chunks(data):
    for at in range(0, len(data), 37):
        yield data[at : at + 37]


async def form(data):
    parts = Parts("multipart/form-data; boundary=b", chunks(data))
    while await parts.next_name() is not None:
        async for _ in parts.content():
            pass


async def compressed(data):
    async for _ in gunzipped(chunks(data)):
        pass


def message(data):
    for kind in MESSAGES:
        with contextlib.suppress(ConnectError):
            JsonCodec().decode(data, kind)


def credentials(data):
    context.api_key_in(data.decode("latin-1"))
    context.is_signed_with("token", "GET", QueryParams(data))
    context.user_in(Headers(raw=[(b"authorization", data)]), QueryParams())


def steps(data):
    plan = JsonCodec().decode(data, recipes.Plan)
    for line in recipes.recipe_of(plan, {})["dockerfile"]["text"].split("\n"):
        assert line.split()[0] in ("FROM", "USER", "RUN", "WORKDIR", "ENV", "COPY"), line


def archive(data):
    (SCRATCH / "upload").write_bytes(data)
    recipes.merge({0: SCRATCH / "upload"}, SCRATCH / "merged")


PARSERS = [
    lambda data: finish(form(data)),
    lambda data: finish(compressed(data)),
    message,
    credentials,
    steps,
    archive,
]


def take(data):
    with contextlib.suppress(KeyvmError, ConnectError):
        PARSERS[data[0] % len(PARSERS) if data else 0](data[1:])


if __name__ == "__main__":
    atheris.Setup(sys.argv, take)
    atheris.Fuzz()
