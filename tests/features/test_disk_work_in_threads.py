"""Disk work that runs in threads stays right while the event loop goes on beside it."""

import asyncio
import json
import threading

import pytest

from keyvm.common.errors import KeyvmError
from keyvm.features.gc import roots
from keyvm.resources.secrets.vault import Vault


def test_a_prune_finds_a_machine_that_is_renamed_while_it_reads(tmp_path, monkeypatch):
    machines = tmp_path / "machines"
    checkpoints = tmp_path / "checkpoints"
    for folder in (machines / "still", checkpoints / "moves"):
        folder.mkdir(parents=True)
        blueprint = {"base": f"image-{folder.name}", "tools": "tools", "boot": "boot"}
        (folder / "machine.json").write_text(json.dumps({"blueprint": blueprint, "hardware": {}}))
    read = roots.images_of
    read_on_the_loop = []

    def rename_and_read(folder):
        if threading.current_thread() is threading.main_thread():
            read_on_the_loop.append(folder.name)
        elif folder.name == "moves":
            folder.rename(machines / "moved")
        return read(folder)

    monkeypatch.setattr(roots, "images_of", rename_and_read)
    found = asyncio.run(roots.images_of_machines(machines, checkpoints, tmp_path / "missing"))
    assert {"image-still", "image-moves"} <= found
    assert read_on_the_loop == ["moved"]


def test_first_secrets_that_arrive_together_share_one_key(tmp_path):
    async def check():
        first = Vault(tmp_path / "key")
        sealed = await asyncio.gather(*(first.seal(str(number), "owner") for number in range(8)))
        second = Vault(tmp_path / "key")
        await second.load()
        assert [second.open(one, "owner") for one in sealed] == list("01234567")

        lost = Vault(tmp_path / "lost")
        await lost.load()
        with pytest.raises(KeyvmError, match="lost is missing"):
            lost.open(sealed[0], "owner")
        assert not (tmp_path / "lost").exists()

    asyncio.run(check())
