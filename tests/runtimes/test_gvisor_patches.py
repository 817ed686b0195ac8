"""Where keyvm's patches do not fit runsc, or a save cannot keep a file, nothing is lost in silence."""

import asyncio
import signal

import pytest
from client.support import keyvm
from harness import HELD, Counter

from keyvm.common.home import Home, cache_folder
from keyvm.runtimes.contract import CannotRestoreError, CannotSaveError, HeldFile, MemoryLoss, Share, Shares
from keyvm.runtimes.gvisor import patches
from keyvm.runtimes.gvisor.executable import UnexpectedCodeError
from keyvm.runtimes.gvisor.runtime import GvisorRuntime
from keyvm.runtimes.images.store import ImageStore


def original_runsc(daemon):
    (path,) = daemon.home.glob("images/v1/tools-*/usr/bin/runsc")
    return path.read_bytes()


def runtime_of(daemon):
    home = Home(daemon.home)
    return GvisorRuntime(ImageStore(home.images, cache_folder()), home)


def refused_save(daemon, workspace):
    """Takes the machine over from the daemon, asks for a save, and hands the machine back."""

    async def attempt():
        machine = await runtime_of(daemon).adopt(workspace.folder)
        try:
            await machine.save()
        finally:
            await machine.detach()

    daemon.kill()
    with pytest.raises(CannotSaveError) as refusal:
        asyncio.run(attempt())
    daemon.start()
    return refusal.value


def test_the_patches_fit_only_the_build_that_they_were_written_for(gvisor):
    gvisor.open()
    gvisor.delete_workspaces()
    runsc = original_runsc(gvisor)
    assert patches.patch(runsc) != runsc
    for other, reason in (
        (runsc[:18] + b"\xb7" + runsc[19:], "not an x86-64 program"),
        (runsc.replace(b"20240729", b"20250101"), "another release"),
        (runsc.replace(b"(*dentry).beforeSave", b"(*dentry).beforeSafe"), "no function"),
        (runsc.replace(bytes.fromhex("83b84c020000"), bytes.fromhex("83b854020000")), "other instructions"),
    ):
        with pytest.raises(UnexpectedCodeError, match=reason):
            patches.patch(other)


@pytest.mark.heavy
def test_an_unpatched_runsc_takes_no_new_workspace_and_still_runs_the_old_ones(new_daemon):
    daemon = new_daemon(KEYVM_RUNTIME="gvisor")
    workspace = daemon.open(idle_policy="never")
    counter = Counter(workspace)
    daemon.kill(signal.SIGTERM)
    # This is what the home holds after the patches have not fitted.
    (reference,) = daemon.home.glob("images/v1/runsc-*.ref")
    unpatched = reference.with_name("runsc-unpatched")
    unpatched.mkdir()
    (unpatched / "runsc").write_bytes(original_runsc(daemon))
    (unpatched / "runsc").chmod(0o755)
    (unpatched / "misfit").write_text("it is another release")
    reference.unlink()
    reference.write_text(unpatched.name)

    assert b"patches do not fit this runsc (it is another release)" in keyvm(daemon, "doctor", code=1).stderr
    daemon.start()
    body = {"key": "new", "template": "minimal"}
    operation = daemon.api.post("/v1/workspaces/open", json=body, headers=HELD).json()["operation"]
    assert "patches do not fit" in operation["error"]["message"]

    assert workspace.resume()["memory_restored"]
    assert workspace.sh("echo 0 >a; ln a b; for n in 1 2; do echo >>a; echo >>b; done; wc -l <a") == "5"
    pid = workspace.sh("exec 3>log; rm log; sleep 999 >&- 2>&- & sleep .2; echo $!")
    assert refused_save(daemon, workspace).held == (HeldFile(int(pid), "sleep", "/home/user/log"),)
    assert counter.next() == 1

    daemon.env |= {"KEYVM_RUNTIME": "auto"}
    report = keyvm(daemon, "doctor").stdout.decode()
    assert "Runtime: qemu" in report
    assert "emulated" not in report or "patches do not fit" in report


@pytest.mark.heavy
def test_a_save_names_the_holder_of_a_deleted_file_that_is_larger_than_the_disk(new_daemon, tmp_path):
    daemon = new_daemon(KEYVM_RUNTIME="gvisor")
    (tmp_path / "project").mkdir()
    mounts = [{"host_path": str(tmp_path / "project"), "guest_path": "/w"}]
    workspace = daemon.open(idle_policy="never", caps={"disk_gib": 1}, mounts=mounts)
    counter = Counter(workspace)
    pid = workspace.sh(
        "fallocate -l 1100M /w/large; sleep 999 </w/large >&- 2>&- & sleep .2; rm /w/large; echo $!"
    )
    assert refused_save(daemon, workspace).held == (HeldFile(int(pid), "sleep", "/w/large"),)
    assert counter.next() == 1


@pytest.mark.heavy
def test_every_copy_that_lacks_its_memory_names_the_holder(new_daemon, tmp_path):
    daemon = new_daemon(KEYVM_RUNTIME="gvisor")
    (tmp_path / "project").mkdir()
    mounts = [{"host_path": str(tmp_path / "project"), "guest_path": "/w"}]
    workspace = daemon.open(idle_policy="never", caps={"disk_gib": 1}, mounts=mounts)
    # These harmless ones are more than a result names.
    workspace.sh("for n in {1..6}; do exec 3>$n; rm $n; sleep 999 >&- 2>&- & done")
    pid = workspace.sh(
        "fallocate -l 1100M /w/large; exec 3</w/large; rm /w/large; sleep 999 >&- 2>&- & sleep .2; echo $!"
    )
    daemon.kill()

    async def losses():
        runtime = runtime_of(daemon)
        copy, clone = tmp_path / "copy", tmp_path / "clone"
        copy.mkdir()
        clone.mkdir()
        machine = await runtime.adopt(workspace.folder)
        try:
            assert runtime.memory_loss(workspace.folder) is None
            await machine.copy_to(copy)
            await machine.save(or_disk_alone=True)
            await runtime.clone(workspace.folder, clone)
            with pytest.raises(CannotRestoreError) as refusal:
                await runtime.restore(clone)
            stored = [runtime.memory_loss(folder) for folder in (copy, workspace.folder, clone)]
            return [*stored, MemoryLoss(refusal.value.reason, refusal.value.held)]
        finally:
            await runtime.remove(copy)
            await runtime.remove(clone)
            await runtime.close()

    named = [(loss.reason, loss.held[0]) for loss in asyncio.run(losses())]
    assert named == [("deleted_files_open", HeldFile(int(pid), "sleep", "/w/large"))] * 4


@pytest.mark.heavy
def test_a_restore_names_the_holder_of_a_large_file_that_the_host_has_deleted(new_daemon, tmp_path):
    daemon = new_daemon(KEYVM_RUNTIME="gvisor")
    project = tmp_path / "project"
    project.mkdir()
    workspace = daemon.open(idle_policy="never", mounts=[{"host_path": str(project), "guest_path": "/w"}])
    workspace.sh("mkdir /w/a /w/b; truncate -s 1G /w/{a,b}/large; sleep 999 </w/a/large >&- 2>&- &")
    pid = workspace.sh("sleep 999 </w/b/large >&- 2>&- & sleep .2; echo $!")
    workspace.suspend()
    daemon.kill(signal.SIGTERM)
    (project / "b/large").unlink()

    async def restore():
        runtime = runtime_of(daemon)
        try:
            await runtime.restore(workspace.folder, Shares((Share(project, False, True),)))
        finally:
            await runtime.close()

    with pytest.raises(CannotRestoreError, match="open_files_gone") as refusal:
        asyncio.run(restore())
    assert refusal.value.held == (HeldFile(int(pid), "sleep", "/w/b/large"),)
