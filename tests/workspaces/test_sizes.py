import contextlib
import time

import pytest
from harness import Counter, refusal, wait_until
from slow.faults.points import Points

pytestmark = pytest.mark.contract
SMALL = {"memory_mib": 256}


def use(workspace, mib, **fields):
    """It prints the machine's KiB while it holds the memory."""
    program = f"x = b'1' * ({mib} << 20); print(open('/proc/meminfo').read().split()[1])"
    return workspace.run(f'python3 -c "import time; {program}; time.sleep(.5)"', **fields)


def resize(workspace, **caps):
    return workspace.result("/caps", "PATCH", **caps)


@pytest.mark.slow_when_emulated
def test_memory_grows_live_or_at_the_resume_and_a_failed_shrink_changes_nothing(daemon, needs):
    needs("live_memory")
    workspace = daemon.open(caps=SMALL)
    counter = Counter(workspace)
    memory = resize(workspace, memory_mib=640)["memory"]
    assert (
        memory.items()
        >= {"applies_at": "now", "previous_mib": 256, "applied_mib": 640, "converged": True}.items()
    )
    workspace.write("hog.py", b"import time\nx = b'1' * (300 << 20)\nprint(flush=True)\ntime.sleep(999)")
    hog = workspace.sh("mkfifo ready; python3 hog.py >ready 2>&1 & read <ready; echo $!")
    failed = workspace.operate("/caps", "PATCH", memory_mib=256)
    assert (failed["error"]["details"]["reason"], workspace.view()["caps"]["memory_mib"]) == (
        "resize_failed",
        640,
    )
    workspace.sh(f"kill {hog}; while kill -0 {hog}; do sleep .1; done; sleep 1")
    assert resize(workspace, memory_mib=256)["memory"]["converged"]
    assert use(workspace, 300).exit_code

    workspace.suspend()
    assert resize(workspace, memory_mib=640)["memory"]["applies_at"] == "resume"
    assert (workspace.view()["observed_state"], workspace.resume()["memory_restored"]) == ("suspended", True)
    assert (use(workspace, 300).exit_code, counter.next()) == (0, 1)


def test_a_disk_grows_online_and_processors_come_and_go(daemon, needs):
    needs("hotplug")
    workspace = daemon.open()
    booted = int(workspace.sh("nproc"))
    assert resize(workspace, disk_gib=12, cpu_millis=1000)["disk"]["applied_gib"] == 12
    assert workspace.sh("nproc; df -BG --output=size / | tail -1").split() == ["1", "12G"]
    cpu = resize(workspace, cpu_millis=(booted + 1) * 1000)["cpu"]
    assert (cpu["applies_at"], cpu["reason"], int(workspace.sh("nproc"))) == (
        "next_start",
        "boot_vcpus",
        booted,
    )
    assert resize(workspace, **SMALL)["memory"]["reason"] == "below_base"
    assert resize(workspace, disk_gib=11, at_least=True)["disk"]["target_gib"] == 12


def test_elastic_memory_grows_for_commands_and_returns_to_the_host(daemon, needs):
    needs("hotplug")
    workspace = daemon.open(caps=SMALL, idle_policy="never")
    resize(workspace, allocation_mode="elastic", memory_mib=1280, memory_mib_held=512)

    def settle():
        held = {"allocation_mode": "elastic", "promised_mib": 1280, "held_mib": 512, "plugged_mib": 512}
        wait_until(lambda: workspace.view()["memory"] == held, "shrinking")
        assert (workspace.folder / "growth").stat().st_blocks * 512 <= 260 << 20

    light = use(workspace, 800)
    assert (light.exit_code, light.memory_grow, int(light.stdout) > 800 << 10) == (0, None, True)
    settle()
    heavy = workspace.run("free -m | awk '/Mem/ {print $2}' # pip install x")
    assert heavy.memory_grow.items() >= {"outcome": "grown", "from_mib": 512, "got_mib": 1280}.items()
    assert int(heavy.stdout) > 1100
    workspace.suspend()
    workspace.resume()
    assert use(workspace, 1400, resource_hint="heavy").out_of_memory
    settle()
    assert workspace.run("true # make", resource_hint="light").memory_grow is None


@pytest.fixture
def points():
    """Name it before `new_daemon`, so that it still answers while the daemon deletes its workspaces."""
    with contextlib.closing(Points()) as points:
        yield points


@pytest.mark.heavy
def test_a_command_that_wants_its_memory_back_during_a_shrink_waits_for_it(points, new_daemon):
    daemon = new_daemon(KEYVM_RUNTIME="qemu", KEYVM_FAULT_PORT=points.port)
    workspace = daemon.open(caps=SMALL, idle_policy="never")
    resize(workspace, allocation_mode="elastic", memory_mib=1280, memory_mib_held=512)
    # The first change is the growth. After the second, a busy host is late to say that it has taken memory.
    points.arm(("memory.resized", 2), lambda: time.sleep(10))
    program = """import mmap, time
def total(): return int(open('/proc/meminfo').read().split()[1]) >> 10
def fill(mib): return mmap.mmap(-1, mib << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
first = fill(300)
while total() < 900: time.sleep(.01)
first.close()
while total() >= 900: time.sleep(.001)
print(len([fill(8) for _ in range(100)]))"""
    result = workspace.run(f'python3 -c "{program}"')
    assert (result.stdout, result.out_of_memory) == ("100\n", False)
    assert ("memory.resized", 3) in points.reached


def test_bad_sizes_change_nothing(ws):
    before = ws.view()["caps"]
    for caps, reason in (
        ({}, "nothing_to_resize"),
        ({"memory_mib": 4096, "disk_gib": 1}, "shrink_not_supported"),
        ({"memory_mib": 1 << 20}, "exceeds_host"),
        ({"memory_mib_held": 512}, "requires_elastic"),
        ({"allocation_mode": "elastic", "memory_mib": 512, "memory_mib_held": 600}, "exceeds_memory_mib"),
    ):
        assert refusal(ws.request("PATCH", "/caps", json=caps)) == (422, "validation_failed", reason)
    assert ws.view()["caps"] == before
    assert refusal(ws.request("POST", "/upgrade", json={}))[2] == "already_current"


@pytest.mark.slow_when_emulated
def test_an_upgrade_gives_the_size_that_waits_for_a_boot(daemon):
    workspace = daemon.open()
    workspace.sh("echo kept >file; sleep 999 >/dev/null 2>&1 &")
    millis = workspace.view()["caps"]["cpu_millis"] + 1000
    assert resize(workspace, cpu_millis=millis)["cpu"]["applies_at"] == "next_start"
    assert workspace.result("/upgrade", at="next_resume")["upgrade"] == "scheduled"
    assert workspace.view()["upgrade_pending"]["caps"]["cpu_millis"] == millis
    assert workspace.run("pgrep sleep").exit_code == 0
    workspace.suspend()
    assert workspace.resume()["cold_boot_reason"] == "upgraded"
    assert workspace.sh("cat file; ! pgrep sleep") == "kept"
    assert (workspace.view()["upgrade_available"], workspace.view()["upgrade_pending"]) == (None, None)
