import pytest
from client.support import client_of, eventually, refused, sh

WRITER = """mkfifo /tmp/in
    (cd /data; exec 3>>log; while read line </tmp/in; do echo $line >&3; done) >/dev/null 2>&1 &"""


@pytest.fixture
def volume(client, needs, name):
    needs("volumes")
    yield client.volumes.open(name).name
    if name in [one.name for one in client.volumes.list()]:
        client.volumes.delete(name, force=True)


@pytest.mark.contract
def test_workspaces_share_one_live_and_keep_open_files_through_suspend_and_fork(client, key, volume):
    writer = client.open(key, template="minimal", volumes={"/data": volume})
    reader = client.open(f"{key}/ro", template="minimal", volumes={"/in": {"name": volume, "mode": "ro"}})
    sh(writer, WRITER)
    writer.suspend()
    sh(writer, "echo one >/tmp/in; until grep -q one /data/log; do sleep .05; done")
    copy = writer.fork(f"{key}/copy")
    sh(copy, "echo two >/tmp/in; until grep -q two /data/log; do sleep .05; done")
    assert sh(reader, "cat /in/log") == "one\ntwo"
    assert reader.commands.run("mount -o remount,rw /in; echo x >>/in/log", user="root").exit_code == 1
    with refused("read_only_path"):
        reader.files.write("/in/new", "x")
    with refused("volume_busy"):
        writer.detach(volume)
    with refused("volume_in_use"):
        client.volumes.delete(volume)


def test_the_sdk_attaches_detaches_and_deletes(sdk, key, volume):
    first, second = (sdk.volumes.open(one)["volume"] for one in (volume, f"{volume}-2"))
    workspace = sdk.open(key, "minimal")
    pid = workspace.exec("echo kept >file; sleep 999 >/dev/null 2>&1 & echo $!").stdout.strip()
    with pytest.raises(Exception, match="needs a boot"):
        sdk.volumes.attach(workspace.id, first["id"], "/a")
    workspace.exec(f"kill {pid}; while kill -0 {pid}; do :; done")
    attached = sdk.volumes.attach(workspace.id, first["id"], "/a")
    assert attached["operation"]["result"]["cold_boot_reason"] == "volume_attached"

    pid = workspace.exec("cp file /a; sleep 999 >/dev/null 2>&1 & echo $!").stdout.strip()
    sdk.open(key, volumes={"/a": volume, "/b": second["name"]})
    assert workspace.exec(f"kill -0 {pid} && cp /a/file /b && cat /b/file").stdout == "kept\n"
    assert sdk.volumes.get(second["id"])["usage"]["used_bytes"] > 4096
    assert sdk.volumes.detach(workspace.id, first["id"])["attachment"]["state"] == "detached"
    assert workspace.exec(f"kill -0 {pid} && ls /a /b/file").stdout.split() == ["/b/file", "/a:"]
    assert [one["workspace_id"] for one in sdk.volumes.attachments(second["id"]).data] == [workspace.id]

    like = sdk.open(f"{key}/like", like=key)
    assert like.exec("ls /b; test -e file").stdout == "file\n"
    assert sdk.volumes.delete(second["id"], force=True)["volume"]["state"] == "deleted"
    assert workspace.exec(f"kill -0 {pid} && ls /b").stdout == ""
    assert second["id"] not in [one["id"] for one in sdk.volumes.list_all()]


def test_bad_requests_change_nothing(client, key, volume):
    for volumes, reason in (
        ({"/data": "unknown"}, "volume_not_found"),
        ({"/proc/x": volume}, "invalid_mount"),
        ({"/": volume}, "invalid_mount"),
        ({"data": volume}, "validation_failed"),
        ({"/a": volume, "/b": volume}, "already_attached"),
    ):
        with refused(reason):
            client.open(key, template="minimal", volumes=volumes)
    with refused("validation_failed"):
        client.volumes.open("../x")
    assert not client.list_workspaces(key=key).data


@pytest.mark.heavy
def test_a_full_volume_takes_nothing_more_until_room_is_made(client, key, volume):
    workspace = client.open(key, template="minimal", volumes={"/data": volume}, idle_policy="never")
    hidden = "mkdir -m 300 /data/hidden; dd if=/dev/zero of=/data/hidden/fill bs=1M count=8000"
    done = workspace.commands.run(hidden)
    assert done.exit_code in (137, -1)
    assert 1 << 30 <= client.volumes.get(volume).usage.used_bytes < 4 << 30
    again = workspace.commands.run("echo x >/data/new")
    assert ("quota" in again.stderr, "quota" in " ".join(done.notices + again.notices)) == (True, True)
    sh(workspace, "rm /data/hidden/fill")
    eventually(lambda: workspace.commands.run("echo x >/data/new").exit_code == 0)


@pytest.mark.heavy
def test_volumes_and_secrets_outlast_the_daemon(new_daemon):
    daemon = new_daemon()
    with client_of(daemon) as client:
        client.volumes.open("data")
        client.secrets.set("TOKEN", "value")
        workspace = client.open("a", template="minimal", volumes={"/data": "data"}, secrets=["TOKEN"])
        workspace.files.write("/data/file", "kept")
        daemon.kill()
        daemon.start()
        assert sh(workspace, "echo $TOKEN $(cat /data/file)") == "value kept"
        daemon.kill()
        (daemon.home / "secrets.key").unlink()
        daemon.start()
        with refused("secret_unreadable"):
            workspace.commands.run("true")
        client.secrets.set("TOKEN", "new")
        assert sh(workspace, "echo $TOKEN") == "new"
