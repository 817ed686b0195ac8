"""CPython's own tests of the operating system, as a measure of how ordinary a workspace's Linux is."""

import json
import re
from collections import Counter

import pytest
from client.support import client_of, sh

MODULES = "os posix shutil tempfile pty subprocess fcntl mmap socket"
# Each test has a process of its own, so that one which hangs hides no other.
RUNNER = """
import json, os, signal, sys, unittest
from test import support

# As by default, the tests that need the internet or much time are skipped.
support.use_resources = []

def each(suite):
    for one in suite:
        yield from each(one) if isinstance(one, unittest.TestSuite) else [one]

outcomes = {}
for name in sys.argv[1:]:
    for test in each(unittest.defaultTestLoader.loadTestsFromName(f"test.test_{name}")):
        if not (pid := os.fork()):
            os.setsid()
            os.dup2(2, 1)
            result = unittest.TestResult()
            unittest.TestSuite([test]).run(result)
            for _, trace in result.errors + result.failures:
                print(test.id(), trace.strip().splitlines()[-1], flush=True)
            os._exit(1 if not result.wasSuccessful() else 2 if result.skipped else 0)
        signal.signal(signal.SIGALRM, lambda *_: os.killpg(pid, signal.SIGKILL))
        signal.alarm(int(os.environ["SECONDS_EACH"]))
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        signal.alarm(0)
        outcomes[test.id().removeprefix("test.")] = {0: "passed", 2: "skipped"}.get(code, "failed")
print(json.dumps(outcomes))
"""
# docs/runtimes.md explains these.
_TIMED = r"\.test_timerfd_(ns_)?(TFD_TIMER_ABSTIME|interval|initval|select|poll|epoll|non_blocking)"
KNOWN = {
    "gvisor": rf"{_TIMED}|test_timerfd_negative|UDPLITE|RFC3542AncillaryUDP6Test.*Trunc"
    r"|\.test_(sched_|setscheduler)",
    "qemu": _TIMED,
}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("runtime", "folder"), [("gvisor", "/tmp"), ("gvisor", "/w"), ("qemu", "/tmp")])
def test_only_the_known_differences_fail(new_daemon, tmp_path, runtime, folder):
    (tmp_path / "mounted").mkdir()
    with client_of(new_daemon(KEYVM_RUNTIME=runtime)) as client:
        mounts = [{"host_path": str(tmp_path / "mounted"), "guest_path": "/w"}]
        workspace = client.open("cpython", template="minimal", mounts=mounts, egress={"mode": "registries"})
        sh(workspace, "sudo apt-get install libpython3.13-testsuite")
        workspace.set_egress("none")
        env = {"TMPDIR": folder, "SECONDS_EACH": "20" if runtime == "gvisor" else "120"}
        workspace.files.write("/home/user/runner.py", RUNNER.encode())
        done = workspace.commands.run(f"python3 ~/runner.py {MODULES}", cwd=folder, env=env)
    outcomes = json.loads(done.stdout)
    print(runtime, folder, Counter(outcomes.values()), done.stderr, sep="\n")
    failed = [name for name, outcome in outcomes.items() if outcome == "failed"]
    assert [name for name in failed if not re.search(KNOWN[runtime], name)] == []
    assert Counter(outcomes.values())["passed"] > 1200
