"""What programs expect of any Linux, and gVisor lacks by itself."""

import pytest

pytestmark = pytest.mark.contract

TERMINALS = """
import errno, getpass, os, pty, subprocess
try:
    open("/dev/tty")
except OSError as error:
    print(errno.errorcode[error.errno])
# The terminal's number has one digit, and then two.
for others in (0, 10):
    held = [os.openpty() for _ in range(others)]
    pid, master = pty.fork()
    if not pid:
        subprocess.run("echo hi >/dev/tty", shell=True, stdout=subprocess.DEVNULL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.write(1, f"got {getpass.getpass()[::-1]}.".encode())
        os._exit(0)
    seen = b""
    while not seen.endswith(b"Password: "):
        seen += os.read(master, 100)
    os.write(master, b"secret\\n")
    while not seen.endswith(b"."):
        seen += os.read(master, 100)
    print(*seen.decode().split())
"""
PEER = """
import os, socket, struct
server = socket.socket(socket.AF_UNIX)
server.bind("\\0peer")
server.listen()
if not (pid := os.fork()):
    os.setgid(4321)
    os.setuid(1234)
    socket.socket(socket.AF_UNIX).connect("\\0peer")
    os._exit(0)
for one, expected in ((server.accept()[0], pid), (socket.socketpair()[0], os.getpid())):
    peer, uid, gid = struct.unpack("3i", one.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    print(peer == expected, uid, gid)
"""


def python(ws, program, sudo=""):
    return ws.sh(f"{sudo} timeout 60 python3 - <<'END'\n{program}\nEND").splitlines()


def test_the_controlling_terminal_opens_and_takes_a_password(ws):
    assert python(ws, TERMINALS) == ["ENXIO", *["hi Password: got terces."] * 2]


def test_a_server_learns_who_has_connected(ws):
    assert python(ws, PEER, "sudo") == ["True 1234 4321", "True 0 0"]


def test_all_descriptors_from_one_on_can_be_closed(ws):
    program = """
import ctypes, os
os.dup2(1, 99)
print(ctypes.CDLL(None).close_range(3, ctypes.c_uint(-1), 0), os.path.exists("/proc/self/fd/99"))
"""
    assert python(ws, program) == ["0 False"]


def test_a_stopped_process_is_hung_up_only_when_its_group_becomes_an_orphan(ws):
    program = """
import os, signal
def stopped_child():
    if not (pid := os.fork()):
        signal.signal(signal.SIGHUP, lambda *_: os.write(1, b"hung up\\n") and os._exit(0))
        os.kill(os.getpid(), signal.SIGSTOP)
        signal.pause()
    os.waitpid(pid, os.WUNTRACED)
    return pid
os.setsid()
pid = stopped_child()
os.system("true")
os.write(1, b"spared\\n")
os.kill(pid, signal.SIGKILL)
reader, writer = os.pipe()
if not (leader := os.fork()):
    os.setpgid(0, 0)
    stopped_child()
    os._exit(0)
os.close(writer)
os.waitpid(leader, 0)
os.read(reader, 1)
"""
    assert python(ws, program) == ["spared", "hung up"]


def test_processes_that_come_and_go_are_unharmed_by_pauses(ws):
    churn = "until [ -e end ]; do (/bin/true; /bin/true) & (/bin/true) || exit; wait $! || exit; done"
    session = ws.start(f"({churn}) & ({churn}) && wait $!")
    for _ in range(8):
        ws.suspend()
        ws.resume()
    ws.sh("touch end")
    assert ws.read_output(session, wait_ms=30_000)["session"]["exit_code"] == 0


def test_extended_attributes_work_or_the_result_says_why_not(ws, client, runtime):
    run = client.get(ws.key).commands.run
    done = run("""touch file; python3 -c 'import os; os.setxattr("file", "user.a", b"b")'""")
    if runtime == "gvisor":
        assert "cannot set a file's extended attributes" in " ".join(done.notices)
    else:
        assert (done.exit_code, done.notices) == (0, [])
    assert run("echo this option is not supported; false").notices == []
