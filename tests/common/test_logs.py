import subprocess
import sys

# The first callback fails as anyio's does, when data arrives for a reader that has just been cancelled.
FAILING_CALLBACKS = """
import asyncio
from keyvm.common.logs import log_to_stderr

async def main():
    loop = asyncio.get_running_loop()
    loop.call_soon((reader := loop.create_future()).set_result, None)
    reader.cancel()
    loop.call_soon(divmod, 1, 0)
    await asyncio.sleep(0)

log_to_stderr("test")
asyncio.run(main())
"""


def test_only_the_harmless_error_of_a_cancelled_reader_is_left_out_of_the_log():
    log = subprocess.run(
        [sys.executable, "-c", FAILING_CALLBACKS], capture_output=True, text=True, check=True
    )
    (line,) = log.stderr.splitlines()
    assert "ZeroDivisionError" in line
