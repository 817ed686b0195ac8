import asyncio
import re
from pathlib import Path

import psutil
import pytest
from harness import Counter, wait_until

from keyvm.runtimes.qemu.probe import boot_failure


@pytest.fixture
def daemon(emulated):
    yield emulated
    emulated.delete_workspaces()


@pytest.fixture
def ws(daemon):
    return daemon.open()


def test_the_boot_probe_tells_a_boot_from_a_hang(daemon, ws):
    tools, boot = (next((daemon.home / "images/v1").glob(f"{name}-*/")) for name in ("tools", "boot"))
    assert asyncio.run(boot_failure("tcg", tools, boot, 120)) is None
    assert "had not booted" in asyncio.run(boot_failure("tcg", tools, boot, 0.3))


def test_qemu_is_jailed(ws):
    process = psutil.Process(*ws.pids)
    status = Path(f"/proc/{process.pid}/status").read_text()
    assert "Seccomp:\t2" in status
    assert "CapEff:\t0000000000000000" in status
    assert (
        re.findall(r"^\s*(\w+):", Path(f"/proc/{process.pid}/net/dev").read_text(), re.MULTILINE)[0] == "lo"
    )
    assert Path(f"/proc/{process.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink()
    root = Path(f"/proc/{process.pid}/root")
    assert not (root / "home").exists()
    assert sorted(path.name for path in (root / "machine").iterdir()) == ["disk", "growth", "memory", "state"]


# Root in the guest takes the agent's own descriptor of the link (438 is pidfd_getfd on every architecture).
FLOOD = """
import ctypes, os, sys
number = next(n for n in os.listdir('/proc/1/fd') if 'vport' in os.readlink('/proc/1/fd/' + n))
port = ctypes.CDLL(None).syscall(438, os.pidfd_open(1), int(number), 0)
noise = {'garbage': os.urandom(32768), 'frames': b'\\3\\0\\0\\7\\7\\0\\0\\xa5' * 4096}[sys.argv[1]]
while True:
    try: os.write(port, noise)
    except BlockingIOError: pass
"""


@pytest.mark.parametrize("noise", ["garbage", "frames"])
def test_a_guest_that_floods_its_link_harms_only_itself(daemon, ws, noise):
    hostile, process = daemon.open(), psutil.Process(daemon.pid)
    hostile.write("flood.py", FLOOD.encode())
    memory = process.memory_info().rss
    hostile.start(f"until test -e go; do sleep .1; done; sudo python3 flood.py {noise}")
    hostile.request("POST", "/exec", json=hostile.command("sleep .3; touch go"))
    wait_until(
        lambda: "misbehaved" in daemon.log and hostile.id in daemon.log.rpartition("misbehaved")[2],
        "the flood",
    )
    assert [ws.sh(f"echo {number}") for number in range(20)] == list(map(str, range(20)))
    assert process.memory_info().rss < memory + (30 << 20)


def test_auto_emulates_and_warns_where_gvisor_cannot_run(new_daemon):
    daemon = new_daemon(start=False, KEYVM_RUNTIME="auto")
    # As in a rootless container: one user id, and no /dev/kvm.
    script = '{ [ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm; } && exec "$@"'
    daemon.launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    assert daemon.start().open().view()["runtime"] == "qemu"
    reason = daemon.api.get("/v1/daemon").json()["accelerator_reason"]
    assert "no subordinate ids" in reason
    assert "10 to 30 times slower" in reason
    assert "10 to 30 times slower" in daemon.log


def test_a_guest_can_run_sandboxes_of_its_own(ws):
    assert ws.sh("unshare --map-root-user --pid --fork --mount-proc ps -eo pid=") == "1"


def test_a_killed_command_that_the_kernel_holds_is_not_called_ended(ws):
    ws.sh("sudo sh -ec 'mkdir /ice; mount -t cgroup -o freezer ice /ice; mkdir /ice/a'")
    pid = ws.json("GET", f"/exec/{(session := ws.start('exec sleep 999'))}")["pid"]
    ws.sh(f"echo {pid} >/ice/a/tasks; echo FROZEN >/ice/a/freezer.state", user="root")
    held = ws.json("POST", f"/exec/{session}/cancel", json={"grace_ms": 1})
    assert (held["state"], held["canceled"], held["exit_code"], "pending" in held["error"]) == (
        "running",
        True,
        None,
        True,
    )
    ws.sh("echo THAWED >/ice/a/freezer.state", user="root")
    ended = ws.json("POST", f"/exec/{session}/cancel")
    assert (ended["state"], ended["error"]) == ("exited", None)


def test_the_kernel_loads_modules_when_it_needs_them(ws):
    assert (
        ws.sh("cd /tmp; mkdir a b c; mount -t overlay -o lowerdir=a:b overlay c; stat -fc %T c", user="root")
        == "overlayfs"
    )


def test_memory_that_was_copy_on_write_and_is_private_again_can_be_saved_and_copied(ws):
    counter = Counter(ws)
    # The delta that this stores wakes as copy-on-write memory, of which the guest then changes much.
    ws.suspend(durable=True)
    ws.resume()
    ws.sh("head -c 200M /dev/zero | tr '\\0' x >/dev/shm/held")
    for count in (1, 2, 3):
        ws.suspend()
        assert (ws.folder / "memory").exists()
        assert (ws.resume()["memory_restored"], counter.next()) == (True, count)
    copy = ws.fork()
    assert (counter.next(), counter.next(copy)) == (4, 4)
