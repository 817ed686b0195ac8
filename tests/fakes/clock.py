"""An event loop that skips the time in which it would only wait for a timer."""

import asyncio
import contextlib
import selectors
import time

import pytest


class _Selector(selectors.DefaultSelector):
    def __init__(self):
        super().__init__()
        self.now = time.monotonic()
        self.jobs = set()

    def select(self, timeout=None):
        # A clock that stood still would let a loop that polls it spin for ever.
        self.now += 1e-6
        if self.jobs and timeout != 0:
            return super().select(None)
        assert timeout is not None, "every task waits, and none for a timer or a thread"
        self.now += timeout
        return super().select(0)


class SkippingLoop(asyncio.SelectorEventLoop):
    """Time stands while a thread works, so that nothing depends on how fast this host is."""

    def __init__(self):
        self.selector = _Selector()
        super().__init__(self.selector)

    def run_in_executor(self, executor, func, *args):
        job = super().run_in_executor(executor, func, *args)
        self.selector.jobs.add(job)
        job.add_done_callback(self.selector.jobs.discard)
        # A job counts until its thread is done, also if its caller has been cancelled.
        return asyncio.shield(job)

    async def wait_for_threads(self):
        while self.selector.jobs:
            await asyncio.wait(self.selector.jobs)


@contextlib.contextmanager
def skipping_loop():
    with contextlib.closing(SkippingLoop()) as loop, pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: loop.selector.now)
        yield loop
