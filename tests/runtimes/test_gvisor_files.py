"""Files on gVisor behave as on Linux: hard links, /tmp, and what a save must keep."""

import os
import shutil
import subprocess

import pytest
from harness import Counter, kill_and_wait

# It holds files in every way that a process can, and reports on them each time that it is asked.
HOLDER = r"""
import fcntl, mmap, os, socket, sys
os.chdir(sys.argv[1])
def made(name, content, flags=os.O_RDWR):
    with open(name, "wb") as file:
        file.write(content)
    return os.open(name, flags)
log = made("server.log", b"start\n", os.O_RDWR | os.O_APPEND)
fcntl.flock(log, fcntl.LOCK_EX)
replaced = made("config", b"old", os.O_RDONLY)
made("config.new", b"new"); os.rename("config.new", "config")
newer = os.open("config", os.O_RDONLY)
shared = mmap.mmap(descriptor := made("shared", b"s" * 8192), 0); os.close(descriptor)
private = mmap.mmap(descriptor := made("private", b"p" * 8192), 0, mmap.MAP_PRIVATE); private[0] = ord("P")
sparse = made("sparse", b""); os.pwrite(sparse, b"end", 1 << 36)
one = made("one", b""); os.link("one", "two"); two = os.open("two", os.O_RDONLY)
sender, receiver = socket.socketpair()
socket.send_fds(sender, [b"."], [descriptor := made("sent", b"in flight")]); os.close(descriptor)
os.mkfifo("pipe"); pipe = os.open("pipe", os.O_RDWR); os.write(pipe, b"123456789")
os.symlink("target", "link"); link = os.open("link", os.O_PATH | os.O_NOFOLLOW)
os.makedirs("a/b/c"); deep = made("a/b/c/deep", b"deep"); folder = os.open("a/b", os.O_RDONLY)
for name in "server.log shared private sparse one two sent pipe link a/b/c/deep".split():
    os.unlink(name)
os.removedirs("a/b/c")
os.mkdir("gone"); os.chdir("gone"); os.rmdir("../gone")
child_asks, child_answers = os.pipe(), os.pipe()
if not os.fork():
    while os.read(child_asks[0], 1):
        os.write(log, b"child\n"); shared[1] += 1; os.write(child_answers[1], b".")
print("ready", flush=True); os.close(1)
for turn in range(1, 9):
    open("/tmp/question").read()
    os.write(child_asks[1], b"."); os.read(child_answers[0], 1)
    os.write(one, b"x")
    _, (sent,), _, _ = socket.recv_fds(receiver, 1, 1); socket.send_fds(sender, [b"."], [sent])
    try:
        fcntl.flock(os.open(f"/proc/self/fd/{log}", os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        locked = True
    else:
        locked = False
    facts = [
        os.pread(log, 99, 0) == b"start\n" + b"child\n" * turn, os.lseek(log, 0, os.SEEK_CUR) == 6 + 6 * turn,
        locked, os.pread(replaced, 9, 0) == b"old", os.pread(newer, 9, 0) == b"new",
        shared[1] == ord("s") + turn, private[0:8192:4096] == b"Pp", os.pread(sparse, 9, 1 << 36) == b"end",
        os.pread(two, 99, 0) == b"x" * turn, os.pread(sent, 99, 0) == b"in flight",
        os.read(pipe, 1) == b"%d" % turn, os.pread(deep, 9, 0) == b"deep",
        os.fstat(folder).st_mode >> 12 == 4, os.fstat(link).st_mode >> 12 == 10, "config" in os.listdir(".."),
        os.path.normpath(os.readlink(f"/proc/self/fd/{log}")) == sys.argv[1] + "/server.log (deleted)",
    ]
    os.close(sent)
    with open("/tmp/facts", "w") as answer:
        print(turn, [number for number, fact in enumerate(facts) if not fact], file=answer)
"""


@pytest.fixture
def daemon(gvisor):
    yield gvisor
    gvisor.delete_workspaces()


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def mounted(daemon, project):
    return daemon.open(idle_policy="never", mounts=[{"host_path": str(project), "guest_path": "/w"}])


def suspend_and_resume(workspace, meanwhile=lambda: None):
    assert not workspace.suspend().get("cold_boot_reason")
    meanwhile()
    assert not workspace.resume().get("cold_boot_reason")


def test_the_names_of_a_file_share_its_content_size_and_mode(mounted):
    script = """echo 0 >a; ln a b
        for i in $(seq 50); do echo a$i >>a; echo b$i >>b; done; wc -l <a
        for name in a b; do python3 -c "
import os
file = os.open('$name', os.O_WRONLY | os.O_APPEND)
for _ in range(3000): os.write(file, b'$name\\n')" & done; wait; wc -l <b
        exec 3<a; truncate -s 2 b; chmod 600 b; stat -c '%s %a %h' - <&3
        python3 -c "
import mmap, os
first = os.open('a', os.O_RDWR); os.pwrite(first, b'1', 0); mmap.mmap(os.open('b', os.O_RDWR), 0)[1] = 50
print(os.read(first, 9))"
        rm b; stat -c %h a"""
    for folder in ("/home/user", "/tmp", "/w"):
        assert mounted.sh(script, cwd=folder).splitlines() == ["101", "6101", "2 600 2", "b'12'", "1"], folder
    mounted.sh("echo first >a; ln a b; cat a b")
    mounted.write("/home/user/b", b"second\n", append=True)
    mounted.write("/home/user/a", b"third\n", append=True)
    assert mounted.read("/home/user/b") == b"first\nsecond\nthird\n"


def test_hard_links_of_the_base_stay_one_file_when_it_changes(daemon):
    workspace = daemon.open(idle_policy="never")
    folder_time = workspace.sh("stat -c %y /usr/bin")
    workspace.sh("cd /usr/bin; echo '# more' >>perlbug; chmod 750 perl", user="root")
    for one in (workspace, workspace.fork()):
        assert one.sh("cd /usr/bin; tail -n1 perlthanks; stat -c '%a %h' perl5.*[0-9]") == "# more\n750 2"
        assert one.sh("stat -c %y /usr/bin") == folder_time


def test_a_refused_change_fails_and_a_rename_can_decline_to_replace(daemon):
    workspace = daemon.open(idle_policy="never")
    assert "Invalid argument" in workspace.run("touch a b; chown 100000 a", user="root", cwd="/tmp").stderr
    program = "import ctypes; rename = ctypes.CDLL(None).renameat2"
    program += "; print(rename(-100, b'a', -100, b'b', 1), rename(-100, b'a', -100, b'c', 1))"
    assert workspace.sh(f'touch a b; python3 -c "{program}"') == "-1 0"


def test_the_host_can_run_a_new_script_of_a_mount_but_cannot_enter_the_disk(mounted, project):
    mounted.sh("printf '#!/bin/sh\\necho hi\\n' >/w/script; chmod +x /w/script; touch ~/own")
    assert subprocess.check_output([project / "script"]) == b"hi\n"
    for workspace in (mounted, mounted.fork()):
        with pytest.raises(PermissionError):
            (workspace.folder / "disk/upper/home/user/own").stat()


def test_tmp_is_as_durable_and_as_large_as_the_disk(daemon):
    workspace = daemon.open(idle_policy="never", caps={"memory_mib": 256})
    workspace.write("/tmp/note", b"answered")
    changes = workspace.json("GET", "/changes", params={"path_prefix": "/tmp/"})["data"]
    assert "/tmp/note" in [change["path"] for change in changes]
    assert workspace.sh("fallocate -l 400M /tmp/large; stat -c %a /tmp") == "1777"
    kill_and_wait(*workspace.pids)
    workspace.wait_for(observed_state="suspended")
    assert workspace.resume()["cold_boot_reason"] == "host_lost"
    assert workspace.sh("cat /tmp/note; stat -c ' %s' /tmp/large") == f"answered {400 << 20}"


def test_a_suspend_keeps_times_and_inode_numbers(mounted, project):
    script = """git init -q; seq 40 | split -l1; mkdir sub; ln xaa sub/link; git add .
        git -c user.name=a -c user.email=a@b commit -qm all"""
    listing = "find ~ /w /etc/passwd /usr/bin/env -printf '%i %T@ %C@ %p\n' | sort -k4"
    mounted.sh(script + "; cd /w; seq 40 | split -l1")
    before = mounted.sh(listing)
    for _ in range(2):
        suspend_and_resume(mounted)
        assert mounted.sh(listing) == before
    mounted.sh("git diff-index --quiet HEAD")
    # git keeps the low half of the number, so the host's git and the guest's agree about a mounted file.
    assert int(mounted.sh("stat -c %i /w/xaa")) % 2**32 == (project / "xaa").stat().st_ino % 2**32


def test_an_open_file_keeps_its_number_in_a_fork_and_no_new_file_gets_it(daemon):
    workspace = daemon.open(idle_policy="never")
    number = workspace.sh("sleep 999 >log 2>&1 & stat -c %i log")
    copy = workspace.fork()
    assert copy.sh("ln log other; stat -c %i log other").split() == [number] * 2
    assert int(copy.sh("touch new; stat -c %i new")) >> 32 != int(number) >> 32


@pytest.mark.parametrize("folder", ["/home/user", "/w"])
def test_processes_that_hold_deleted_files_are_saved(mounted, folder):
    mounted.write("/tmp/holder.py", HOLDER.encode())
    start = f"mkfifo /tmp/question /tmp/facts; (python3 /tmp/holder.py {folder} 2>/tmp/errors &) | head -n1"
    assert mounted.sh(start) == "ready", mounted.read("/tmp/errors")

    def ask(workspace):
        result = workspace.run("echo >/tmp/question; cat /tmp/facts", timeout_ms=20_000)
        return result.stdout.strip() or workspace.read("/tmp/errors").decode()

    assert ask(mounted) == "1 []"
    copy = mounted.fork()
    for turn in (2, 3):
        suspend_and_resume(mounted)
        assert ask(mounted) == f"{turn} []"
    assert ask(copy) == "2 []"
    assert mounted.sh(f"ls {folder}") == "config"
    assert mounted.sh("mkdir /tmp/root; mount --bind / /tmp/root; ls /tmp/root/dev", user="root") == ""


@pytest.mark.heavy
def test_a_deleted_program_and_a_replaced_library_run_on_after_hibernating(daemon):
    workspace = daemon.open()
    counter = Counter(workspace)
    workspace.sh("cp /usr/bin/sleep mine; ./mine 999 >/dev/null 2>&1 & sleep .2; rm mine")
    workspace.sh("echo a >log; ln log kept; (sleep 998 >>log 2>&1 &) ; sleep .2; rm log")
    replace = "for path in /usr/lib/*-gnu/libm.so.6 /usr/bin/python3.13; do cp $path new; mv new $path; done"
    workspace.sh(replace, user="root", cwd="/tmp")
    for turn in (1, 2):
        workspace.wait_for(residency="hibernated")
        assert counter.next() == turn
    program = workspace.sh("cd /proc/$(pgrep mine); cmp exe /usr/bin/sleep && readlink exe", user="root")
    assert program == "/home/user/mine (deleted)"
    workspace.sh("echo b >>/proc/$(pgrep -xf 'sleep 998')/fd/1", user="root")
    assert workspace.sh("cat kept") == "a\nb"


def test_processes_outlive_what_the_host_does_to_their_files_in_a_mount(mounted, project):
    for name in ("deleted", "replaced", "appended", "moved", "early", "sub/deep"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(name)
    (project / "watched").touch()
    shutil.copy("/usr/bin/env", project / "other")
    watch = "import ctypes, time; libc = ctypes.CDLL(None)"
    watch += "; libc.inotify_add_watch(libc.inotify_init(), b'/w/watched', 2); time.sleep(999)"
    pid = mounted.sh(
        f"""cd /w; cp /usr/bin/sleep tool; python3 -c "{watch}" >/dev/null 2>&1 &
        exec 3<deleted 4<replaced 5<appended 6<moved 7<early 8<sub/deep; cd sub
        ../tool 999 >/dev/null 2>&1 & sleep .5; echo $!"""
    )
    (project / "early").unlink()
    (project / "moved").rename(project / "elsewhere")

    def change():
        for name in ("deleted", "watched", "replaced", "tool"):
            (project / name).unlink()
        (project / "replaced").write_text("new")
        (project / "other").rename(project / "tool")
        shutil.rmtree(project / "sub")
        with (project / "appended").open("a") as file:
            file.write("+")

    for meanwhile in (change, lambda: None, (project / "elsewhere").unlink):
        suspend_and_resume(mounted, meanwhile)
        contents = mounted.sh(f"cd /proc/{pid}; cmp exe /usr/bin/sleep && paste fd/[3-8]", user="root")
        assert contents.split() == ["deleted", "replaced", "appended+", "moved", "early", "sub/deep"]
        assert mounted.sh("pgrep -c python3; cat /w/replaced") == "1\nnew"
    assert sorted(os.listdir(project)) == ["appended", "replaced", "tool"]


@pytest.mark.heavy
def test_a_file_in_a_mount_that_is_too_large_to_copy_keeps_it_frozen(daemon, project):
    with (project / "large").open("wb") as file:
        file.truncate(1 << 30)
    workspace, witness = daemon.open(mounts=[{"host_path": str(project), "guest_path": "/w"}]), daemon.open()
    workspace.sh("echo a >note; sleep 999 </w/large >/dev/null 2>&1 &")
    witness.sh("true")
    witness.wait_for(residency="hibernated")
    assert workspace.view()["residency"] == "frozen"
    workspace.suspend()
    (project / "large").unlink()
    assert workspace.resume()["cold_boot_reason"] == "open_files_gone"
    assert workspace.sh("cat note") == "a"
