"""What the gvisor runtime does about the things that gVisor lacks."""

import os
from pathlib import Path

import pytest
from harness import HELD, Counter, kill_and_wait, wait_until
from runtimes.images.building import TOKEN_BASH, Image, file, layer, write_layout


@pytest.fixture
def daemon(gvisor):
    yield gvisor
    gvisor.delete_workspaces()


def test_the_kernel_is_jailed_and_is_not_the_hosts_user(daemon):
    (pid,) = daemon.open(idle_policy="never").pids
    status = Path(f"/proc/{pid}/status").read_text()
    assert "Seccomp:\t2" in status
    assert f"Uid:\t{os.getuid()}\t" not in status
    assert [line.split()[0] for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines()[2:3]] == ["lo:"]
    assert not Path(f"/proc/{pid}/root/home").exists()


def test_unsynced_files_survive_a_killed_kernel(daemon):
    workspace = daemon.open(idle_policy="never")
    workspace.sh("echo kept >note; sudo sh -c 'echo root >/etc/note'; sudo rm /etc/issue")
    kill_and_wait(*workspace.pids)
    workspace.wait_for(observed_state="suspended")
    assert workspace.resume()["cold_boot_reason"] == "host_lost"
    assert workspace.sh("cat note /etc/note; test ! -e /etc/issue") == "kept\nroot"


def test_parking_leaves_a_stopped_process_stopped(daemon):
    workspace = daemon.open()
    workspace.sh("for name in 771 772; do setsid sleep $name >/dev/null 2>&1 & done; sleep .2; kill -STOP $!")
    workspace.wait_for(residency="hibernated")
    assert [state[0] for state in workspace.sh("ps -o stat= -C sleep").split()] == ["S", "T"]


def test_the_largest_command_is_the_one_killed(daemon):
    workspace = daemon.open(caps={"memory_mib": 256}, idle_policy="never")
    counter = Counter(workspace)
    assert workspace.run("python3 -c \"x=[]\nwhile 1: x.append(b'1'*(8<<20))\"").out_of_memory
    assert (counter.next(), workspace.sh("free -m | awk '/Mem/ {print $2}'")) == (1, "256")


def test_sudo_passes_on_streams_folder_exit_code_and_signals(daemon):
    workspace = daemon.open(idle_policy="never")
    result = workspace.run("cd /tmp; echo in | A=b sudo -E sh -c 'cat; pwd; echo $A $SUDO_USER >&2; exit 3'")
    assert (result.stdout, result.stderr, result.exit_code) == ("in\n/tmp\n", "b user\n", 3)
    assert "nobody lacks it" in workspace.run("sudo -n id", user="nobody", cwd="/").stderr
    session = workspace.start("sudo sh -c 'echo up; exec sleep 773'")
    wait_until(lambda: workspace.read_output(session)["stdout"]["data"], "sudo")
    workspace.json("POST", f"/exec/{session}/signal", json={"signal": "SIGINT"})
    workspace.read_output(session, wait_ms=30_000)
    assert workspace.run("pgrep sleep").exit_code == 1


def test_what_it_cannot_do_is_refused_with_a_runtime_that_can(daemon, key, tmp_path):
    image = write_layout(tmp_path / "layout", a=Image(layer(TOKEN_BASH, file("far", uid=100_000))))
    for fields, ability in (
        ({"caps": {"allocation_mode": "elastic"}}, "hotplug"),
        ({"image": image}, "large_ids"),
    ):
        body = {"key": f"{key}/{ability}", **fields}
        operation = daemon.api.post("/v1/workspaces/open", json=body, headers=HELD).json()["operation"]
        details = operation["error"]["details"]
        assert (details["reason"], details["ability"]) == ("ability_not_available", ability)
        assert "KEYVM_RUNTIME=qemu" in details["hint"]


@pytest.mark.heavy
def test_a_workspace_keeps_its_runtime_and_a_stopped_home_can_be_deleted(new_daemon):
    daemon = new_daemon(KEYVM_RUNTIME="gvisor")
    old = daemon.open()
    counter = Counter(old)
    daemon.kill()
    daemon.env["KEYVM_RUNTIME"] = "qemu"
    new = daemon.start().open()
    assert [(one.view()["runtime"], one.view()["isolation"]) for one in (old, new, old.fork())] == [
        ("gvisor", "user_space_kernel"),
        ("qemu", "virtual_machine"),
        ("gvisor", "user_space_kernel"),
    ]
    assert counter.next() == 1
