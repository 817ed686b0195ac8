"""A mounted folder whose file system hangs, on the fake runtime."""

import asyncio
import os
import threading

import pytest
from fakes.daemon import FakeDaemon

from keyvm.common.errors import KeyvmError
from keyvm.models.workspaces import OpenRequest
from keyvm.workspaces.config import mounts


def test_a_folder_that_hangs_fails_the_calls_of_its_own_workspace_alone(fake_database, tmp_path, monkeypatch):
    daemon = FakeDaemon(fake_database.parent)
    project = tmp_path / "project"
    project.mkdir()
    answers = threading.Event()
    stuck_threads = []
    is_folder = os.path.isdir

    def hang(path):
        if path == str(project):
            stuck_threads.append(threading.get_ident())
            assert answers.wait(60)
        return is_folder(path)

    async def opened(key, **fields):
        outcome = await daemon.request("open", None, key, OpenRequest(key=key, template="minimal", **fields))
        await outcome.operation.require_success()
        return outcome.workspace

    async def scenario():
        await daemon.start()
        mounted = await opened("mounted", mounts=[{"host_path": str(project), "guest_path": "/w"}])
        with monkeypatch.context() as patch:
            patch.setattr(os.path, "isdir", hang)
            patch.setattr(mounts, "LOOKUP_SECONDS", 0.01)
            for _ in range(3):
                with pytest.raises(KeyvmError) as refusal:
                    await daemon.write(mounted, "/a", "lost")
                assert refusal.value.reason == "mount_unresponsive"
            await daemon.write(await opened("plain"), "/a", "written")
        assert len(stuck_threads) == 1
        answers.set()
        async with asyncio.timeout(60):
            while mounts._hanging:
                await asyncio.sleep(0.001)
        await daemon.write(mounted, "/a", "written")
        assert await daemon.stop() == []

    try:
        asyncio.run(scenario())
    finally:
        answers.set()
