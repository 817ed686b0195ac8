"""An interleaving that real machines reach only on a host as slow as the lab."""

import asyncio
import shutil
import threading

from harness import wait_until

from keyvm.runtimes import compression
from keyvm.runtimes.base import BaseRuntime
from keyvm.runtimes.folder import Folder


class FilesAlone(BaseRuntime):
    clone = _renewed = None

    async def sync_disk(self, folder):
        pass

    async def _delete(self, folder):
        shutil.rmtree(folder)


def test_a_delete_waits_for_a_compression_that_has_yet_to_give_way(tmp_path, monkeypatch):
    files, runtime = Folder(tmp_path / "machine"), FilesAlone()
    files.path.mkdir()
    (image := files.path / "memory").write_bytes(b"saved")
    files.seal([image])
    has_begun, found_its_folder = threading.Event(), []

    def compress_image(files, seal, is_wanted):
        has_begun.set()
        wait_until(lambda: not is_wanted(), "the delete")
        found_its_folder.append(image.exists())
        compression.compressed_path(image).touch()
        raise compression.AbandonedError

    async def both():
        assert await runtime.make_durable(files.path)
        compressing = asyncio.create_task(runtime.compress(files.path))
        assert await asyncio.to_thread(has_begun.wait, 60)
        await runtime.remove(files.path)
        await compressing

    monkeypatch.setattr(compression, "compress_image", compress_image)
    asyncio.run(both())
    assert (found_its_folder, files.path.exists()) == ([True], False)
