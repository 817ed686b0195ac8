"""Random file operations do to a workspace what they do to a plain folder, whatever happens to it meanwhile.

Each seed gives one story. A failure prints its steps, which are shell commands and calls of the files API.
"""

import json
import os
import random
import shlex
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.contract
NAMES = ["a", "b", "c", "d", ".wh.a", "é x"]
EVENTS = ["suspend", "fork", "checkpoint", "burst", "rollback"]
# Times that a step sets are before this one, and so are told from those of the two clocks.
SET_BEFORE_NS = 1_500_000_000 * 10**9
LISTING = """
import hashlib, json, os, stat
found, first_names = {}, {}
for path in sorted(f'{top}/{name}' for top, folders, files in os.walk('.') for name in folders + files):
    status = os.lstat(path)
    entry = found[path] = {'mode': stat.filemode(status.st_mode), 'time': status.st_mtime_ns}
    entry['inode'] = status.st_ino
    if not stat.S_ISDIR(status.st_mode):
        entry |= {'links': status.st_nlink, 'same as': first_names.setdefault(status.st_ino, path)}
        content = os.readlink(path).encode() if os.path.islink(path) else open(path, 'rb').read()
        entry |= {'size': status.st_size, 'end': repr(content[-60:])}
        entry['hash'] = hashlib.md5(content).hexdigest()
print(json.dumps(found))
"""
LIST = f"python3 -c {shlex.quote(LISTING)}"


def without_inodes(listing):
    return {path: entry | {"inode": None} for path, entry in listing.items()}


def comparable(listing):
    """Leave out what two file systems cannot agree on. A write through the API also touches its folder."""

    def time_of(entry):
        return entry["time"] if entry["time"] < SET_BEFORE_NS and entry["mode"][0] != "d" else "the clock's"

    return {path: entry | {"time": time_of(entry)} for path, entry in without_inodes(listing).items()}


class Story:
    def __init__(self, seed, workspace, root, scratch):
        self.random = random.Random(seed)
        self.workspace = workspace
        self.root = root
        self.scratch = scratch
        self.folder = scratch / "plain"
        self.folder.mkdir()
        self.checkpoints = []
        self.forked_from = []
        self.steps = 0
        workspace.sh(f"mkdir {root}")
        self.checkpoint()

    def say(self, step):
        self.steps += 1
        print(f"{self.steps}: {step}")

    def old_path(self):
        """Mostly a file that is there, and seldom any path at all."""
        paths = sorted(self.folder.rglob("*"))
        files = [path for path in paths if not path.is_dir()]
        choices = self.random.choices([files, paths, []], [7, 2, 1])[0]
        return str(self.random.choice(choices).relative_to(self.folder)) if choices else self.new_path()

    def new_path(self):
        folders = [path for path in sorted(self.folder.rglob("*")) if path.is_dir() and not path.is_symlink()]
        folder = self.random.choice([self.folder, self.folder, *folders])
        return str((folder / self.random.choice(NAMES)).relative_to(self.folder))

    def text(self):
        return f"<{self.steps}>" * self.random.choice([1, 1, 1, 3, 2000])

    def draw_command(self):
        old, other, new = map(shlex.quote, (self.old_path(), self.old_path(), self.new_path()))
        size = self.random.choice([0, 3, 100, 5000, 200_000])
        time = f"@{self.random.randrange(10**9)}.{self.random.randrange(10**9):09}"
        write = f"yes '<{self.steps}>' | head -c {self.random.choice([5, 5, 20, 9000])}"
        weighted = {
            f"{write} >{new}": 4,
            f"{write} >{old}": 1,
            f"{write} >>{old}": 5,
            f"{write} | dd of={old} seek={size} oflag=seek_bytes conv=notrunc": 2,
            f"(exec 3>>{old} 4>>{other}; for n in 1 2 3; do echo 3$n >&3; echo 4$n >&4; done)": 2,
            f"ln -T {old} {new}": 6,
            f"ln -sT {shlex.quote(self.random.choice(NAMES))} {new}": 1,
            f"mv -fT {old} {new}": 3,
            f"truncate -s {size} {old}": 2,
            f"chmod {self.random.choice(['700', '755', '710', '777'])} {old}": 2,
            f"touch -hd {time} {old}": 3,
            f"mkdir {new}": 2,
            f"rm -r {old}": 1,
        }
        return self.random.choices(list(weighted), list(weighted.values()))[0]

    def on_the_folder(self, script, folder=None):
        argv = ["bash", "-c", f"umask 022; {script}"]
        return subprocess.run(argv, cwd=folder or self.folder, capture_output=True, text=True).stdout

    def commands(self, count, ending="", **fields):
        """Run them on the folder and then in the workspace. Return what `ending` prints there."""
        scripts, outcomes = [], []
        for _ in range(count):
            self.say(command := self.draw_command())
            scripts.append(f"if {command}; then echo {self.steps}:done; else echo {self.steps}:failed; fi")
            outcomes.append(self.on_the_folder(scripts[-1]).strip())
        script = "\n".join(["umask 022", *scripts, ending])
        lines = self.workspace.sh(script, cwd=self.root, max_output_bytes=1 << 20, **fields).splitlines()
        assert lines[:count] == outcomes
        return "".join(lines[count:])

    def call(self):
        """One call of the files API, with what it should do to the folder."""
        kind = self.random.choice(["write", "append", "append", "edit", "read", "read", "delete"])
        name = self.new_path() if kind == "write" and self.random.random() < 0.5 else self.old_path()
        content = self.text().encode()
        mode = self.random.choice([None, None, "600", "755"])
        self.say(f"API: {kind} {name!r}, with {len(content)} bytes and the mode {mode}")
        query = {"path": f"{self.root}/{name}"}
        local = self.folder / name
        if kind in ("write", "append"):
            query |= {"append": kind == "append"} | ({"mode": mode} if mode else {})
            response = self.workspace.request("PUT", "/files", params=query, content=content)
            succeeded = _write(local, content, kind == "append", mode)
        elif kind == "edit":
            edits = [{"old_text": "<", "new_text": "((", "replace_all": True}]
            response = self.workspace.request("POST", "/files/patch", json=query | {"edits": edits})
            before = local.read_bytes() if local.is_file() else b""
            succeeded = b"<" in before and b"\0" not in before and _write(local, before.replace(b"<", b"(("))
        elif kind == "read":
            response = self.workspace.request("GET", "/files", params=query)
            succeeded = local.is_file()
            assert not succeeded or response.content == local.read_bytes()
        else:
            response = self.workspace.request("DELETE", "/files", params=query | {"recursive": True})
            succeeded = self.on_the_folder(f"rm -r {shlex.quote(name)} && echo done") != ""
        assert (response.is_success, response.status_code < 500) == (succeeded, True), response.text

    def listing(self, workspace=None):
        return json.loads((workspace or self.workspace).sh(LIST, cwd=self.root, max_output_bytes=1 << 20))

    def compare(self, workspace=None, folder=None):
        listing = self.listing(workspace)
        assert comparable(listing) == comparable(json.loads(self.on_the_folder(LIST, folder)))
        return listing

    def copy_of_folder(self):
        copy = self.scratch / str(self.steps)
        subprocess.run(["cp", "-a", self.folder, copy], check=True)
        return copy

    def suspend(self):
        before = self.compare()
        self.workspace.suspend()
        assert self.workspace.resume()["memory_restored"]
        assert self.listing() == before

    def fork(self):
        """The story goes on in the copy, and must leave the source alone."""
        before = self.compare()
        self.forked_from.append((self.workspace, self.copy_of_folder()))
        self.workspace = self.workspace.fork()
        assert without_inodes(self.listing()) == without_inodes(before)
        self.forked_from[-1][0].suspend()
        self.checkpoints = []
        self.say("checkpoint")
        self.checkpoint()

    def checkpoint(self):
        before = self.compare()
        self.workspace.result("/snapshot", label=f"step-{self.steps}")
        self.checkpoints.append((f"step-{self.steps}", self.copy_of_folder(), before))

    def rollback(self):
        label, copy, before = self.random.choice(self.checkpoints[-2:])
        self.say(f"to {label}")
        self.compare()
        self.workspace.result("/rollback", checkpoint=label)
        shutil.rmtree(self.folder)
        subprocess.run(["cp", "-a", copy, self.folder], check=True)
        assert without_inodes(self.listing()) == without_inodes(before)

    def burst(self):
        """Nothing looks at the files first, so the copy has to get what the kernel has only cached."""
        left = json.loads(self.commands(15, LIST, burst="always", burst_memory_mib=1024))
        assert without_inodes(self.compare()) == without_inodes(left)

    def work(self, rounds):
        for _ in range(rounds):
            self.commands(self.random.randint(1, 8))
            for _ in range(self.random.randint(0, 4)):
                self.call()

    def tell(self, events, rounds):
        self.work(2 * rounds)
        for event in events:
            self.say(event)
            getattr(self, event)()
            self.work(rounds)
        self.compare()
        for workspace, folder in self.forked_from:
            workspace.resume()
            self.compare(workspace, folder)
            workspace.suspend()


def _write(path, content, append=False, mode=None):
    try:
        is_new = not path.exists()
        with path.open("ab" if append else "wb") as file:
            file.write(content)
    except OSError:
        return False
    if mode or is_new:
        os.chmod(path, int(mode or "644", 8))
    return True


@pytest.mark.slow_when_emulated
def test_a_short_story(daemon, needs, tmp_path):
    needs("layers")
    Story(0, daemon.open(), "/home/user/story", tmp_path).tell(EVENTS, rounds=3)


@pytest.mark.heavy
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("root", ["/home/user/story", "/tmp/story"], ids=["home", "tmp"])
@pytest.mark.parametrize("kind", ["gvisor", "emulated"])
@pytest.mark.parametrize("seed", range(1, 3))
def test_a_long_story(request, tmp_path, kind, root, seed):
    daemon = request.getfixturevalue(kind)
    request.addfinalizer(daemon.delete_workspaces)
    story = Story(f"{seed} {root}", daemon.open(), root, tmp_path)
    events = [*EVENTS, *EVENTS, "suspend", "burst"]
    story.random.shuffle(events)
    story.tell(events, rounds=6)
