"""For a host with working KVM and a delegated control group, such as the lab."""

import asyncio
import subprocess

import pytest
from client.support import KEYVM
from harness import Counter

from keyvm.runtimes.host.cgroups import group_of
from keyvm.runtimes.qemu.probe import boot_failure


def test_auto_takes_qemu_and_the_probe_boots_on_kvm(new_daemon):
    daemon = new_daemon(KEYVM_RUNTIME="auto")
    assert daemon.open().view()["runtime"] == "qemu"
    tools, boot = (next((daemon.home / "images/v1").glob(f"{name}-*/")) for name in ("tools", "boot"))
    assert asyncio.run(boot_failure("kvm", tools, boot, 300)) is None
    doctor = subprocess.check_output([*KEYVM, "doctor"], env=daemon.env, text=True)
    assert "ok      Runtime: qemu, on kvm" in doctor
    assert all(f"ok      {limit} limit" in doctor for limit in ("CPU", "Memory", "Process", "Disk"))


@pytest.mark.parametrize("runtime", ["qemu", "gvisor", "microsandbox"])
def test_a_machine_is_in_a_group_of_its_own_that_goes_with_it(new_daemon, runtime):
    daemon = new_daemon(KEYVM_RUNTIME=runtime)
    workspace = daemon.open(caps={"memory_mib": 512, "cpu_millis": 1000}, idle_policy="never")
    group = group_of(*workspace.pids)
    assert (group / "memory.max").read_text().strip() == str(1024 << 20)
    assert (group / "cpu.max").read_text().strip() == "125000 100000"
    daemon.kill()
    daemon.start().delete_workspaces()
    assert not group.exists()


def test_microsandbox_merges_a_disks_layers_and_keeps_memory_and_files(new_daemon):
    daemon = new_daemon(KEYVM_RUNTIME="microsandbox", KEYVM_TEST_MAX_LAYERS=3)
    workspace = daemon.open(caps={"memory_mib": 512, "cpu_millis": 1000, "disk_gib": 2}, idle_policy="never")
    counter, layers = Counter(workspace), []
    for number in range(1, 5):
        workspace.sh(f"echo {number} >>~/log")
        workspace.suspend()
        workspace.resume()
        assert counter.next() == number
        layers.append(len(list(daemon.home.glob(f"microsandbox/sandboxes/*{workspace.id}/*.qcow2"))))
    assert layers != sorted(layers)
    workspace.sh("sudo sh -c 'sync; echo 3 >/proc/sys/vm/drop_caches'")
    assert workspace.sh("cat ~/log").split() == list("1234")
