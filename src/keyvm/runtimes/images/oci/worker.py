"""A separate process for parsing layers, which takes minutes of Python and as much memory as they ask for."""

import errno
import json
import resource
import sys
from collections.abc import Callable
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.host.programs import run_program
from keyvm.runtimes.images.oci import refusals
from keyvm.runtimes.images.oci.limits import MAX_MEMORY_BYTES
from keyvm.runtimes.images.store import Report


async def run_in_worker(module: str, arguments: list[str], report: Report) -> dict[str, Any]:
    """Run a module as a worker, and return the result of the function that it gives to `serve`."""
    outcome: dict[str, Any] = {}

    def on_line(line: str) -> None:
        message = json.loads(line) if line.startswith("{") else {}
        if "step" in message:
            report(message["step"])
        outcome.update(message)

    await run_program(
        [sys.executable, "-P", "-m", module, *arguments], name="Unpacking the image", on_line=on_line
    )
    if "error" in outcome:
        raise KeyvmError(**outcome["error"])
    return dict(outcome["result"])


def say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def serve(work: Callable[..., dict[str, Any]]) -> None:
    hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if not 0 <= hard_limit < MAX_MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, hard_limit))
    try:
        say(result=work(*sys.argv[1:]))
        return
    except KeyvmError as error:
        failure = error
    except MemoryError:
        failure = refusals.too_large(f"headers that need more than {MAX_MEMORY_BYTES >> 30} GiB of memory")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        failure = refusals.disk_full()
    say(error={"code": failure.code, "message": failure.message, "details": failure.details})
