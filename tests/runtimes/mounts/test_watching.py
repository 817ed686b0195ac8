"""Programs in a guest that watch a mount hear of the host's changes, and the files stay as they are."""

import os
import shutil

import pytest

pytestmark = pytest.mark.contract

# It watches each path that it reads, and prints each event with what the file holds at that moment.
WATCHER = r"""
import ctypes, os, select, struct, sys
libc = ctypes.CDLL(None)
queue = libc.inotify_init()
names = {0x2: "modify", 0x100: "create", 0x200: "delete", 0x400: "gone"}
paths = {}
while True:
    if 0 in select.select([0, queue], [], [])[0]:
        for path in os.read(0, 4096).split():
            paths[libc.inotify_add_watch(queue, path, sum(names))] = path.decode()
            print("watching", path.decode(), flush=True)
        continue
    data = os.read(queue, 65536)
    while data:
        number, mask, _, size = struct.unpack_from("iIII", data)
        path = os.path.join(paths[number], data[16 : 16 + size].rstrip(b"\0").decode()).rstrip("/")
        data = data[16 + size :]
        if name := names.get(mask & 0xFFF):
            held = open(path).read() if name == "modify" and os.path.isfile(path) else ""
            print(name, path + "/" * (name == "create" and mask >> 30), held, flush=True)
"""


class Watcher:
    def __init__(self, workspace):
        self._commands = workspace.commands
        self._id = self._commands.start(["python3", "-c", WATCHER], stdin_open=True).session_id
        self._sent = 0
        self.lines = []

    def watch(self, *paths):
        self._sent = self._commands.write_stdin(self._id, " ".join(paths).encode(), offset=self._sent)
        self.expect(*(f"watching {path}" for path in paths))

    def expect(self, *wanted):
        """Waits for the lines, and returns all that have come since the last time."""
        start = len(self.lines)
        for _ in range(600):
            reply = self._commands.read(self._id, stdout_offset=0, wait=0.1, max_bytes=1 << 20)
            self.lines = [line.strip() for line in reply.stdout.data.decode().split("\n")[:-1]]
            if {*wanted} <= {*self.lines[start:]} or not reply.session.active:
                break
        assert {*wanted} <= {*self.lines[start:]}, (self.lines[start:], reply.stderr.data)
        return self.lines[start:]


def state(folder):
    return {
        path: (path.lstat().st_mtime_ns, path.lstat().st_ctime_ns) for path in (folder, *folder.rglob("*"))
    }


def test_each_kind_of_change_is_heard_once_and_nothing_is_touched(client, key, tmp_path, needs):
    needs("guarded_mounts")
    project, data = tmp_path / "project", tmp_path / "data"
    for folder in (project / "src", data, tmp_path / "outside"):
        folder.mkdir(parents=True)
    (project / "link").symlink_to(tmp_path / "outside")
    (project / "src/a").write_text("old")
    mounts = [
        {"host_path": str(project), "guest_path": "/w", "hide": ["secret"]},
        {"host_path": str(data), "guest_path": "/data", "read_only": True},
    ]
    workspace = client.open(key, template="minimal", mounts=mounts)
    watcher = Watcher(workspace)
    watcher.watch("/w", "/w/src", "/w/src/a", "/data")

    (project / "src/a").write_text("edited")
    watcher.expect("modify /w/src/a edited")
    # Editors and agents write a new file, and rename it over the old one.
    (tmp_path / "draft").write_text("replaced")
    (tmp_path / "draft").rename(project / "src/a")
    watcher.expect("gone /w/src/a", "modify /w/src/a replaced")

    for path in (project / "secret", tmp_path / "outside/name", data / "rows", project / ".envrc"):
        path.write_text("new")
    (project / os.fsdecode(b"\xff")).mkdir()
    (project / "new/deep").mkdir(parents=True)
    before = state(tmp_path)
    heard = watcher.expect("create /data/rows", "modify /w/.envrc new", "create /w/new/")
    assert not [line for line in heard if "secret" in line or "link" in line]
    watcher.watch("/w/new/deep")
    assert state(tmp_path) == before
    (project / "new/deep/b").write_text("deep")
    watcher.expect("create /w/new/deep/b", "modify /w/new/deep/b deep")
    shutil.rmtree(project / "new")
    (data / "rows").unlink()
    watcher.expect("delete /w/new", "delete /data/rows")

    # The host sees the guest's own write too, but must not report it back.
    workspace.commands.run("printf own >>/w/src/own")
    watcher.expect("modify /w/src/own own")
    for text in ("first", "second"):
        (project / "src/mark").write_text(text)
        assert not [line for line in watcher.expect(f"modify /w/src/mark {text}") if "own" in line]

    workspace.suspend()
    (project / "src/a").write_text("asleep")
    before = state(tmp_path)
    watcher.expect("modify /w/src/a asleep")
    assert state(tmp_path) == before
