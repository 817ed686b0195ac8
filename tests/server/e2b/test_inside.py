"""Commands and files, through E2B's own SDK."""

import asyncio
import io
import os

import e2b
import httpx
import pytest
from client.support import eventually
from e2b import AsyncSandbox, FileType, PtySize

pytestmark = pytest.mark.single_host


def test_a_command_has_its_user_folder_variables_and_status(create):
    sandbox = create(envs={"A": "1", "B": "2"})
    done = sandbox.commands.run("whoami; pwd; echo $A$B; cat", user="root", cwd="~", envs={"B": "3"})
    assert done.stdout == "root\n/root\n13\n"
    assert len(sandbox.commands.run("head -c 12M /dev/zero").stdout) == 12 << 20
    with pytest.raises(e2b.CommandExitException) as failed:
        sandbox.commands.run("setsid sh -c 'echo bad >&2; exit 3'")
    assert (failed.value.exit_code, failed.value.stderr) == (3, "bad\n")
    with pytest.raises(e2b.InvalidArgumentException, match="cwd /nowhere does not exist"):
        sandbox.commands.run("true", cwd="/nowhere")
    with pytest.raises(e2b.AuthenticationException):
        sandbox.commands.run("true", user="nobody-here")
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 600", timeout=0.5)
    eventually(lambda: not sandbox.commands.list())


def test_a_background_command_takes_input_and_is_found_again(sandbox):
    started = sandbox.commands.run("wc -c", background=True, stdin=True)
    started.disconnect()
    assert [(one.pid, one.args[-1]) for one in sandbox.commands.list()] == [(started.pid, "wc -c")]
    again = sandbox.commands.connect(started.pid)
    again.send_stdin(b"x" * (2 << 20))
    sandbox.commands.stream_input(started.pid, [b"a", b"bc"])
    again.close_stdin()
    assert again.wait().stdout == f"{(2 << 20) + 3}\n"

    sleeper = sandbox.commands.run("sleep 600", background=True)
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException) as killed:
        sleeper.wait()
    assert (killed.value.exit_code, sleeper.kill()) == (-1, False)
    with pytest.raises(e2b.NotFoundException):
        sandbox.commands.connect(sleeper.pid)


def test_a_terminal_is_resized_typed_in_and_killed(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=10, cols=40))
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=90))
    terminal.disconnect()
    again = sandbox.pty.connect(terminal.pid)
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    shown = []
    assert again.wait(on_pty=shown.append).exit_code == 0
    assert b"30 90" in b"".join(shown)
    assert sandbox.pty.kill(sandbox.pty.create(PtySize(rows=10, cols=40)).pid)


def test_files_are_written_listed_moved_and_removed(sandbox):
    files = sandbox.files
    large = os.urandom(3 << 20)
    written = files.write_files([{"path": 'a/"é"; b', "data": "text"}, {"path": "a/b/large", "data": large}])
    assert [one.path for one in written] == ['/home/user/a/"é"; b', "/home/user/a/b/large"]
    files.write("a/zipped", io.BytesIO(large), gzip=True)
    files.write("empty", "", user="root")
    assert files.read("a/b/large", "bytes") == files.read("a/zipped", "bytes") == large
    assert (files.get_info("/root/empty").owner, files.read("empty", user="root")) == ("root", "")
    sandbox.commands.run("ln -s b a/link")
    assert [(one.name, one.type) for one in files.list("a", depth=2)] == [
        ('"é"; b', FileType.FILE),
        ("b", FileType.DIR),
        ("large", FileType.FILE),
        ("link", FileType.SYMLINK),
        ("zipped", FileType.FILE),
    ]
    moved = files.rename("a/zipped", "new/place")
    assert (moved.path, moved.size, moved.permissions) == ("/home/user/new/place", 3 << 20, "-rw-r--r--")
    assert (files.make_dir("x/y"), files.make_dir("x/y")) == (True, False)
    files.remove("a")
    files.remove("a")
    assert (files.exists("a"), files.exists("x")) == (False, True)
    for missing in (lambda: files.read("a"), lambda: files.list("a"), lambda: files.rename("a", "b")):
        with pytest.raises(e2b.FileNotFoundException):
            missing()
    for wrong in (lambda: files.read("x"), lambda: files.make_dir("new/place"), lambda: files.write("x", "")):
        with pytest.raises(e2b.InvalidArgumentException):
            wrong()


def test_a_large_write_resumes_a_suspended_workspace_and_arrives_whole(sandbox, client):
    client.get(f"e2b/{sandbox.sandbox_id}").suspend()
    sandbox.files.write("large", large := os.urandom(5 << 20))
    assert sandbox.files.read("large", "bytes") == large


def test_a_signed_url_opens_one_path_in_one_way(create, sandbox):
    create()
    with httpx.Client(trust_env=False) as browser:
        upload = sandbox.upload_url("page.html")
        assert browser.post(upload, files={"file": ("any", b"<script>")}).status_code == 200
        download = browser.get(url := sandbox.download_url("page.html", use_signature_expiration=60))
        assert (download.content, download.headers["content-type"]) == (
            b"<script>",
            "application/octet-stream",
        )
        assert "sandbox" in download.headers["content-security-policy"]
        expired = sandbox.download_url("page.html", use_signature_expiration=-5)
        for wrong in (upload, expired, url.replace("page", "other"), url + "&username=root"):
            assert browser.get(wrong).status_code == 401
        assert browser.post(url, content=b"").status_code == 401


def test_a_folder_is_watched_by_asking_and_as_a_stream(sandbox):
    sandbox.files.make_dir("watched")
    watch = sandbox.files.watch_dir("watched", recursive=True)
    sandbox.files.write("watched/a", "1")
    seen = []
    eventually(lambda: seen.extend(watch.get_new_events()) or len(seen) >= 2)
    assert [(one.name, one.type.value) for one in seen] == [("a", "create"), ("a", "write")]
    assert watch.get_new_events() == []
    watch.stop()

    async def stream():
        same = await AsyncSandbox.connect(sandbox.sandbox_id)
        events = asyncio.Queue()
        handle = await same.files.watch_dir("watched", events.put_nowait)
        await same.commands.run("rm watched/a")
        event = await events.get()
        await handle.stop()
        return event.name, event.type.value

    assert asyncio.run(stream()) == ("a", "remove")
